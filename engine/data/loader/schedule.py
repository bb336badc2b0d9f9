"""Decides which rows of a step's batch are filled, and from which data set. Both depend only on the step."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from maxdeck.engine.config.data import BatchConfig

_GOLDEN = 0x9E3779B97F4A7C15  # Its multiples, modulo 2^64, are spread as evenly as any can be.
Weights = Sequence[float]


def ramp(batch: BatchConfig) -> list[tuple[int, int]]:
    """Returns each ramp-up batch size, and its number of steps. As in MaxText, the stages share the samples equally."""
    if not batch.enable_rampup_batch_size:
        return []
    assert batch.global_batch_size and batch.global_batch_size_start and batch.global_batch_size_increment
    sizes = range(batch.global_batch_size_start, batch.global_batch_size, batch.global_batch_size_increment)
    return [(size, math.ceil(batch.global_rampup_samples / len(sizes) / size)) for size in sizes]


def filled_rows(step: int, rows: int, streams: int, stages: Sequence[tuple[int, int]]) -> Sequence[int]:
    """Returns the rows that a step fills. During ramp-up the data streams take turns, to advance equally."""
    given = 0
    for size, steps in stages:
        if step < steps:
            slots = ((given + step * size + n) % rows for n in range(size))
            return sorted(slot % streams * (rows // streams) + slot // streams for slot in slots)
        step = step - steps
        given = given + size * steps
    return range(rows)


def weights_at(step: int, first: Weights, changes: Sequence[tuple[int, Weights]]) -> Weights:
    """Returns the mixture's weights at a step: the latest change by then, or else the first weights."""
    return next((weights for start, weights in reversed(changes) if start <= step), first)


def data_sets_for(row_in_run: int, weights: Weights) -> Iterator[int]:
    """Yields the data set that fills this row, and then the fallbacks for when it has ended."""
    left = {number: weight for number, weight in enumerate(weights) if weight}
    point = (row_in_run + 1) * _GOLDEN % 2**64 / 2**64
    while len(left) > 1:
        ends = [*itertools.accumulate(left.values())]
        place = min(bisect_right(ends, point * ends[-1]), len(ends) - 1)
        chosen = [*left][place]
        point = 1 - (ends[place] - point * ends[-1]) / left.pop(chosen)
        yield chosen
    yield from left
