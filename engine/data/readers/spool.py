"""Gives random access to the bytes of any data file. What cannot be read in place is copied to a scratch file."""

import codecs
import io
import math
import os
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from maxdeck.engine.data.readers.paths import FilePart
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.backoff import Backoff
from maxdeck.engine.storage.buckets import failures_as_bad_input, in_bucket, object_info, read_range
from maxdeck.engine.storage.digests import FileGuard, ObjectGuard
from maxdeck.engine.storage.files import encoding_of

BLOCK_BYTES = 2**23
FETCHED_BYTES = 2**25  # In one request.
FREE_EXPANSION_BYTES = 2**28
MAX_EXPANSION = 200
RETRY_SECONDS = 600
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class FileSpan:
    """Refers to a file's content: a range of the file itself, on a disk or in a bucket, or of the scratch file."""

    path: Path
    start: int
    size: int
    scratch: IO[bytes] | None = None
    guard: FileGuard | ObjectGuard | None = field(default=None, compare=False)
    part: FilePart | None = None  # Of a Parquet file, if only some of its row groups are wanted.

    @property
    def is_remote(self) -> bool:
        """Returns whether every read is a request."""
        return not self.scratch and in_bucket(self.path)

    def read(self, offset: int, size: int) -> bytes:
        """Reads up to `size` bytes from `offset`. Raises if the file has changed since it was opened."""
        size = max(0, min(size, self.size - offset))
        if self.scratch:
            return os.pread(self.scratch.fileno(), size, self.start + offset)
        if isinstance(self.guard, ObjectGuard):
            with failures_as_bad_input(self.path):
                return _read_with_retries(self.path, self.start + offset, self.start + offset + size, self.guard)
        try:
            descriptor = os.open(self.path, os.O_RDONLY)  # Not kept open: there may be a million files.
            try:
                data = os.pread(descriptor, size, self.start + offset)
                if self.guard:
                    self.guard.check(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) < size:
            raise InputError(
                f"{self.path} became shorter while it was being read. Leave data files unchanged in a run."
            )
        return data

    def require_unchanged(self) -> None:
        """Raises if the file has other content now. It is for readers that open the file themselves."""
        self.read(0, 0)

    def blocks(self, stop: int | None = None) -> Iterator[bytes]:
        """Yields the content in blocks, up to the offset `stop`."""
        stop = self.size if stop is None else stop
        step = FETCHED_BYTES if self.is_remote else BLOCK_BYTES
        return (self.read(offset, min(step, stop - offset)) for offset in range(0, stop, step))

    def as_file(self, buffer_bytes: int = 2**20) -> io.BufferedReader:
        """Returns a seekable binary file object over the content."""
        return io.BufferedReader(_SpanFile(self), buffer_bytes)

    def where(self, offset: int) -> str:
        """Returns the file and the line of an offset. It reads from the start, so it is for errors only."""
        line = 1 + sum(block.count(b"\n") for block in self.blocks(offset))
        return f"{self.path}, line {line}"


class _SpanFile(io.RawIOBase):
    def __init__(self, span: FileSpan) -> None:
        self._span = span
        self._offset = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._span.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._span.read(self._offset, min(len(buffer), FETCHED_BYTES))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class RowIndex:
    """Stores each row's offset, size and line or number. It is on disk, so that memory use stays flat."""

    _ENTRY = struct.Struct("<3q")

    def __init__(self, path: Path, scratch: IO[bytes]) -> None:
        self._path = path
        self._scratch = scratch
        self._start = scratch.tell()
        self._count = 0

    def extend(self, entries: Any) -> None:
        """Appends entries of (offset, size, line or number)."""
        _append(self._scratch, np.asarray(entries, "<i8").tobytes(), self._path)
        self._count += len(entries)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> tuple[int, ...]:
        size = self._ENTRY.size
        return self._ENTRY.unpack(os.pread(self._scratch.fileno(), size, self._start + row * size))


