"""Attention over a cache, a block of keys at a time, so that its cost follows the tokens that are there and not the
room for them, with one compiled shape. `attention.masked_attention` is its reference.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import MASKED, capped

Block = tuple[Array, Array, Array]  # Keys and values [batch, kv_heads, keys, dim]; a mask [batch, queries, keys].


def attention_over_blocks(
    q: Array,
    block_at: Callable[[Array | int], Block],
    count: Array,
    sinks: Array | None = None,
    *,
    scale: float,
    cap: float | None = None,
) -> Array:
    """q [batch, kv_heads, group, queries, dim]. The softmax is kept as its running peak, total and weighted values."""

    def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (k, v, mask) = block_at(index)
        (old_peak, total, mixed) = sums
        scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
        scores = jnp.where(mask[:, None, None], capped(scores, cap), MASKED)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        decay = jnp.exp(old_peak - peak)
        more = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return peak, total * decay + weights.sum(-1, keepdims=True), mixed * decay + more

    ones = jnp.ones((*q.shape[:-1], 1))
    values = jax.eval_shape(block_at, 0)[1]
    peak = ones * (MASKED if sinks is None else sinks.reshape(*q.shape[1:3], 1, 1))
    _, total, mixed = jax.lax.fori_loop(0, count, add_block, (peak, ones, jnp.zeros((*q.shape[:-1], values.shape[-1]))))
    return (mixed / total).astype(values.dtype)


def by_like_length(attend: Callable[..., Array], lengths: Array, most_rows: int, *rows: Array) -> Array:
    """`attend(*rows)`, a few rows at a time, so that short ones do not go through as many blocks as the longest."""
    size = math.gcd(len(lengths), most_rows)
    order = jnp.argsort(lengths)
    if size == len(lengths):
        return attend(*rows)
    groups = jax.lax.map(lambda group: attend(*(x[group] for x in rows)), order.reshape(-1, size))
    return groups.reshape(-1, *groups.shape[2:])[jnp.argsort(order)]
