"""Which rows of a step's batch are filled, and from which data set. Both follow from the step's number alone."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from maxdeck.engine.config.data import BatchConfig

_GOLDEN = 0x9E3779B97F4A7C15  # Its multiples, modulo 2^64, are spread as evenly as any can be.
Weights = Sequence[float]


def ramp(batch: BatchConfig) -> list[tuple[int, int]]:
    """Each smaller size, and the steps that it lasts. As in MaxText, the stages share the rows equally."""
    if not batch.enable_rampup_batch_size:
        return []
    assert batch.global_batch_size and batch.global_batch_size_start and batch.global_batch_size_increment
    sizes = range(batch.global_batch_size_start, batch.global_batch_size, batch.global_batch_size_increment)
    return [(size, math.ceil(batch.global_rampup_samples / len(sizes) / size)) for size in sizes]


def filled_rows(step: int, rows: int, streams: int, stages: Sequence[tuple[int, int]]) -> Sequence[int]:
    """While the batch is small, the streams take turns, so that they all advance alike."""
    given = 0
    for size, steps in stages:
        if step < steps:
            slots = ((given + step * size + n) % rows for n in range(size))
            return sorted(slot % streams * (rows // streams) + slot // streams for slot in slots)
        step = step - steps
        given = given + size * steps
    return range(rows)


def weights_at(step: int, first: Weights, changes: Sequence[tuple[int, Weights]]) -> Weights:
    return next((weights for start, weights in reversed(changes) if start <= step), first)


def data_sets_for(row_in_run: int, weights: Weights) -> Iterator[int]:
    """The one that fills this row, and then those that stand in if it has ended."""
    left = {number: weight for number, weight in enumerate(weights) if weight}
    point = (row_in_run + 1) * _GOLDEN % 2**64 / 2**64
    while len(left) > 1:
        ends = [*itertools.accumulate(left.values())]
        chosen = [*left][place := min(bisect_right(ends, point * ends[-1]), len(ends) - 1)]
        point = 1 - (ends[place] - point * ends[-1]) / left.pop(chosen)
        yield chosen
    yield from left
