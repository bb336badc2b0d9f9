"""Completions as a batch of one shape. They are packed into the first microbatches, and a step skips the empty ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.data.batches import Batch, WithKnown
from maxdeck.engine.objectives.policy import Sampled


class Completion(NamedTuple):
    """Plain data, since a checkpoint between two updates on one batch holds it."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    advantage: float
    logged: dict[str, float | None]


def first_fit(sizes: Sequence[int], length: int, most: int) -> list[list[int]]:
    """Rows of indices, the longest first."""
    rows: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        fitting = (row for row in rows if len(row) < most and sum(sizes[n] for n in row) + sizes[index] <= length)
        if (row := next(fitting, None)) is None:
            rows.append(row := [])
        row.append(index)
    return rows


def filling_order(rows: int, microbatches: int, replicas: int) -> np.ndarray:
    """A microbatch is every nth row. DiLoCo's replicas take turns, since each learns from its own rows alone."""
    return np.arange(rows).reshape(math.gcd(replicas, rows // microbatches), -1, microbatches).T.ravel()


def as_batch(
    completions: Sequence[Completion], routes: np.ndarray | None, shape: tuple[int, int], order: np.ndarray, most: int
) -> WithKnown:
    """With up to `most` in a row, and the rows filled in that `order`. `routes` has a row for each completion."""
    tokens, targets, positions, segments = np.zeros((4, *shape), np.int32)
    weights, logprobs, leads = np.zeros((3, *shape), np.float32)
    replayed = None if routes is None else np.zeros((*shape, *routes.shape[2:]), routes.dtype)
    sizes = [len(each.prompt) + len(each.tokens) - 1 for each in completions]
    for row, indices in zip(order, first_fit(sizes, shape[1], most), strict=False):
        end = 0
        for segment, index in enumerate(indices, 1):
            each, size, end = completions[index], sizes[index], end + sizes[index]
            ids = each.prompt + each.tokens
            whole, new = np.s_[row, end - size : end], np.s_[row, end - len(each.tokens) : end]
            tokens[whole], targets[whole], positions[whole], segments[whole] = ids[:-1], ids[1:], range(size), segment
            weights[new], logprobs[new], leads[new] = 1, each.logprobs, each.advantage
            if replayed is not None and routes is not None:
                replayed[whole] = routes[index, :size]
    logged = {name: np.zeros((shape[0], 2), np.float32) for name in completions[0].logged}
    for name, totals in logged.items():
        found = [x for each in completions if (x := each.logged[name]) is not None]
        totals[0] = sum(found), len(found)
    return WithKnown(Batch(tokens, targets, positions, segments, weights), Sampled(logprobs, leads, logged, replayed))
