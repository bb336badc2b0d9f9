"""Random access to the bytes of any data file. What cannot be read in place is first expanded to a scratch file."""

import codecs
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.storage.files import encoding_of

BLOCK_BYTES = 2**23
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class Span:
    """A file's content: a range of the file itself, or of the scratch file."""

    path: Path
    start: int
    size: int
    scratch: IO[bytes] | None = None

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self.size - offset))
        if self.scratch:
            return os.pread(self.scratch.fileno(), size, self.start + offset)
        try:
            with self.path.open("rb", buffering=0) as file:  # Not kept open: there may be a million files.
                data = os.pread(file.fileno(), size, self.start + offset)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) < size:
            raise InputError(
                f"{self.path} became shorter while it was being read. Leave data files unchanged in a run."
            )
        return data

    def blocks(self, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        return (self.read(offset, min(BLOCK_BYTES, stop - offset)) for offset in range(0, stop, BLOCK_BYTES))

    def where(self, offset: int) -> str:
        """For errors only: it counts the lines from the start."""
        line = 1 + sum(block.count(b"\n") for block in self.blocks(offset))
        return f"{self.path}, line {line}"


class Spool:
    """The scratch file is in TMPDIR and has no name, so it vanishes with the process however that ends."""

    @cached_property
    def _scratch(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def hold(self, path: Path, blocks: Iterable[bytes]) -> Span:
        start = self._scratch.tell()
        for block in blocks:
            try:
                self._scratch.write(block)
                self._scratch.flush()
            except OSError as error:
                raise InputError(f"No room to expand {path}: {error.strerror}. Set TMPDIR to a larger disk.") from error
        return Span(path, start, self._scratch.tell() - start, self._scratch)

    def open(self, path: Path) -> Span:
        """Decompressed, if its first bytes say that it is compressed."""
        span = Span(path, 0, path.stat().st_size)
        codec = next((name for magic, name in _MAGIC.items() if span.read(0, 4).startswith(magic)), None)
        return self.hold(path, _decompressed(path, codec)) if codec else span

    def open_text(self, path: Path) -> Span:
        """As UTF-8, without a byte-order mark."""
        span = self.open(path)
        head = span.read(0, 4)
        if head.startswith(codecs.BOM_UTF8):
            return Span(path, span.start + 3, span.size - 3, span.scratch)
        if (encoding := encoding_of(head)) == "utf-8-sig":
            return span
        try:
            return self.hold(path, (text.encode() for text in codecs.iterdecode(span.blocks(), encoding)))
        except UnicodeError as error:
            raise InputError(f"{path} starts as {encoding} text but is not valid. Save it as UTF-8.") from error


def _decompressed(path: Path, codec: str) -> Iterator[bytes]:
    import pyarrow

    try:
        with pyarrow.CompressedInputStream(str(path), codec) as stream:
            while block := stream.read(BLOCK_BYTES):
                yield block
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is damaged or cut short ({first_line(error)}). Fetch it again.") from error
