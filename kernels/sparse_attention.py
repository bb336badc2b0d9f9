"""Attention over the keys that an indexer picks. It is masked, not gathered: memory is linear, and time is not.

Keys need not be tokens. Each has a place: its document, and the position of the last token that it stands for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.kernels.attention import MASKED, visible


class Places(NamedTuple):
    positions: Array  # [batch, count]; -1 where there is nothing.
    segments: Array

    def sees(self, keys: "Places", window: int | None = None) -> Array:
        """[batch, queries, keys]"""
        return visible(self.positions, keys.positions, window) & (self.segments[..., None] == keys.segments[:, None])


def index_scores(q: Array, weights: Array, keys: Array) -> Array:
    """q [batch, queries, heads, dim], weights [batch, queries, heads], keys [batch, keys, dim]"""
    scores = jax.nn.relu(jnp.einsum("bqhd,bkd->bqhk", q, keys, preferred_element_type=jnp.float32))
    return (weights[..., None] * scores).sum(2)


def best_entries(scores: Array, allowed: Array, count: int) -> Array:
    """[batch, queries, count] indices, with -1 where fewer are allowed."""
    best, indices = lax.top_k(jnp.where(allowed, scores, -jnp.inf), min(count, scores.shape[-1]))
    return jnp.where(best > -jnp.inf, indices, -1)


def as_mask(indices: Array, entries: int) -> Array:
    marks = jnp.zeros((*indices.shape[:-1], entries + 1), bool)  # -1 marks the spare one at the end.
    return jnp.put_along_axis(marks, indices, True, -1, inplace=False)[..., :-1]


def divergence(target: Array, scores: Array, mask: Array) -> Array:
    """KL(target || softmax(scores)) over the masked part of the last axis, with `target` normalized there."""
    target = jnp.where(mask, target, 0)
    target /= jnp.maximum(target.sum(-1, keepdims=True), 1e-30)
    predicted = jax.nn.log_softmax(jnp.where(mask, scores, MASKED))
    return (jax.scipy.special.xlogy(target, target) - target * predicted).sum(-1)
