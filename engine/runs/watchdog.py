"""Logs every thread's stack when a step or a save hangs. It stops nothing, since the step may still end."""

import sys
import threading
import time
import traceback

from maxdeck.engine.notices import notice, without_tokens
from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.text import duration

MIN_HANG_SECONDS = 60
FIRST_STEP_SECONDS = 600
SAVE_SECONDS = 600
_LONGEST_TICK = 5  # A longer one means that the process was suspended.


class Watchdog:
    """Times the gaps between a job's events. Another thread calls `check` periodically."""

    def __init__(self, run: RunFolder, seconds: int | None) -> None:
        self._name = f"logs/stacks-host{run.host}.txt"
        self._run = run
        self._seconds = seconds
        self._state = ""
        self._usual_limit = float(FIRST_STEP_SECONDS)
        self._events_seen = 0
        self._checked = 0
        self._waited = 0.0
        self._checked_at = time.monotonic()

    def __call__(self, event: Event) -> None:
        if event["type"] == "step":
            self._usual_limit = max(MIN_HANG_SECONDS, 10 * (event["step_seconds"] + event.get("rollout_seconds", 0)))
        if event["type"] in ("step", "state"):
            self._state = event.get("state", self._state)
            self._events_seen += 1

    def move_to(self, run: RunFolder) -> None:
        """Writes its reports to another folder from now on."""
        self._run = run

    def check(self) -> None:
        """Writes a report, once, when the current step or save passes its time limit."""
        tick = time.monotonic() - self._checked_at
        self._checked_at = time.monotonic()
        before = self._waited if self._checked == self._events_seen else -tick
        self._checked = self._events_seen
        self._waited = before + min(tick, _LONGEST_TICK)
        limits = {"training": self._usual_limit, "saving": max(self._usual_limit, SAVE_SECONDS)}
        if (
            self._state in limits
            and self._seconds != 0
            and before < (self._seconds or limits[self._state]) <= self._waited
        ):
            self._report(f"{'A save' if self._state == 'saving' else 'A step'} has taken {duration(self._waited)}")

    def _report(self, what: str) -> None:
        path = self._run.local.path / self._name
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"== {time.strftime('%Y-%m-%d %H:%M:%S %Z')}: {what}.\n\n{without_tokens(stacks())}\n")
        notice(f"{what}, and may hang. {self._run.path / self._name} says where each thread is.")


def stacks() -> str:
    """Returns the formatted stack of every Python thread."""
    frames = sys._current_frames()
    threads = ((thread.name, frames.get(thread.ident or 0)) for thread in threading.enumerate())
    return "\n".join(f"{name}:\n{''.join(traceback.format_stack(frame))}" for name, frame in threads if frame)
