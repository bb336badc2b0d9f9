"""Tells a monitor whether a run's job is alive. A killed job cannot log its end, so the log alone does not say.

It checks the process id where that is visible, and otherwise the log's heartbeat. It only observes: `bucket_sync.Lease`
excludes other jobs, and `membership` tracks the hosts within one job.
"""

import os
import socket
import statistics
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from maxdeck.engine.runs.records import Process
from maxdeck.engine.runs.summary import FINAL_STATES, Summary

HEARTBEAT_SECONDS = 10
STALE_SECONDS = 3 * HEARTBEAT_SECONDS
DEAD_SECONDS = 6 * HEARTBEAT_SECONDS
ENDED_STATES = (*FINAL_STATES, "crashed", "empty")


@cache
def _namespace() -> str:
    """Identifies the boot and PID namespace. Containers and reinstalled hosts share host names, but not pids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()


def process_record(pid: int) -> Process:
    """Returns the record that identifies a process of this host."""
    return Process(
        host=socket.gethostname(), pid=pid, started=psutil.Process(pid).create_time(), namespace=_namespace()
    )


def this_process() -> dict[str, Any]:
    """Returns the fields of a `Process` record for the current process."""
    return process_record(os.getpid()).model_dump()


def is_alive(process: Process | None) -> bool | None:
    """Returns whether a process still runs, or None if it cannot be seen from this host or container."""
    if process is None or process.namespace != _namespace():
        return None
    try:
        found = psutil.Process(process.pid)
        return abs(found.create_time() - process.started) < 5 and found.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def silent_seconds(summary: Summary, now: float) -> float:
    """Returns the time since the run's latest event, or 0 if it has none."""
    return now - (summary.updated or now)


def is_stuck(summary: Summary, now: float) -> bool:
    """Returns whether the job says that it is training, but has ended no step for far longer than usual."""
    pace = [step.step_seconds for step in summary.detector.pace]
    patience = max(DEAD_SECONDS, 10 * statistics.median(pace)) if pace else 10 * DEAD_SECONDS
    return summary.state == "training" and now - (summary.progressed or now) > patience


def true_state(summary: Summary, now: float) -> str:
    """Returns the logged state, corrected to "empty", "crashed" or "stalled" where the job could not log it."""
    if summary.state in FINAL_STATES:
        return summary.state
    if summary.updated is None:
        return "empty"
    alive = is_alive(summary.facts.process)
    silence = silent_seconds(summary, now)
    if alive is False or (alive is None and silence > DEAD_SECONDS):
        return "crashed"
    return "stalled" if silence > STALE_SECONDS or is_stuck(summary, now) else summary.state
