"""Computes the log-probability of each token, given those before it."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.config.block_diffusion import NO_SCORES
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.generate import bucket, check_length
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, bind

BATCH_TOKENS = 4096


def score_tokens(model: Decoder, arrays: Arrays, ids: Array) -> Array:
    """Returns the log-probabilities of `ids[:, 1:]`. Padding comes last in a row, so the causal mask hides it."""
    bound = bind(model, arrays)
    tokens = ids[:, :-1]
    ctx = Context(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), jnp.ones_like(tokens))
    return bound.head.token_logprobs(bound(ctx).hidden, ids[:, 1:])


def score(model: Decoder, arrays: Arrays, rows: Sequence[Sequence[int]]) -> list[list[float]]:
    """Returns each row's log-probabilities from its second token on. Rows of similar length are batched together."""
    if model.shape.blocks:
        raise InputError(NO_SCORES)
    check_length(model, max(map(len, rows), default=0) - 1)
    compute = jax.jit(partial(score_tokens, model), out_shardings=model.build.layout.replicated)
    results: list[list[float]] = [[] for _ in rows]
    by_length: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        if len(row) > 1:
            by_length.setdefault(max(64, bucket(len(row) - 1)), []).append(index)
    for length, indices in by_length.items():
        size = min(len(indices), max(1, BATCH_TOKENS // length))
        for first in range(0, len(indices), size):
            group = indices[first : first + size]
            ids = np.zeros((size, length + 1), np.int32)
            for slot, index in enumerate(group):
                ids[slot, : len(rows[index])] = rows[index]
            for index, values in zip(group, np.asarray(compute(arrays, ids)), strict=False):
                results[index] = values[: len(rows[index]) - 1].tolist()
    return results
