"""Stored tables of tokens, with rows for tokens that the model did not have."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo, blocks, bounded, extent


class LongerReader:
    """Each new row is the mean of the old ones, as in transformers: a row of zeros could outweigh every token."""

    def __init__(self, stored: Reader, rows: Mapping[str, int]) -> None:
        self._stored, self._tensors, self._mean = stored, dict(stored.list()), cache(self._mean_row)
        for name, count in rows.items():
            (_, width), dtype = self._tensors[name]
            self._tensors[name] = TensorInfo((count, width), dtype)

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        old = self._stored.list()[name].shape
        box = bounded(slices, self._tensors[name].shape)
        if not box or box[0].stop <= old[0]:
            return self._stored.read(name, box)
        block = np.broadcast_to(self._mean(name)[box[1]], extent(box)).copy()
        if box[0].start < old[0]:
            block[: old[0] - box[0].start] = self._stored.read(name, (slice(box[0].start, old[0]), box[1]))
        return block

    def _mean_row(self, name: str) -> np.ndarray:
        shape = self._stored.list()[name].shape
        total = np.sum([self._stored.read(name, box).astype(np.float64).sum(0) for box in blocks(shape)], 0)
        return (total / shape[0]).astype(np.float32)


def rows_within(ids: Iterable[int], span: slice) -> tuple[list[int], list[int]]:
    """Which of `ids` fall in a block of a table, and their rows in that block."""
    found = {n: row - span.start for n, row in enumerate(ids) if span.start <= row < span.stop}
    return [*found], [*found.values()]
