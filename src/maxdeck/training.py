"""Implements `maxdeck.train`, which runs a job in this process."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Console

from maxdeck._calls import as_settings, logged_notices
from maxdeck.engine.config.load import job_config
from maxdeck.engine.config.maxtext import ungrouped
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.preflight import job_problems, placed_run
from maxdeck.engine.parallel.cluster import connected_hosts, is_elastic
from maxdeck.engine.parallel.devices import open_devices
from maxdeck.engine.runs.bucket_sync import hold_run_folder
from maxdeck.engine.runs.events import history
from maxdeck.engine.runs.folder import find_run
from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.progress import Progress

if TYPE_CHECKING:
    from maxdeck.objectives import Objective


@dataclass(frozen=True)
class Run:
    """Names a run by its folder or name. It stands for that path in `load` and in keys. Each use reads the log anew."""

    path: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def state(self) -> str:
        """Returns the state that `maxdeck runs list` shows, such as done, stopped or training."""
        return Watch(find_run(os.fspath(self))).catch_up().state

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the metrics of each step."""
        return history(find_run(os.fspath(self)).events)[0]

    def evaluations(self) -> list[dict[str, Any]]:
        """Returns the metrics of each evaluation."""
        return history(find_run(os.fspath(self)).events)[1]


@logged_notices()
def train(
    config: str | os.PathLike[str] | None = None,
    /,
    *,
    objective: "Objective | None" = None,
    on_event: Callable[[dict[str, Any]], None] | None = None,
    progress: bool = True,
    **keys: Any,
) -> Run:
    """Trains, or resumes, as `maxdeck train CONFIG key=value ...` does.

    `config` is a file, or a template such as "sft", "dpo" or "rl". `objective` replaces the job's loss.
    `on_event` is given each event of the log, and must be quick. Ctrl-C saves, and then raises KeyboardInterrupt.
    """
    if objective is not None and not (hasattr(objective, "weights") and hasattr(objective, "loss")):
        raise InputError("objective needs the methods weights and loss. Wrap a function in objectives.TokenLoss.")
    job = job_config(os.fspath(config) if config else None, ungrouped(as_settings(keys)), job_problems)
    if objective and not job.run.run_name:
        raise InputError("A run's name follows from its keys, which say nothing of your objective. Set run_name.")
    job, run, place = placed_run(job)
    if is_elastic(job.hosts, place):
        raise InputError(
            "An elastic job restarts its own process. Run it by `maxdeck train`, or remove elastic_enabled."
        )
    watchers = [on_event] if on_event else []
    with connected_hosts(place, job.hosts, run.path), hold_run_folder(run) as mirror, ExitStack() as stack:
        if progress:
            watchers.append(stack.enter_context(Progress(Console(stderr=True, force_jupyter=False, highlight=False))))
        devices = open_devices(job.hardware, run.path)
        from maxdeck.engine.jobs.run import train

        run, signal_number = train(job, run, devices, watchers, mirror, objective)
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    if signal_number:
        sys.exit(128 + signal_number)
    return Run(str(run.path))
