"""Submits a job in place of any earlier one, and waits until it has trained a step."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.launch.remote.launches import POLL_SECONDS, Launch, list_launches
from maxdeck.engine.launch.remote.submission import BAD_INPUT_CODE, SIGTERM_CODE, JobStatus, Submission, WorkerLog
from maxdeck.engine.launch.remote.workload import BUCKETS, Workload
from maxdeck.engine.notices import notice

LONGEST_POLL_SECONDS = 20
MAX_SILENT_POLLS = 10
_READ_LINES = 200
_SHOWN_LINES = 20
# The line that `train` prints for its first step, and then every few seconds. The workers' output is used, and not the
# event log, because the run may be on a disk that only the hosts see.
_STEP_LINE = re.compile(r"^step \d+  ", re.MULTILINE)


def submit(work: Workload, submission: Submission, launcher: str, *, replaces: bool) -> Launch:
    """Submits the job and records it. An active job of the same name is refused, or with `replaces` stopped."""

    def refuse_or_replace(status: JobStatus, stop: Callable[[], None]) -> None:
        if status.is_active and not replaces:
            raise InputError(f"The job {work.name} is already {status.state}. Give --replace, or another run_name.")
        if status.is_active:
            stop()

    for earlier in list_launches():
        if earlier.name == work.name:
            status = earlier.status()
            refuse_or_replace(status, earlier.save_and_stop)
            if status.state in ("done", "failed"):
                with suppress(JobError):  # Its record is about to be replaced, so nothing of it should stay behind.
                    earlier.job.stop()
    if unrecorded := submission.find_earlier():
        refuse_or_replace(unrecorded.status(), unrecorded.stop)
    folder = work.command.folder
    if not folder.startswith((*BUCKETS, "~")):
        folder = str(Path(folder).absolute())
    facts = {"name": work.name, "launcher": launcher, "hardware": str(work.hardware), "folder": folder}
    launch = Launch.model_validate({**facts, "job": submission.submit(), "time": time.time()})
    launch.save()
    return launch


def wait_until_started(launch: Launch, show: Callable[[str], None], *, is_elastic: bool = False) -> None:
    """Waits for the job's first step or its successful end, and calls `show` with each new state.

    If the job fails before that, it is stopped so that it holds no machines, and the error has a worker's last lines.
    """
    shown = ""
    silent_polls = 0
    pause: float = POLL_SECONDS
    logs: list[WorkerLog] = []
    while (status := launch.status()).state != "done":
        if status.state not in ("waiting", "unknown"):
            with suppress(JobError):  # The scheduler may be replacing the workers.
                logs = launch.logs(_READ_LINES) or logs
        if status.is_active and any(_STEP_LINE.search(log.text) for log in logs):
            return
        # A scheduler may restart a job after bad input, which would only fail again.
        has_bad_input = not is_elastic and any(log.exit_code == BAD_INPUT_CODE for log in logs)
        if has_bad_input or status.state in ("failed", "ended"):
            raise _give_up(launch, status, logs)
        silent_polls = silent_polls + 1 if status.state == "unknown" else 0
        if silent_polls == MAX_SILENT_POLLS:
            raise JobError(f"The state of {launch.name} is {status}. It may still start: see `maxdeck launch list`.")
        if (line := _progress(status, logs)) != shown:
            show(shown := line)
        time.sleep(pause)
        pause = min(pause * 1.1, LONGEST_POLL_SECONDS)


def _progress(status: JobStatus, logs: Sequence[WorkerLog]) -> str:
    printed = logs[0].text.strip().rpartition("\n")[2] if logs and status.state == "running" else ""
    return f"running: {printed}" if printed else str(status)


def _give_up(launch: Launch, status: JobStatus, logs: list[WorkerLog]) -> InputError | JobError:
    """Stops a job that has failed to start, keeps its logs, and returns the error that describes it."""
    try:
        launch.job.stop()
        launch.model_copy(update={"last_logs": logs}).save()
    except JobError as error:
        notice(f"The job may still hold machines, so run `maxdeck launch stop {launch.name}`. {error}")
    message = f"{launch.name} did not start" + ("." if status.is_active else f": it has {status}.")
    if not logs:
        return JobError(message)
    culprit = min(logs, key=_innocence)
    tail = "".join(f"\n  {line}" for line in culprit.text.splitlines()[-_SHOWN_LINES:])
    message += f" `maxdeck launch logs {launch.name}` shows every worker. The last lines of {culprit.worker}:{tail}"
    return InputError(message) if culprit.exit_code == BAD_INPUT_CODE else JobError(message)


def _innocence(log: WorkerLog) -> tuple[bool, bool, bool]:
    """Ranks a worker by how unlikely it is to be the cause. A signal is how the others are ended after a failure."""
    has_own_error = log.exit_code is not None and 0 < log.exit_code < 128
    return log.exit_code != BAD_INPUT_CODE, not has_own_error, log.exit_code in (None, 0, SIGTERM_CODE)
