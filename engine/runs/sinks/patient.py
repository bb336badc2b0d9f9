"""A mirror's file, which outlasts a full disk as the event log does."""

import contextlib
import errno
import os
from pathlib import Path

from maxdeck.engine.runs.log import BACKLOG_BYTES


class PatientFile:
    """Appends. What finds no room waits in memory, and goes out with a later write."""

    def __init__(self, path: Path, *, durable: bool = False) -> None:
        self._file = path.open("ab", buffering=0)
        self._backlog = bytearray()
        self._durable = durable

    def write(self, data: bytes) -> None:
        self._backlog += data
        try:
            while self._backlog:
                del self._backlog[: self._file.write(self._backlog)]
            if self._durable:
                os.fsync(self._file.fileno())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(self._backlog) > BACKLOG_BYTES:
                raise

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):
            self.write(b"")
