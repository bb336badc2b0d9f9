"""Defines `maxdeck runs list`, `metrics`, `save`, `profile` and `stop`."""

import csv
import io
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import JsonFlag, OutputDirectory
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice
from maxdeck.engine.text import duration

if TYPE_CHECKING:
    from maxdeck.engine.runs.control import Action
    from maxdeck.engine.runs.folder import RunFolder
    from maxdeck.engine.runs.watch import Watch

app = typer.Typer(help="List, fork, annotate or delete runs, print metrics or rollouts, or control a live run.")
CsvFlag = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or its name.")]
WaitFlag = Annotated[bool, typer.Option("--wait", help="Wait until it is done. Exit with 1 if the job ends first.")]
_RUN_FIELDS = ("model", "steps_done", "steps", "loss", "eval_loss", "tokens_per_second", "checkpoint", "updated")
_HEADLINE_FIELDS = ("metric", "value", "eval_value")
_COMMON_METRICS = ("learning_rate", "grad_norm", "step_seconds", "tokens_per_second", "tflops_per_device", "mfu")
_STEP_FIELDS = ("step", "loss", *_COMMON_METRICS)
_SHOWN_STEPS = 20


def describe_run(run: "RunFolder") -> dict[str, Any]:
    """Returns a run's state, latest metrics and alerts, as `--json` prints them."""
    from maxdeck.engine.runs.watch import Watch

    watch = Watch(run).catch_up()
    summary = watch.summary
    latest = map(summary.latest, ("loss", "eval/loss", "tokens_per_second"))
    values = (
        summary.facts.model,
        summary.steps_done,
        summary.facts.steps,
        *latest,
        summary.checkpoint,
        summary.updated,
    )
    facts: dict[str, Any] = dict(zip(_RUN_FIELDS, values, strict=True)) | {"goodput": summary.ledger.goodput}
    metric, value = summary.headline
    facts |= {"kind": summary.facts.kind or None, "metric": metric, "value": value}
    facts["eval_value"] = summary.latest(f"eval/{metric}")
    facts["headline_metrics"] = {name: summary.latest(name) for name in summary.headline_metrics}
    facts["fork"] = summary.fork and summary.fork.model_dump()
    facts["changes"] = [change.model_dump() for change in summary.changes]
    alerts = [alert.model_dump() for alert in watch.alerts]
    return {"name": run.path.name, "path": str(run.path), "state": watch.state, **facts, "alerts": alerts}


@app.command("list")
def list_(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="The folder that holds the runs. Default: runs.")
    ] = None,
    as_json: JsonFlag = False,
    as_csv: CsvFlag = False,
) -> None:
    """List the runs in a folder, most recent first.

    Each run shows its headline metric, such as the loss or RL's reward, in training and in evaluation.

    Examples:
      maxdeck runs list
    """
    from maxdeck.engine.runs.folder import list_runs
    from maxdeck.engine.storage.buckets import any_path

    directory = any_path((folder or "runs").removeprefix("base_output_directory="))
    runs = sorted(map(describe_run, list_runs(directory)), key=lambda run: -(run["updated"] or 0))
    if folder and not runs and not directory.is_dir():
        raise InputError(f"{directory} is not a folder.")
    if _wants_csv(as_json, as_csv):
        _print_csv(runs, ("name", "path", "state", *_RUN_FIELDS, "kind", *_HEADLINE_FIELDS))
    elif as_json:
        print_json(runs)
    elif runs:
        rows = [
            (
                *(run[name] for name in ("name", "state", "kind", "model")),
                f"{run['steps_done']}/{run['steps'] or '?'}",
                *(_short(run[name]) for name in (*_HEADLINE_FIELDS, "checkpoint")),
                run["updated"] and f"{duration(max(0, time.time() - run['updated']))} ago",
            )
            for run in runs
        ]
        print_table(
            ("name", "state", "kind", "model", "steps", "metric", "value", "eval", "checkpoint", "updated"), rows
        )
    else:
        say(f"No runs in {directory}. `maxdeck train` starts one.")


