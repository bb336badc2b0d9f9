"""Runs a suite's jobs in order, and decides whether each passed."""

import os
import signal
from collections.abc import Callable
from pathlib import Path

from maxdeck.engine.program import token_variables
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.buckets import any_path
from maxdeck.engine.suite.definition import Suite, SuiteJob
from maxdeck.engine.suite.expectations import failure_reason
from maxdeck.engine.suite.inputs import write_data
from maxdeck.engine.suite.process import censor, run_command
from maxdeck.engine.suite.results import JobOutcome, SuiteResults
from maxdeck.engine.text import describe_exit, duration, figure

_CURVES = ("loss", "eval/loss", "reward", "eval/accuracy")
_CURVE_POINTS = 128
_POLL_SECONDS = 2


def planned(suite: Suite, results: SuiteResults, folder: Path) -> list[JobOutcome]:
    """Returns the jobs' initial outcomes. A job that passed is kept if its command and dependencies are unchanged.

    Every other job gets a new output path, so that nothing is overwritten.
    """
    attempt = len(results.environments)
    earlier = {job.name: job for job in results.jobs}
    jobs = dict[str, JobOutcome]()
    outputs = f"{suite.bucket}/{results.run_id}" if suite.bucket else folder / "runs"
    places = {"data": str(folder / "data"), "here": str(suite.path.parent)}
    for job in suite.jobs:
        kept = earlier.get(job.name)
        is_kept = kept and kept.state == "passed" and all(jobs[name].state == "passed" for name in job.needs)
        if not (kept and is_kept and kept.arguments == job.arguments(places | {"out": kept.output})):
            output = f"{outputs}/{job.name}@{attempt + 1}" if attempt else f"{outputs}/{job.name}"
            arguments = job.arguments(places | {"out": output})
            kept = JobOutcome(name=job.name, group=job.group, arguments=arguments, output=output, attempt=attempt)
        jobs[job.name] = kept
        places[job.name] = kept.output
    return [*jobs.values()]


def run_jobs(suite: Suite, results: SuiteResults, folder: Path, show: Callable[[JobOutcome], None]) -> int | None:
    """Runs the jobs, and updates and saves `results` at each change. Returns the signal that stopped it, if any."""
    outcomes = {outcome.name: outcome for outcome in results.jobs}
    for name in ("logs", "runs"):
        (folder / name).mkdir(exist_ok=True)
    results.save(folder)
    if any(job.mentions("data") for job in suite.jobs):
        write_data(folder / "data")
    for job in suite.jobs:
        outcome = outcomes[job.name]
        if outcome.state == "passed":
            continue
        signal_number = None
        if unmet := [name for name in job.needs if outcomes[name].state != "passed"]:
            outcome.state = "skipped"
            outcome.reason = f"It needs {unmet[0]}, which did not pass."
        else:
            outcome.state = "running"
            results.save(folder)
            signal_number = _run(job, outcome, folder, show)
        results.save(folder)
        show(outcome)
        if signal_number:
            return signal_number
    return None


def _run(job: SuiteJob, outcome: JobOutcome, folder: Path, show: Callable[[JobOutcome], None]) -> int | None:
    watch = Watch(RunFolder(any_path(outcome.output)))
    polled_at = 0.0

    def tick(seconds: float) -> None:
        nonlocal polled_at
        outcome.seconds = round(seconds, 1)
        if job.trains and seconds - polled_at > _POLL_SECONDS:
            polled_at = seconds
            outcome.progress = _progress(watch.catch_up().summary)
        show(outcome)

    variables = os.environ | {"PYTHONUNBUFFERED": "1"} | token_variables(job.token)
    code, timed_out, signal_number = run_command(
        outcome.arguments, variables, outcome.log(folder), job.time_limit, tick
    )
    summary = watch.catch_up().summary if job.trains else Summary()
    outcome.exit_code = code
    outcome.progress = _progress(summary)
    outcome.hardware = f"{summary.facts.devices} x {summary.facts.device_kind}" if summary.facts.devices else ""
    for name in dict.fromkeys([*_CURVES, *(each.metric for each in job.expectations)]):
        if spans := [span for span in getattr(summary.series.get(name), "spans", []) if span.finite]:
            kept = [*spans[: -1 : 1 + len(spans) // _CURVE_POINTS], spans[-1]]
            outcome.curves[name] = [(span.last, span.mean) for span in kept]
    if timed_out:
        outcome.state = "timed out"
        outcome.reason = f"It exceeded its time_limit of {duration(job.time_limit)}."
    elif signal_number and code:
        outcome.state = "stopped"
        outcome.reason = f"The suite got {signal.Signals(signal_number).name}."
    else:
        reason = ""
        if code:
            reason = f"It {describe_exit(code)}."
        elif job.trains:
            reason = failure_reason(summary, job.expectations)
        outcome.state = "failed" if reason else "passed"
        outcome.reason = censor(variables)(reason)
    return signal_number


def _progress(summary: Summary) -> str:
    name = "reward" if "reward" in summary.series else "loss"
    latest = summary.latest(name)
    if latest is None:
        return summary.state if summary.attempts else ""
    return f"{summary.steps_done}/{summary.facts.steps} steps, {name} {figure(latest, 3)}"