class Spool:
    """Owns scratch files. They are in TMPDIR and have no names, so they vanish with the process however it ends."""

    @cached_property
    def _scratch(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    @cached_property
    def _indexes(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def new_index(self, path: Path) -> RowIndex:
        """Starts an index for a file. It must be complete before the next is started."""
        return RowIndex(path, self._indexes)

    def hold(self, path: Path, blocks: Iterable[bytes]) -> FileSpan:
        """Appends blocks to the scratch file, and returns them as the content of `path`."""
        start = self._scratch.tell()
        for block in blocks:
            _append(self._scratch, block, path)
        return FileSpan(path, start, self._scratch.tell() - start, self._scratch)

    def fetch(self, path: Path, copies_up_to: float = math.inf) -> FileSpan:
        """Returns a file's bytes as they are stored. A remote file is downloaded, or if too large read by ranges."""
        with failures_as_bad_input(path):
            if in_bucket(path):
                info = object_info(path)
                span = FileSpan(path, 0, info["size"], guard=ObjectGuard(path, info))
            else:
                span = FileSpan(path, 0, path.stat().st_size, guard=FileGuard(path))
        return self.on_disk(span) if span.size <= copies_up_to else span

    def on_disk(self, span: FileSpan) -> FileSpan:
        """Returns the content on a local disk, downloading it if it is remote."""
        return self.hold(span.path, span.blocks()) if span.is_remote else span

    def expand(self, span: FileSpan) -> FileSpan:
        """Returns the content decompressed, if its first bytes say that it is compressed."""
        head = span.read(0, 4)
        codec = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)
        return self.hold(span.path, within_limit(span, _decompressed(span, codec))) if codec else span

    def open_text(self, path: Path, encoding: str = "", sample_bytes: int = BLOCK_BYTES) -> FileSpan:
        """Returns a file as UTF-8 without a byte-order mark. Without `encoding`, it is guessed from a sample."""
        span = self.on_disk(self.expand(self.fetch(path, FETCHED_BYTES)))
        if span.read(0, 3) == codecs.BOM_UTF8:
            return replace(span, start=span.start + 3, size=span.size - 3)
        if not encoding:
            encoding = encoding_of(span.read(0, sample_bytes))
            if encoding == "cp1252":
                notice(f"{path} is not UTF-8, and is read as Windows-1252. data_encoding names another encoding.")
        if codecs.lookup(encoding).name == "utf-8":
            return span
        try:
            return self.hold(path, (text.encode() for text in codecs.iterdecode(span.blocks(), encoding)))
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text. Save it as UTF-8, or set data_encoding.") from error


def check_expansion(compressed: FileSpan, expanded_bytes: int) -> None:
    """Raises if a file has expanded so much that it may be a decompression bomb."""
    if expanded_bytes > FREE_EXPANSION_BYTES + MAX_EXPANSION * compressed.size:
        raise InputError(
            f"{compressed.path} expands to over {MAX_EXPANSION} times its size plus "
            f"{FREE_EXPANSION_BYTES // 2**20} MiB. If that is as it should be, store it uncompressed."
        )


def within_limit(compressed: FileSpan, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields decompressed blocks, checking their total size with `check_expansion`."""
    total = 0
    for block in blocks:
        total += len(block)
        check_expansion(compressed, total)
        yield block


def _append(scratch: IO[bytes], data: bytes, path: Path) -> None:
    try:
        scratch.write(data)
        scratch.flush()
    except OSError as error:
        raise InputError(f"No room to expand {path}: {error.strerror}. Set TMPDIR to a larger disk.") from error


def _decompressed(span: FileSpan, codec: str) -> Iterator[bytes]:
    import pyarrow

    file = span.as_file(FETCHED_BYTES) if span.is_remote else span.as_file()
    try:
        with pyarrow.CompressedInputStream(pyarrow.PythonFile(file, "r"), codec) as stream:
            while block := stream.read(BLOCK_BYTES):
                yield block
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{span.path} is damaged or cut short ({first_line(error)}). Fetch it again.") from error


def _read_with_retries(path: Path, start: int, stop: int, guard: ObjectGuard) -> bytes:
    deadline = time.monotonic() + RETRY_SECONDS
    backoff = Backoff(first_seconds=1, longest_seconds=15)
    while True:
        try:
            data = read_range(path, start, stop)
            guard.check(at_once=len(data) != stop - start)
            if len(data) != stop - start:
                raise OSError("it was cut short on the way")
            return data
        except OSError as error:
            if isinstance(error, FileNotFoundError | PermissionError) or time.monotonic() > deadline:
                raise
            if not backoff.has_failed:
                notice(f"{path} is unreachable ({first_line(error)}). Retrying for {RETRY_SECONDS // 60} minutes.")
        time.sleep(backoff.next_pause())