@app.command()
def metrics(
    run: RunArgument,
    evals: Annotated[bool, typer.Option("--evals", help="Show the evaluations during training instead.")] = False,
    directory: OutputDirectory = "runs",
    as_json: JsonFlag = False,
    as_csv: CsvFlag = False,
    scores: Annotated[bool, typer.Option("--scores", help="Show the scores from `maxdeck eval` instead.")] = False,
) -> None:
    """Print a run's metrics by step.

    The table shows a sample of the steps, with the job's headline metrics first. --json and --csv print all steps and
    all metrics.

    Examples:
      maxdeck runs metrics mine
      maxdeck runs metrics mine --evals --csv
    """
    from maxdeck.engine.runs.events import history
    from maxdeck.engine.runs.folder import find_run
    from maxdeck.engine.runs.watch import read_summary

    if evals and scores:
        raise InputError("Give either --evals or --scores.")
    folder = find_run(run, directory)
    steps, evaluations = history(folder.events)
    if scores:
        from maxdeck.engine.runs.scores import by_step, read_scores

        evals = True
        evaluations = [{"step": step, **x} for step, x in by_step(read_scores(folder).values()).items()]
    summary = read_summary(folder)
    leading = summary.headline.name
    after = {
        evaluation["step"] - 1: {f"eval_{name}": evaluation.get(name) for name in ("loss", leading)}
        for evaluation in evaluations
    }
    rows = evaluations if evals else [dict.fromkeys(_STEP_FIELDS) | row | after.get(row["step"], {}) for row in steps]
    if _wants_csv(as_json, as_csv):
        _print_csv(rows, list(dict.fromkeys(name for row in rows for name in row)) or _STEP_FIELDS)
    elif as_json:
        for row in rows:
            print_json(row)
    else:
        stride = 1 if evals else max(1, len(rows) // _SHOWN_STEPS)
        shown = [row for n, row in enumerate(rows) if n % stride == 0 or n == len(rows) - 1 or "eval_loss" in row]
        columns: Sequence[str]
        if scores:
            columns = list(dict.fromkeys(name for row in [{"step": 0}, *rows] for name in row))
        elif evals:
            evaluated = [name.removeprefix("eval/") for name in summary.shown_metrics if name.startswith("eval/")]
            columns = list(dict.fromkeys(["step", leading, *(name for name in evaluated if name != "seconds")]))
        else:
            columns = ["step", *summary.headline_metrics, *_COMMON_METRICS, *([f"eval_{leading}"] if after else [])]
        print_table(columns, [[_short(row.get(name)) for name in columns] for row in shown])


@app.command()
def save(run: RunArgument, wait: WaitFlag = False, directory: OutputDirectory = "runs") -> None:
    """Ask a live run to save a checkpoint at its next step.

    Examples:
      maxdeck runs save mine --wait
    """
    _request(run, directory, "save", None, wait)


@app.command()
def profile(
    run: RunArgument,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps to trace. Default: profiler_steps.")] = None,
    wait: WaitFlag = False,
    directory: OutputDirectory = "runs",
) -> None:
    """Ask a live run to profile its next steps for XProf.

    Examples:
      maxdeck runs profile mine --steps 3 --wait
    """
    _request(run, directory, "profile", steps, wait)


@app.command()
def stop(run: RunArgument, wait: WaitFlag = False, directory: OutputDirectory = "runs") -> None:
    """Ask a live run to save a checkpoint and stop.

    Examples:
      maxdeck runs stop mine --wait
    """
    _request(run, directory, "stop", None, wait)


def watch_live_run(run: str, directory: str, action: "Action") -> "Watch":
    """Returns a watcher of the named run, or refuses the run if it cannot take the action now."""
    from maxdeck.engine.runs.control import refusal
    from maxdeck.engine.runs.folder import find_run
    from maxdeck.engine.runs.watch import Watch

    watch = Watch(find_run(run, directory)).catch_up()
    if cause := refusal(watch, action):
        raise InputError(cause)
    return watch


def _request(run: str, directory: str, action: "Action", steps: int | None, wait: bool) -> None:
    from maxdeck.engine.runs import control

    watch = watch_live_run(run, directory, action)
    request = control.ControlRequest(action, steps)
    control.send_request(watch.run, request)
    if action == "stop" and not watch.summary.facts.checkpointing:
        notice("The run has enable_checkpointing=false, so it stops without saving.")
    say(f"Asked {watch.run.path} to {action} at its next step.")
    if wait:
        with working("waiting"):
            outcome = control.wait_for_outcome(watch, request)
        say(outcome)


def _short(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return f"{value:.5g}" if abs(value) < 1e4 else f"{value:.0f}"


def _wants_csv(as_json: bool, as_csv: bool) -> bool:
    if as_json and as_csv:
        raise InputError("Choose --json or --csv, not both.")
    return as_csv


def _print_csv(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> None:
    def inert(cell: Any) -> Any:  # A spreadsheet would run text that starts like a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *([inert(row.get(n)) for n in columns] for row in rows)])
    say(text.getvalue().removesuffix("\n"))
