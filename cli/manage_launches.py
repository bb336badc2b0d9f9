"""Defines `maxdeck launch list`, `logs` and `stop`, for the jobs that were launched from this machine."""

from typing import Annotated

import typer

from maxdeck.cli.options import JsonFlag
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.notices import notice, without_tokens

JobName = Annotated[str, typer.Argument(metavar="NAME", help="The job's name in `launch list`, or its run's name.")]


def list_jobs(as_json: JsonFlag = False) -> None:
    """List the launched jobs, each with its state as its scheduler reports it.

    Examples:
      maxdeck launch list
    """
    from maxdeck.engine.launch.remote.launches import list_launches, statuses

    launches = list_launches()
    with working("asking"):
        rows = [
            launch.model_dump(include={"name", "launcher", "hardware", "folder", "time"}) | status._asdict()
            for launch, status in zip(launches, statuses(launches), strict=True)
        ]
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        columns = ("name", "launcher", "hardware", "state", "folder", "detail")
        print_table(columns, ([row[column] or None for column in columns] for row in rows))
    else:
        say("No job has been launched from this machine, or all have been stopped.")


def logs(
    name: JobName,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="The lines to show of each worker.")] = 20,
    worker: Annotated[int | None, typer.Option(min=0, help="Show only this worker, counting from 0.")] = None,
) -> None:
    """Print the end of what each worker of a launched job has printed.

    Examples:
      maxdeck launch logs mine --worker 0 --lines 500
    """
    from maxdeck.engine.launch.remote.launches import find_launch

    launch = find_launch(name)
    with working("reading"):
        found = launch.logs(lines)
    if not found:
        say(f"{launch.name} has no logs. Its state is {launch.status()}.")
    elif worker is not None and worker >= len(found):
        raise InputError(f"{launch.name} has {len(found)} log(s), so --worker goes up to {len(found) - 1}.")
    for log in found if worker is None else found[worker : worker + 1]:
        ending = "" if log.exit_code is None else f", exit code {log.exit_code}"
        say(without_tokens(f"== {log.worker}{ending}\n{log.text.rstrip()}"))


def stop(
    name: JobName,
    force: Annotated[bool, typer.Option("--force", help="Unlist it even if its machines do not answer.")] = False,
) -> None:
    """Save and stop a launched job, release what was created for it, and unlist it.

    The run stays, and launching it again resumes it.

    Examples:
      maxdeck launch stop mine
    """
    from maxdeck.engine.launch.remote.launches import find_launch

    launch = find_launch(name)
    try:
        with working("stopping"):
            launch.save_and_stop()
    except JobError as error:
        if not force:
            raise JobError(f"{error}\nIf its machines no longer exist, --force unlists the job.") from error
        notice(str(error))
        say(f"Unlisted {launch.name}, which may still be running.")
    else:
        say(f"Stopped {launch.name}. The same launch command resumes {launch.folder}.")
    launch.forget()
