"""Extends stored embedding tables with rows for new tokens."""

import threading
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo, blocks, bounded, extent


class ResizedEmbeddingsReader:
    """Reads tables extended to `rows`.

    Each new row is the mean of the old ones, as in transformers, since a row of zeros could outweigh every token.
    """

    def __init__(self, stored: Reader, rows: Mapping[str, int]) -> None:
        self._stored = stored
        self._tensors = dict(stored.list())
        self._mean = cache(self._mean_row)
        self._lock = threading.Lock()  # The mean reads the whole table, which only one thread should do.
        for name, count in rows.items():
            (_, width), dtype = self._tensors[name]
            self._tensors[name] = TensorInfo((count, width), dtype)

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors, with the tables at their new size."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor, in float32 if it includes new rows."""
        old = self._stored.list()[name].shape
        region = bounded(slices, self._tensors[name].shape)
        if not region or region[0].stop <= old[0]:
            return self._stored.read(name, region)
        with self._lock:
            block = np.broadcast_to(self._mean(name)[region[1]], extent(region)).copy()
        if region[0].start < old[0]:
            block[: old[0] - region[0].start] = self._stored.read(name, (slice(region[0].start, old[0]), region[1]))
        return block

    def _mean_row(self, name: str) -> np.ndarray:
        shape = self._stored.list()[name].shape
        total = np.sum([self._stored.read(name, region).astype(np.float64).sum(0) for region in blocks(shape)], 0)
        return (total / shape[0]).astype(np.float32)


def rows_within(ids: Iterable[int], span: slice) -> tuple[list[int], list[int]]:
    """Returns the positions in `ids` of those that fall in a block of a table, and their rows in that block."""
    found = {n: row - span.start for n, row in enumerate(ids) if span.start <= row < span.stop}
    return [*found], [*found.values()]
