"""Holds the parts of sparse attention, in which an indexer selects the keys of each query.

The other keys are masked and nothing is gathered, so memory is linear in the length but time is quadratic. A key may be
a compressed group of tokens. Its position is then that of the group's last token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.kernels.attention import MASKED, causal_mask


class TokenPositions(NamedTuple):
    """Holds the position and segment id of each query or key."""

    positions: Array  # [batch, count]; -1 marks an empty entry.
    segments: Array

    def sees(self, keys: "TokenPositions", window: int | None = None) -> Array:
        """Returns the causal mask [batch, queries, keys] of these queries for `keys`, within segments."""
        return causal_mask(self.positions, keys.positions, window) & (
            self.segments[..., None] == keys.segments[:, None]
        )


def index_scores(q: Array, weights: Array, keys: Array) -> Array:
    """Returns the lightning indexer's scores [batch, queries, keys]: the sum over heads of weight * relu(q . key).

    q is [batch, queries, heads, dim], weights is [batch, queries, heads] and keys is [batch, keys, dim].
    """
    scores = jax.nn.relu(jnp.einsum("bqhd,bkd->bqhk", q, keys, preferred_element_type=jnp.float32))
    return (weights[..., None] * scores).sum(2)


def top_k_entries(scores: Array, allowed: Array, count: int) -> Array:
    """Returns the indices [batch, queries, count] of the top allowed scores, with -1 where too few are allowed."""
    best, indices = lax.top_k(jnp.where(allowed, scores, -jnp.inf), min(count, scores.shape[-1]))
    return jnp.where(best > -jnp.inf, indices, -1)


def as_mask(indices: Array, entries: int) -> Array:
    """Converts `indices` [..., count] to a boolean mask [..., entries]. An index of -1 selects nothing."""
    marks = jnp.zeros((*indices.shape[:-1], entries + 1), bool)  # Index -1 sets the extra last entry.
    return jnp.put_along_axis(marks, indices, True, -1, inplace=False)[..., :-1]


def masked_kl_divergence(target: Array, scores: Array, mask: Array) -> Array:
    """Returns KL(target || softmax(scores)) over the last axis where `mask` is true. `target` is normalized there."""
    target = jnp.where(mask, target, 0)
    target /= jnp.maximum(target.sum(-1, keepdims=True), 1e-30)
    predicted = jax.nn.log_softmax(jnp.where(mask, scores, MASKED))
    return (jax.scipy.special.xlogy(target, target) - target * predicted).sum(-1)
