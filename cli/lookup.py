"""maxdeck models, maxdeck doctor"""

import typer

from maxdeck.cli.output import JsonFlag, OutputDirectory, print_json, print_table, say
from maxdeck.cli.waiting import working
from maxdeck.engine.text import count


def models(as_json: JsonFlag = False) -> None:
    """List the built-in presets that model_name accepts.

    Examples:
      maxdeck models
    """
    from maxdeck.engine.config.architecture import media_presets, preset_files
    from maxdeck.engine.config.video import video_presets
    from maxdeck.engine.plan.manifest import preset_manifests

    manifests = preset_manifests()
    rows = [
        (name, manifests[name].family, manifests[name].parameters, file.verified_against)
        for file in preset_files()
        for name in file.presets
    ]
    rows += [(x, manifests[x].family, manifests[x].parameters, "diffusers WanPipeline") for x in video_presets()]
    columns = ("name", "family", "parameters", "verified_against")
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, [(name, family, count(size), reference) for name, family, size, reference in rows])
        say(f"With use_multimodal=true these also have vision or audio encoders: {', '.join(media_presets())}.")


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
