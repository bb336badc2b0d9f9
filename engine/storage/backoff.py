"""Spaces out the retries of a failed read or write."""


class Backoff:
    """Gives pauses that double after each failure, from `first_seconds` up to `longest_seconds`."""

    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._first = first_seconds
        self._longest = longest_seconds
        self._pause: float | None = None

    @property
    def has_failed(self) -> bool:
        """Returns whether a pause has been taken since the start or the last reset."""
        return self._pause is not None

    def next_pause(self) -> float:
        """Counts one failure, and returns the seconds to wait before the next try."""
        self._pause = min(self._first if self._pause is None else 2 * self._pause, self._longest)
        return self._pause

    def reset(self) -> None:
        """Starts again from the first pause, as after a success."""
        self._pause = None
