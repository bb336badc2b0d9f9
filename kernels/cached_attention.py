"""Computes attention over a KV cache, one block of keys at a time. `attention.masked_attention` is its reference.

The cost then depends on the tokens in the cache and not on its capacity, and one compiled shape serves all lengths.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import MASKED, softcap

KeyValueBlock = tuple[
    Array, Array, Array
]  # Keys and values [batch, kv_heads, keys, dim]; a mask [batch, queries, keys].


def attention_over_blocks(
    q: Array,
    block_at: Callable[[Array | int], KeyValueBlock],
    count: Array,
    sinks: Array | None = None,
    *,
    scale: float,
    cap: float | None = None,
) -> Array:
    """Attends q [batch, kv_heads, group, queries, dim] to the first `count` blocks that `block_at` returns.

    It uses the online softmax, which carries a running maximum, a sum of weights and a sum of weighted values.
    """

    def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, v, mask = block_at(index)
        old_max, total, output = sums
        scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
        scores = jnp.where(mask[:, None, None], softcap(scores, cap), MASKED)
        row_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - row_max)
        rescale = jnp.exp(old_max - row_max)
        block_output = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return row_max, total * rescale + weights.sum(-1, keepdims=True), output * rescale + block_output

    ones = jnp.ones((*q.shape[:-1], 1))
    values = jax.eval_shape(block_at, 0)[1]
    row_max = ones * (MASKED if sinks is None else sinks.reshape(*q.shape[1:3], 1, 1))
    _, total, output = jax.lax.fori_loop(
        0, count, add_block, (row_max, ones, jnp.zeros((*q.shape[:-1], values.shape[-1])))
    )
    return (output / total).astype(values.dtype)


def grouped_by_length(attend: Callable[..., Array], lengths: Array, max_rows: int, *rows: Array) -> Array:
    """Returns `attend(*rows)`, computed for groups of at most `max_rows` rows of similar length.

    A short row then does not loop over as many blocks as the longest row of the batch.
    """
    size = math.gcd(len(lengths), max_rows)
    order = jnp.argsort(lengths)
    if size == len(lengths):
        return attend(*rows)
    groups = jax.lax.map(lambda group: attend(*(x[group] for x in rows)), order.reshape(-1, size))
    return groups.reshape(-1, *groups.shape[2:])[jnp.argsort(order)]
