"""Computes a tensor's statistics, and the differences between two models. Both stream the values."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from maxdeck.engine.checkpoints.reader import Reader, Shape, as_contiguous, blocks, in_reading_order

BINS = 32
_PIECE_ELEMENTS = 2**18


@dataclass(frozen=True)
class Statistics:
    """Describes a tensor's finite values, with None if it has none. The bins are equal, from `min` to `max`."""

    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    nan: int
    inf: int
    histogram: list[int]


def _pieces(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for flat in (chunk.ravel("K") for chunk in chunks):
        yield from (flat[at : at + _PIECE_ELEMENTS] for at in range(0, len(flat), _PIECE_ELEMENTS))


def statistics(chunks: Callable[[], Iterable[np.ndarray]]) -> Statistics:
    """Computes the statistics of the values that `chunks` yields.

    A dtype of up to 16 bits has few values, which are counted in one pass. A wider one needs another for its histogram.
    """
    tally = np.zeros(2**16, np.int64)
    narrow = None

    def wide_values() -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        nonlocal narrow
        for piece in _pieces(chunks()):
            if piece.itemsize > 2:
                yield piece.real.astype(np.float64), None
            else:
                narrow = piece.dtype
                tally[...] += np.bincount(piece.view(f"u{piece.itemsize}"), minlength=len(tally))
        if narrow is not None:
            yield counted()

    def counted() -> tuple[np.ndarray, np.ndarray]:
        assert narrow is not None
        codes = np.flatnonzero(tally)
        return codes.astype(f"u{narrow.itemsize}").view(narrow).astype(np.float64), tally[codes]

    def finite(values: np.ndarray, counts: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        kept = np.isfinite(values)
        return (values, counts) if kept.all() else (values[kept], None if counts is None else counts[kept])

    def size(values: np.ndarray, counts: np.ndarray | None) -> int:
        return len(values) if counts is None else int(counts.sum())

    total = 0
    nan = 0
    seen = 0
    mean = 0.0
    squares = 0.0
    low = math.inf
    high = -math.inf
    with np.errstate(invalid="ignore", over="ignore"):
        for values, counts in wide_values():
            total += size(values, counts)
            nan += int(np.isnan(values).sum() if counts is None else counts[np.isnan(values)].sum())
            values, counts = finite(values, counts)
            if more := size(values, counts):  # Chan's update, which keeps its precision far from zero.
                centre = float(np.average(values, weights=counts))
                spread = float(np.average(np.square(values - centre), weights=counts))
                shift = centre - mean
                squares += more * spread + shift * shift * seen * more / (seen + more)
                mean = mean + shift * more / (seen + more)
                seen = seen + more
                low = min(low, float(values.min()))
                high = max(high, float(values.max()))
        if not seen:
            return Statistics(None, None, None, None, nan, total - nan, [0] * BINS)
        histogram = np.zeros(BINS, np.int64)
        for values, counts in (finite(*pair) for pair in ([counted()] if narrow is not None else wide_values())):
            bins = np.minimum(((values - low) * (BINS / (high - low or 1))).astype(np.intp), BINS - 1)
            histogram += np.bincount(bins, counts, BINS).astype(np.int64)
    return Statistics(mean, math.sqrt(squares / seen), low, high, nan, total - seen - nan, histogram.tolist())


@dataclass(frozen=True)
class Difference:
    """Describes how one tensor differs between two models.

    The figures are None where the shapes differ. A NaN or an infinity on one side alone makes them infinite.
    """

    name: str
    shape: Shape | None
    other_shape: Shape | None
    dtype: str | None
    other_dtype: str | None
    max_abs: float | None = None
    relative: float | None = None  # The norm of the difference, over the larger of the two norms.

    @property
    def is_same(self) -> bool:
        """Returns whether both models have the tensor, with equal values."""
        return self.max_abs == 0


def differences(one: Reader, other: Reader, names: Iterable[str], advance: Callable[[int], None]) -> list[Difference]:
    """Compares the named tensors. Mismatched shapes come first, and then the largest differences."""
    found = []
    for name in in_reading_order(names):
        (shape, dtype), (other_shape, other_dtype) = (side.list().get(name, (None, None)) for side in (one, other))
        figures = _distance(one, other, name) if shape == other_shape else (None, None)
        found.append(Difference(name, shape, other_shape, dtype, other_dtype, *figures))
        advance(one.list()[name].bytes if shape is not None else 0)
    return sorted(found, key=lambda each: (each.max_abs is not None, -(each.max_abs or 0)))


def _distance(one: Reader, other: Reader, name: str) -> tuple[float, float]:
    largest = 0.0
    squares = np.zeros(3)
    for region in blocks(one.list()[name].shape):
        sides = (_pieces([as_contiguous(side.read(name, region), "float32")]) for side in (one, other))
        for a, b in zip(*sides, strict=True):
            finite = np.isfinite(a) & np.isfinite(b)
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf, math.inf
            a, b = (np.where(finite, side, 0).astype(np.float64) for side in (a, b))
            largest = max(largest, float(np.abs(a - b).max()))
            squares += [np.square(x).sum() for x in (a - b, a, b)]
    return largest, math.sqrt(squares[0] / (squares[1:].max() or 1))
