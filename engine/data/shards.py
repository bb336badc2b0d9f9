"""A data set as shards that are opened when their turn comes. One that is small, or has an index, is a single shard."""

import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.paths import CODECS, Files, format_of
from maxdeck.engine.storage.buckets import in_bucket

SHARD_BYTES = 2**26  # Smaller files are taken together, since the last rows of each shard are not full.


def is_read_in_place(path: Path) -> bool:
    """At random, with no scan or copy first."""
    has_index = format_of(path) in ("megatron", "arrayrecord", "text")
    return has_index and not in_bucket(path) and path.suffix.lower() not in CODECS


def grouped(files: Files, least_bytes: int) -> list[Files]:
    groups: list[Files] = []
    held = least_bytes
    for path, size in files.items():
        if held >= least_bytes:
            groups.append({})
            held = 0
        groups[-1][path], held = size, held + size
    return groups


class Shards:
    """`first` stays open. Any other is closed, and its scratch file gone, once no stream holds it."""

    def __init__(
        self,
        name: str,
        first: Corpus,
        groups: list[Files] | None = None,
        open_one: Callable[[Files], Corpus] | None = None,
    ) -> None:
        self.name, self.first, self._groups, self._open_one = name, first, groups or [{}], open_one
        self._open = weakref.WeakValueDictionary({0: first})
        self._locks = [threading.Lock() for _ in self._groups]
        sizes = [size for group in self._groups for size in group.values()]
        self.fingerprint = zlib.crc32(np.array(sizes, "<i8").tobytes()) if len(self) > 1 else first.fingerprint
        self.scale = sum(sizes) / max(1, sum(self._groups[0].values())) if len(self) > 1 else 1.0  # Over `first`.

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, number: int) -> Corpus:
        with self._locks[number]:
            if (corpus := self._open.get(number)) is None:
                assert self._open_one
                corpus = self._open[number] = self._open_one(self._groups[number])
            return corpus

    def ahead(self, number: int) -> list[Corpus]:
        """Opens one in the background. It stays open while the list is held; an error waits for its turn."""

        def open_into() -> None:
            with suppress(Exception):
                held.append(self[number])

        held: list[Corpus] = []
        if len(self) > 1:
            threading.Thread(target=open_into, name="shard", daemon=True).start()
        return held
