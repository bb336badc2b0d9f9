"""Keeps log data in memory while the disk is full, for the event log and its sinks."""

import contextlib
import errno
from collections.abc import Callable
from pathlib import Path

BACKLOG_BYTES = 2**28  # How much may wait in memory for space on the disk.


class Backlog:
    """Holds the bytes that have not reached a file yet, in order. It is false when empty."""

    def __init__(self) -> None:
        self._data = bytearray()

    def __bool__(self) -> bool:
        return bool(self._data)

    @property
    def is_over_limit(self) -> bool:
        """Returns whether so much is waiting that a failure to write should no longer be tolerated."""
        return len(self._data) > BACKLOG_BYTES

    def append(self, data: bytes) -> None:
        """Queues data after what is waiting."""
        self._data += data

    def prepend(self, data: bytes) -> None:
        """Queues data before what is waiting."""
        self._data[:0] = data

    def drain(self, write: Callable[[bytearray], int]) -> None:
        """Writes everything through `write`, which returns how many bytes it took. If it raises, the rest stays."""
        while self._data:
            del self._data[: write(self._data)]


class BackloggedFile:
    """Appends to a sink's file. Data that finds the disk full waits in memory, and goes out with a later write."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._backlog = Backlog()

    def write(self, data: bytes) -> None:
        """Appends data. Raises on any error but a full disk, and on that too once the backlog is over its limit."""
        self._backlog.append(data)
        try:
            self._backlog.drain(self._file.write)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self._backlog.is_over_limit:
                raise

    def close(self) -> None:
        """Tries once more to write the backlog, and closes the file."""
        with self._file, contextlib.suppress(OSError):
            self.write(b"")
