"""Accounts for a run's wall-clock time over all its attempts."""

from maxdeck.engine.runs.records import Amount, Record

USES = {
    "steps": "steps",
    "starting": "start-up",
    "compiling": "compiling",
    "data": "waiting for data",
    "saving": "saving",
    "evaluating": "evaluation",
    "redone": "restarts: steps lost",
    "down": "restarts: not running",
    "other": "sampling and profiling",
}
_KEPT_SAVES = 4  # How many of the latest saves are remembered.


class Goodput(Record):
    """Holds the seconds that a run has spent on each of `USES`."""

    seconds: dict[str, Amount] = {}
    steps_seconds_at: dict[int, Amount] = {}  # By the number of steps done, at the latest saves.

    @property
    def total(self) -> float:
        """Returns the seconds of all uses together."""
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        """Returns the share of the time spent on steps that no restart discarded, or None before any time."""
        return self.seconds.get("steps", 0) / self.total if self.total else None

    def spend(self, state: str, seconds: float) -> None:
        """Adds time to the use that corresponds to a job state."""
        use = state if state in USES else "other"
        if state == "training":
            use = "steps"
        self.seconds[use] = self.seconds.get(use, 0) + max(seconds, 0)

    def move_from_steps(self, use: str, seconds: float) -> None:
        """Reassigns time that was counted as steps to another use."""
        seconds = min(max(0, seconds), self.seconds.get("steps", 0))
        self.seconds["steps"] = self.seconds.get("steps", 0) - seconds
        self.spend(use, seconds)

    def note_save(self, done: int) -> None:
        """Remembers the step time so far, so that a resume from this save knows how much was lost."""
        kept = sorted(item for item in self.steps_seconds_at.items() if item[0] < done)[1 - _KEPT_SAVES :]
        self.steps_seconds_at = dict(kept) | {done: self.seconds.get("steps", 0)}

    def go_back(self, done: int, step: int) -> None:
        """Counts the time of the steps from `step` to `done` as lost to a restart."""
        spent = self.seconds.get("steps", 0)
        self.move_from_steps("redone", spent - self.steps_seconds_at.get(step, spent * step / max(done, 1)))
        self.steps_seconds_at = {at: seconds for at, seconds in self.steps_seconds_at.items() if at <= step}
