"""Splits a data set into shards that are opened when needed. One that is small, or has an index, is a single shard."""

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.readers.paths import CODECS, DataFile, FilePart, Files, as_part, format_of
from maxdeck.engine.data.readers.prepared import with_indexes
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.data.readers.tables import row_group_rows
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import in_bucket
from maxdeck.engine.storage.digests import combined, file_digests, require_unchanged

SHARD_BYTES = 2**26  # Smaller files are taken together, since the last rows of each shard are not full.
SPLIT_BYTES = 2**28
_SAMPLED_DOCUMENTS = 64
ShardFiles = Mapping[DataFile, int]  # With their sizes.
F = TypeVar("F")


def is_read_in_place(path: Path) -> bool:
    """Returns whether a file allows random access with no scan or copy first."""
    has_index = format_of(path) in ("megatron", "arrayrecord", "text")
    return has_index and not in_bucket(path) and path.suffix.lower() not in CODECS


def with_tables_split(files: Files) -> dict[DataFile, int]:
    """Replaces each large Parquet file by parts of about `SPLIT_BYTES`, or of one row group if that is larger.

    Only the first such file's footer is read, since there may be 100,000 files. The others are taken to be like it.
    """
    large = {
        path: size
        for path, size in files.items()
        if size > SPLIT_BYTES and format_of(path) == "parquet" and path.suffix.lower() not in CODECS
    }
    first = next(iter(large), None)
    rows = row_group_rows(Spool().fetch(first, copies_up_to=0)) if first else []
    part_bytes = max(SPLIT_BYTES, -(-large[first] // max(1, len(rows)))) if first else SPLIT_BYTES
    split: dict[DataFile, int] = {}
    for path, size in files.items():
        count = -(-size // part_bytes) if path in large else 1
        if count == 1:
            split[path] = size
            continue
        for part in (FilePart(path, number, count) for number in range(count)):
            if path == first:  # The run's length is estimated from the first shard's size, so that one is exact.
                own_rows = sum(rows[group] for group in part.row_groups(len(rows)))
                split[part] = size * own_rows // max(1, sum(rows))
            else:
                split[part] = size // count
    return split


def grouped(files: Mapping[F, int], least_bytes: int) -> list[dict[F, int]]:
    """Groups consecutive files so that every group but the last has at least `least_bytes`."""
    groups: list[dict[F, int]] = []
    held = least_bytes
    for path, size in files.items():
        if held >= least_bytes:
            groups.append({})
            held = 0
        groups[-1][path] = size
        held = held + size
    return groups


def _paths(files: Iterable[DataFile]) -> list[Path]:
    return [*dict.fromkeys(as_part(file).path for file in files)]


class Shards:
    """Holds one data set as a sequence of corpora.

    `first` stays open. Any other shard is closed, and its scratch file deleted, once no data stream holds it.
    """

    def __init__(
        self,
        name: str,
        first: Corpus,
        groups: Sequence[ShardFiles] | None = None,
        open_one: Callable[[ShardFiles], Corpus] | None = None,
    ) -> None:
        self.name = name
        self.first = first
        self._groups = groups or [{}]
        self._open_one = open_one
        self._open = weakref.WeakValueDictionary({0: first})
        self._locks = [threading.Lock() for _ in self._groups]
        sizes = [size for group in self._groups for size in group.values()]
        self.fingerprint = zlib.crc32(np.array(sizes, "<i8").tobytes()) if len(self) > 1 else first.fingerprint
        self.scale = (
            sum(sizes) / max(1, sum(self._groups[0].values())) if len(self) > 1 else 1.0
        )  # Total size / first's.
        self.files = _paths(file for group in self._groups for file in group)
        self._file_digests = file_digests(with_indexes(self.files))
        self.digest = combined(self._file_digests.values())
        self.count = len(self) if len(self) > 1 else len(first)  # Of the shards if it is streamed, else of documents.

    @cached_property
    def signature(self) -> dict[str, Any]:
        """Returns what a position stores of the data, so that a resume can tell how it has changed."""
        indexes = range(0, self.count, 1 + self.count // _SAMPLED_DOCUMENTS)
        sampled = indexes if len(self) > 1 else self.first.reading_ahead(indexes)
        checksums = ((index, self.checksum(index)) for index in sampled)
        return {
            "fingerprint": self.fingerprint,
            "digest": self.digest,
            "is_streamed": len(self) > 1,
            "count": self.count,
            "sample": [[index, checksum] for index, checksum in checksums if checksum is not None],
        }

    def checksum(self, index: int) -> int | None:
        """Returns a checksum of a document's tokens, or if the data is streamed a shard's size. A bad row has none."""
        if index >= self.count:
            return None
        if len(self) > 1:
            return sum(self._groups[index].values())
        with suppress(InputError):  # It is reported when its turn comes.
            return zlib.crc32(self.first[index].tobytes())
        return None

    def scratch_bytes(self, streams: int) -> int:
        """Estimates the most that this many data streams add to TMPDIR: each has its shard and the next one open."""
        sizes = [sum(group.values()) for group in self._groups]
        opened = sorted(sizes[1:])[-2 * streams :]
        return self.first.scratch_bytes * sum(opened) // max(1, sizes[0])

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, number: int) -> Corpus:
        with self._locks[number]:
            if (corpus := self._open.get(number)) is None:
                assert self._open_one
                corpus = self._open_one(self._groups[number])
                paths = with_indexes(_paths(self._groups[number]))
                require_unchanged({path: self._file_digests[path] for path in paths})
                self._open[number] = corpus
            return corpus

    def ahead(self, number: int) -> list[Corpus]:
        """Opens a shard in the background. It stays open while the list is held; an error is raised on real use."""

        def open_into() -> None:
            with suppress(Exception):
                held.append(self[number])

        held: list[Corpus] = []
        if len(self) > 1:
            threading.Thread(target=open_into, name="shard", daemon=True).start()
        return held
