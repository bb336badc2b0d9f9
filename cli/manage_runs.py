"""Defines `maxdeck runs annotate` and `delete`, which change a run's folder."""

import shlex
from typing import Annotated

import typer

from maxdeck.cli import explain, rollouts, steer
from maxdeck.cli.options import OutputDirectory
from maxdeck.cli.output import say
from maxdeck.cli.progress import working
from maxdeck.cli.runs import RunArgument
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.text import one_line
from maxdeck.tui.terminal import is_interactive


def annotate(
    run: RunArgument,
    tags: Annotated[str | None, typer.Option(metavar="A,B", help="Replace the tags. Empty removes them.")] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Replace the note. Empty removes it.")] = None,
    directory: OutputDirectory = "runs",
) -> None:
    """Set a run's tags and note, or print them.

    The deck shows them, and filters by them.

    Examples:
      maxdeck runs annotate mine --tags baseline,short --note "The first try."
    """
    from maxdeck.engine.runs.annotations import parse_tags, read_annotations, write_annotations
    from maxdeck.engine.runs.folder import find_run

    folder = find_run(run, directory)
    annotations = read_annotations(folder)
    if tags is not None:
        annotations = annotations._replace(tags=parse_tags([tags]))
    if note is not None:
        annotations = annotations._replace(note=one_line(note))
    if tags is not None or note is not None:
        write_annotations(folder, annotations)
    say(f"tags: {', '.join(annotations.tags) or '-'}\nnote: {annotations.note or '-'}")


def delete(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Run folders or names.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Delete a run that others started from.")] = False,
    directory: OutputDirectory = "runs",
) -> None:
    """Delete runs, with their checkpoints and all else in their folders.

    It refuses a live run. Without --force, it also refuses one that a run beside it names in its settings, since an
    adapter is of no use without its base.

    Examples:
      maxdeck runs delete first-try --yes
    """
    from maxdeck.cli.wizards.interview import Interview
    from maxdeck.engine.runs.deletion import delete_run, dependent_runs, require_deletable
    from maxdeck.engine.runs.folder import find_run
    from maxdeck.engine.runs.recent import full_name

    folders = {full_name(run.path): run for run in (find_run(name, directory) for name in runs)}
    for run in folders.values():
        require_deletable(run)
        needing = [] if force else [x.path.name for x in dependent_runs(run) if full_name(x.path) not in folders]
        if needing:
            raise InputError(f"These runs may need {run.path}: {short_list(needing)}. Add --force to delete it anyway.")
    listed = short_list(shlex.quote(str(run.path)) for run in folders.values())
    if not yes and not is_interactive():
        raise InputError(f"There is no terminal to ask in. Add --yes to delete {listed}.")
    answers = {"no": "keep everything", "yes": "delete the checkpoints and logs for good"}
    if not yes and Interview({}, takes_defaults=False).choice("yes", one_line(f"Delete {listed}?"), answers) == "no":
        raise typer.Exit(1)
    for run in folders.values():
        with working("deleting"):
            delete_run(run)
        say(f"Deleted {run.path}.")


COMMANDS = (rollouts.rollouts, explain.explain, steer.set, steer.fork, annotate, delete)
