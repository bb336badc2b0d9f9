"""Defines `maxdeck sweep`, and the options with which a launcher starts one."""

import contextlib
import functools
import inspect
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.output import print_json, print_table, say, stderr_console, write_line
from maxdeck.cli.post_training import TRAIN_ARGUMENTS
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.sweep.options import SweepOptions
from maxdeck.engine.text import printable

if TYPE_CHECKING:
    from maxdeck.engine.runs.log import Watcher
    from maxdeck.engine.sweep.plan import SweepPlan
    from maxdeck.engine.sweep.record import Member, Sweep

_OPTIONS: dict[str, Any] = {  # By the fields of SweepOptions.
    "over": Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="A key to sweep, with its values or a range: log:1e-4:1e-2. Repeatable."),
    ],
    "draws": Annotated[int | None, typer.Option(min=1, help="Sweep so many random draws, and not the whole grid.")],
    "seed": Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of the sweep's draws.")],
    "metric": Annotated[
        str,
        typer.Option(metavar="NAME", help="The evaluation metric that ranks the sweep. Default: loss; reward in RL."),
    ],
    "goal": Annotated[
        Literal["min", "max"] | None,
        typer.Option(metavar="min|max", help="Which end of the metric is best. Default: min for a loss, else max."),
    ],
    "no_early_stop": Annotated[bool, typer.Option("--no-early-stop", help="Train each run of the sweep to its end.")],
}


def with_sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's keyword `sweep` with the options that make up a `SweepOptions`."""

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        options = {name: value for name in _OPTIONS if (value := given.pop(name))}
        command(**given, sweep=SweepOptions(**options))

    own = [x for x in inspect.signature(command).parameters.values() if x.name != "sweep"]
    added = [
        inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=_OPTIONS[x.name])
        for x in fields(SweepOptions)
    ]
    gathering.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return gathering


@with_sweep_options
def sweep(
    job: Annotated[
        str, typer.Argument(metavar="JOB", help="The command to repeat: train, sft, dpo, kto, reward, distill or rl.")
    ],
    arguments: JobArguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, but do not train.")] = False,
    as_json: JsonFlag = False,
    *,
    sweep: SweepOptions,
) -> None:
    """Train one run for each setting, and rank them by a held-out metric.

    The runs take turns, and the worse half is stopped at each comparison. To resume a sweep, repeat its command.

    Examples:
      # Three learning rates on a short quickstart
      maxdeck sweep train quickstart steps=40 --over learning_rate=1e-3,4e-3,2e-2
      # List 16 random draws of two keys. Without --dry-run, they are trained
      maxdeck sweep train job.yml --over learning_rate=log:1e-4:1e-2 --over adam_b2=0.95,0.99 --draws 16 --dry-run
    """
    from maxdeck.engine.jobs.preflight import job_problems
    from maxdeck.engine.sweep.plan import plan_sweep

    if job not in TRAIN_ARGUMENTS:
        raise InputError(f"JOB is {job!r}, and must be one of: {', '.join(TRAIN_ARGUMENTS)}. CONFIG goes after it.")
    plan = plan_sweep(arguments or [], sweep, job_problems, TRAIN_ARGUMENTS[job])
    (_list_members if dry_run else _run)(plan, as_json)


def _run(plan: "SweepPlan", as_json: bool) -> None:
    from maxdeck.engine.parallel.cluster import connected_hosts, find_process_info
    from maxdeck.engine.parallel.devices import choose_platform, open_devices
    from maxdeck.engine.runs.folder import RunFolder
    from maxdeck.engine.storage.lock import exclusive

    config = plan.config
    place = find_process_info(config.hosts, choose_platform(config.hardware, quiet=True))
    lock = contextlib.nullcontext() if place.index else exclusive(RunFolder(plan.folder).local.path, plan.folder)
    with connected_hosts(place, config.hosts, plan.folder), lock:
        devices = open_devices(config.hardware, plan.folder.parent)  # The compilation cache is then beside the runs.
        from maxdeck.engine.sweep.runner import SweepRunner

        runner = SweepRunner(plan, devices, _display)
        runner.run()
    result = runner.sweep
    if not place.index:  # The first host tells how it ended.
        _print_result(plan, result, as_json)
    if runner.signal_number:
        raise typer.Exit(128 + runner.signal_number)
    if all(member.has_failed for member in result.members):
        raise JobError(f"Every run of the sweep has failed. The first: {result.members[0].reason}")


@contextlib.contextmanager
def _display(member: "Member", share: float) -> Iterator["Watcher"]:
    from maxdeck.tui.progress import Progress

    write_line(printable(f"Training {shlex.join(member.overrides)} to {share:.0%} of its steps."), sys.stderr)
    with Progress(stderr_console()) as progress:
        yield progress


def _describe(plan: "SweepPlan", member: "Member") -> dict[str, Any]:
    """Returns a member's folder, and the command that trains the same run outside the sweep."""
    from maxdeck.engine.config.sources import without_secrets

    shared = [word for word in without_secrets(plan.arguments)[0] if not word.startswith("run_name=")]
    command = shlex.join(["maxdeck", "train", *shared, *member.overrides])
    return {"path": str(plan.directory / member.name), "overrides": member.overrides, "command": command}


def _list_members(plan: "SweepPlan", as_json: bool) -> None:
    runs = [_describe(plan, member) for member in plan.named_members()]
    if as_json:
        print_json({"name": plan.name, "runs": runs})
    else:
        print_table(("run", "overrides"), ((run["path"], shlex.join(run["overrides"])) for run in runs))


def _print_result(plan: "SweepPlan", result: "Sweep", as_json: bool) -> None:
    ranked = result.ranked()
    runs = [
        _describe(plan, x) | {"state": x.state, "score": result.score(x), "step": x.scored_step, "reason": x.reason}
        for x in ranked
    ]
    if as_json:
        goal = "max" if result.maximizes else "min"
        print_json({"name": result.name, "state": result.state, "metric": result.metric, "goal": goal, "runs": runs})
        return
    scores = [None if run["score"] is None else f"{run['score']:.5g}" for run in runs]
    rows = (
        (*member.settings.values(), score, run["step"], member.state, run["path"])
        for member, run, score in zip(ranked, runs, scores, strict=True)
    )
    print_table((*result.keys, f"eval/{result.metric}", "step", "state", "run"), rows)
    if result.state != "done":
        say("\nThe sweep has stopped. The same command resumes it.")
    elif ranked[0].state == "done":
        say(f"\nThe best is {runs[0]['path']}. Outside the sweep, its command is:\n  {runs[0]['command']}")
