"""Hides the latency of a file that is read by ranges, by reading the rows that are due next in threads."""

import atexit
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from multiprocessing.pool import AsyncResult, ThreadPool

from maxdeck.engine.data.readers.documents import Document, DocumentFile

ROWS_AHEAD = 32


@cache
def _threads() -> ThreadPool:
    """Returns the process's pool. Its threads are daemons, so a read that is being retried does not delay the exit."""
    pool = ThreadPool(64)
    atexit.register(pool.terminate)  # A pool that is still open at the exit prints a traceback.
    return pool


class RemoteRows:
    """Wraps a file whose every row costs a request."""

    def __init__(self, file: DocumentFile) -> None:
        self.span = file.span
        self._file = file
        self._started: dict[int, AsyncResult[Document]] = {}

    def start_reading(self, index: int) -> None:
        """Starts reading a row. Its result, or its error, waits until the row is asked for."""
        self._started[index] = _threads().apply_async(self._file.__getitem__, [index])

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, index: int) -> Document:
        started = self._started.pop(index, None)
        return started.get() if started else self._file[index]

    def where(self, index: int) -> str:
        """Returns a row's file and number."""
        return self._file.where(index)


def reading_ahead(indexes: Iterable[int], start_reading: Callable[[int], None]) -> Iterator[int]:
    """Yields the indexes, and calls `start_reading` on each one `ROWS_AHEAD` places before its turn."""
    waiting: deque[int] = deque()
    for index in indexes:
        start_reading(index)
        waiting.append(index)
        if len(waiting) > ROWS_AHEAD:
            yield waiting.popleft()
    yield from waiting
