"""Splits a data set into shards that are opened when needed. One that is small, or has an index, is a single shard."""

import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.readers.paths import CODECS, Files, format_of
from maxdeck.engine.data.readers.prepared import with_indexes
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import in_bucket
from maxdeck.engine.storage.digests import combined, file_digests, require_unchanged

SHARD_BYTES = 2**26  # Smaller files are taken together, since the last rows of each shard are not full.
_SAMPLED_DOCUMENTS = 64


def is_read_in_place(path: Path) -> bool:
    """Returns whether a file allows random access with no scan or copy first."""
    has_index = format_of(path) in ("megatron", "arrayrecord", "text")
    return has_index and not in_bucket(path) and path.suffix.lower() not in CODECS


def grouped(files: Files, least_bytes: int) -> list[Files]:
    """Groups consecutive files so that every group but the last has at least `least_bytes`."""
    groups: list[Files] = []
    held = least_bytes
    for path, size in files.items():
        if held >= least_bytes:
            groups.append({})
            held = 0
        groups[-1][path] = size
        held = held + size
    return groups


class Shards:
    """Holds one data set as a sequence of corpora.

    `first` stays open. Any other shard is closed, and its scratch file deleted, once no data stream holds it.
    """

    def __init__(
        self,
        name: str,
        first: Corpus,
        groups: list[Files] | None = None,
        open_one: Callable[[Files], Corpus] | None = None,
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
        self.files = [path for group in self._groups for path in group]
        self._file_digests = file_digests(with_indexes(self.files))
        self.digest = combined(self._file_digests.values())
        self.count = len(self) if len(self) > 1 else len(first)  # Of the shards if it is streamed, else of documents.

    @cached_property
    def signature(self) -> dict[str, Any]:
        """Returns what a position stores of the data, so that a resume can tell how it has changed."""
        indexes = range(0, self.count, 1 + self.count // _SAMPLED_DOCUMENTS)
        checksums = ((index, self.checksum(index)) for index in indexes)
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

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, number: int) -> Corpus:
        with self._locks[number]:
            if (corpus := self._open.get(number)) is None:
                assert self._open_one
                corpus = self._open_one(self._groups[number])
                require_unchanged({path: self._file_digests[path] for path in with_indexes(self._groups[number])})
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
