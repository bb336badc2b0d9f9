"""When a save that failed, or was put off, is made again, and when the job gives up."""

import time

from maxdeck.engine.errors import JobError
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.summary import UNSAVED
from maxdeck.engine.text import duration

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 120.0


class Setbacks:
    """Every host keeps one. Their clocks differ, so only the first host's decides."""

    def __init__(self, limit_seconds: int, log: EventLog) -> None:
        self._limit = limit_seconds
        self._log = log
        self.is_save_owed = False
        self._since: float | None = None
        self._story = ""
        self._pause = 0.0
        self._due_at = 0.0

    @property
    def pause_left(self) -> float:
        return max(0.0, self._due_at - time.monotonic())

    def note_failure(self, step: int, cause: str) -> None:
        self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._due_at = time.monotonic() + self._pause
        self.note_delay(step, cause)

    def note_delay(self, step: int, cause: str) -> None:
        self._story = f"Could not save step {step} in {self._log.run.checkpoints}: {cause}."
        self.is_save_owed = True
        if self._since is None:
            self._since = time.monotonic()
            advice = f"Free some space or mend the bucket. The job goes on, and tries for {duration(self._limit)}."
            if self._limit:
                self._log.emit("alert", rule=UNSAVED, level="error", text=self._story, advice=advice, step=step)

    def note_success(self) -> None:
        self._since = None
        self._pause = 0.0

    def raise_if_hopeless(self) -> None:
        if (since := self._since) is not None and time.monotonic() - since >= self._limit:
            raise JobError(
                f"{self._story} checkpoint_retry_seconds={self._limit} has passed. Earlier checkpoints are whole. "
                "Free some space or mend the bucket, then run the same command again."
            )
