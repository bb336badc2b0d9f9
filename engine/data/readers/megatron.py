"""Reads Megatron's indexed token files in place, and writes them.

NAME.bin has the ids. NAME.idx has a header, each sequence's length and byte offset, and each document's first sequence.
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from maxdeck.engine.data.readers.documents import MAX_ROW_BYTES, Document, too_large
from maxdeck.engine.data.readers.spool import FileSpan
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import write_atomically
from maxdeck.engine.storage.staging import write_file

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # The magic bytes, the version, the type, and the entries of the two lists.
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class MegatronFile:
    """Reads the documents of one .bin file through its .idx."""

    def __init__(self, ids: FileSpan, index: FileSpan) -> None:
        header = index.read(0, _HEADER.size).ljust(_HEADER.size)
        magic, version, code, self._sequences, bounds = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, _VERSION) or code not in _TYPES:
            raise InputError(f"{index.path} is no Megatron index of token ids, version 1. Write it again.")
        self.span = ids
        self._index = index
        self._type = np.dtype(_TYPES[code])
        self._count = max(0, bounds - 1)
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._firsts_at = self._offsets_at + 8 * self._sequences
        if index.size < self._firsts_at + 8 * bounds or (self._sequences and self._end(self._sequences - 1) > ids.size):
            raise InputError(f"{ids.path} or its index is cut short. Fetch both again.")

    def _start(self, sequence: int) -> int:
        return int.from_bytes(self._index.read(self._offsets_at + 8 * sequence, 8), "little")

    def _end(self, sequence: int) -> int:
        length = int.from_bytes(self._index.read(_HEADER.size + 4 * sequence, 4), "little")
        return self._start(sequence) + length * self._type.itemsize

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Document:
        first, after = struct.unpack("<2Q", self._index.read(self._firsts_at + 8 * index, 16))
        if not first <= after <= self._sequences:
            raise ValueError("the index is damaged. Fetch it again")
        start, stop = (self._start(first), self._end(after - 1)) if after > first else (0, 0)
        if not start <= stop <= self.span.size or (stop - start) % self._type.itemsize:
            raise ValueError("the index is damaged. Fetch it again")
        if stop - start > 4 * MAX_ROW_BYTES:  # As many ids as a row may have bytes.
            raise too_large(self.where(index))
        return Document(np.frombuffer(self.span.read(start, stop - start), self._type))

    def where(self, index: int) -> str:
        """Returns the file and the document's number, from 1."""
        return f"{self.span.path}, document {index + 1}"


def write_megatron(path: Path, documents: Iterable[np.ndarray], vocabulary: int) -> None:
    """Writes the .bin at `path`, and then its index atomically. A document is one sequence, or none if empty."""
    code = 8 if vocabulary <= 2**16 else 4
    lengths = []

    def as_bytes(ids: np.ndarray) -> bytes:
        lengths.append(len(ids))
        return ids.astype(_TYPES[code]).tobytes()

    write_file(path, map(as_bytes, documents))
    every = np.array(lengths, "<i4")
    sizes = every[every > 0]
    firsts = np.cumsum([0, *(every > 0)], dtype="<i8")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(_TYPES[code]).itemsize
    header = _HEADER.pack(_MAGIC, _VERSION, code, len(sizes), len(firsts))
    write_atomically(path.with_suffix(".idx"), header + sizes.tobytes() + offsets.tobytes() + firsts.tobytes())
