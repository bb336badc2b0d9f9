"""Decides when a checkpoint is due by wall time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MAX_SAVING_SHARE = 0.02  # Of the run's time.


class SaveTimer:
    """A save is due `interval_seconds` after the last, or later if saves would take over 2% of the run's time."""

    def __init__(self, interval_seconds: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval = interval_seconds
        self._clock = clock
        self._saved_at = clock()
        self._cost = 0.0

    @property
    def is_due(self) -> bool:
        wait = max(self._interval, self._cost / MAX_SAVING_SHARE)
        return self._interval > 0 and self._clock() - self._saved_at >= wait

    def postpone(self) -> None:
        self._saved_at = self._clock()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Wraps the part of a save that holds up training."""
        started = self._clock()
        yield
        self._saved_at = self._clock()
        self._cost = self._saved_at - started
