"""Defines `maxdeck doctor`."""

import typer

from maxdeck.cli.options import JsonFlag, OutputDirectory
from maxdeck.cli.output import print_json, print_table
from maxdeck.cli.progress import working


def doctor(directory: OutputDirectory = "runs", as_json: JsonFlag = False) -> None:
    """Check that this host is ready to train.

    It exits with 1 if a check fails.

    Examples:
      maxdeck doctor
    """
    from maxdeck.engine.diagnose.doctor import examine
    from maxdeck.engine.storage.files import local_path

    with working("checking"):
        findings = list(examine(local_path(directory)))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(("check", "status", "detail"), findings)
    raise typer.Exit(int(any(finding.status == "failed" for finding in findings)))
