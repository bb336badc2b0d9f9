"""Defines what a launcher supplies: a submission, and the job that results from it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from maxdeck.engine.runs.records import Record

BAD_INPUT_CODE = 2
SIGTERM_CODE = 143
TERMINATION_GRACE_SECONDS = 300  # From SIGTERM to SIGKILL, where maxdeck can choose. A preemption gives less.

# A job has "ended" if it was cancelled, or if its scheduler no longer says how it ended.
JobState = Literal["waiting", "running", "done", "failed", "ended", "unknown"]


class JobStatus(NamedTuple):
    """Holds a job's state, and what its scheduler says about that."""

    state: JobState
    detail: str = ""

    @property
    def is_active(self) -> bool:
        """Returns whether the job holds machines or is waiting for them."""
        return self.state in ("waiting", "running")

    def __str__(self) -> str:
        return f"{self.state} ({self.detail})" if self.detail else self.state


class WorkerLog(NamedTuple):
    """Holds the end of what one worker has printed, and its exit code if that is known."""

    worker: str
    text: str
    exit_code: int | None = None


class SubmittedJob(Record):
    """Identifies a job to its scheduler. Each method raises a JobError if the scheduler does not answer."""

    @abstractmethod
    def status(self) -> JobStatus:
        """Returns the job's state."""

    @abstractmethod
    def logs(self, lines: int) -> list[WorkerLog]:
        """Returns the last lines of each worker, in the workers' order."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the job, and releases what was created for it. It is harmless if the job has already ended."""


class Submission(NamedTuple):
    """Describes how a job is submitted. Building one changes nothing."""

    tool: str
    text: str  # What the user is shown. It has no secrets.
    submit: Callable[[], SubmittedJob]
    # Refers to any earlier job of the same name, even one that was launched from another machine.
    find_earlier: Callable[[], SubmittedJob | None]
