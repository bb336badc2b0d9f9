"""Packs completions into a batch of fixed shape. They fill the first microbatches, and a step skips the empty ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.data.loader.packing import pack_into_bins
from maxdeck.engine.objectives.policy import Sampled


class Completion(NamedTuple):
    """Holds one scored completion as JSON data, since a checkpoint between two updates on a batch stores it."""

    prompt: list[int]
    tokens: list[int]  # Empty for one that counts only in the metrics.
    logprobs: list[float | None]  # None for a token that is not learned.
    advantage: float
    logged: dict[str, float | None]


def filling_order(rows: int, microbatches: int, replicas: int) -> np.ndarray:
    """Returns the order in which to fill rows, so that one microbatch is full before the next begins.

    A microbatch is every nth row. DiLoCo's replicas are filled in turn, since each learns from its own rows alone.
    """
    return np.arange(rows).reshape(math.gcd(replicas, rows // microbatches), -1, microbatches).T.ravel()


def as_batch(
    completions: Sequence[Completion],
    routes: np.ndarray | None,
    shape: tuple[int, int],
    order: np.ndarray,
    most: int,
    metrics: Sequence[str],
) -> BatchWithExtras:
    """Packs up to `most` completions in each row, and fills the rows in `order`. `routes` has a row per completion."""
    tokens, targets, positions, segments = np.zeros((4, *shape), np.int32)
    weights, logprobs, advantages = np.zeros((3, *shape), np.float32)
    replayed = None if routes is None else np.zeros((*shape, *routes.shape[2:]), routes.dtype)
    documents = [(n, np.array(each.prompt + each.tokens)) for n, each in enumerate(completions) if each.tokens]
    longest_first = sorted(documents, key=lambda document: -len(document[1]))
    packed, _ = next(pack_into_bins(longest_first, (0, 0), shape[1], most, len(documents), best=False))
    for row, pieces in zip(order, packed, strict=False):
        end = 0
        for segment, (ids, index, _, size) in enumerate(pieces, 1):
            each = completions[index]
            end = end + size
            whole = np.s_[row, end - size : end]
            new = np.s_[row, end - len(each.tokens) : end]
            tokens[whole] = ids[:-1]
            targets[whole] = ids[1:]
            positions[whole] = range(size)
            segments[whole] = segment
            weights[new] = [logprob is not None for logprob in each.logprobs]
            logprobs[new] = [logprob or 0 for logprob in each.logprobs]
            advantages[new] = each.advantage
            if replayed is not None and routes is not None:
                replayed[whole] = routes[index, :size]
    logged = {name: np.zeros((shape[0], 2), np.float32) for name in metrics}
    for name, totals in logged.items():
        values = (each.logged.get(name) for each in completions)
        found = [value for value in values if value is not None]
        totals[0] = sum(found), len(found)
    return BatchWithExtras(
        Batch(tokens, targets, positions, segments, weights), Sampled(logprobs, advantages, logged, replayed)
    )
