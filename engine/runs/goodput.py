"""Where a run's wall clock went, over all its attempts."""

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
_FENCES = 4


class Ledger(Record):
    seconds: dict[str, Amount] = {}
    steps_seconds_at: dict[int, Amount] = {}  # By the number of steps done, at the latest saves.

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        """The share of the time that went into steps that still stand."""
        return self.seconds.get("steps", 0) / self.total if self.total else None

    def spend(self, state: str, seconds: float) -> None:
        use = "steps" if state == "training" else state if state in USES else "other"
        self.seconds[use] = self.seconds.get(use, 0) + max(seconds, 0)

    def move_from_steps(self, use: str, seconds: float) -> None:
        seconds = min(max(0, seconds), self.seconds.get("steps", 0))
        self.seconds["steps"] = self.seconds.get("steps", 0) - seconds
        self.spend(use, seconds)

    def note_save(self, done: int) -> None:
        kept = sorted(item for item in self.steps_seconds_at.items() if item[0] < done)[1 - _FENCES :]
        self.steps_seconds_at = dict(kept) | {done: self.seconds.get("steps", 0)}

    def go_back(self, done: int, step: int) -> None:
        spent = self.seconds.get("steps", 0)
        self.move_from_steps("redone", spent - self.steps_seconds_at.get(step, spent * step / max(done, 1)))
        self.steps_seconds_at = {at: seconds for at, seconds in self.steps_seconds_at.items() if at <= step}
