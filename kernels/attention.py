"""Causal attention in plain XLA: the reference, and the blockwise form that any platform can run.

Every kernel here and in `attention_tpu` and `attention_gpu` takes
    q         [batch, length, heads, dim]
    k, v      [batch, length, kv_heads, dim]; each is shared by heads / kv_heads neighbouring query heads
    segments  [batch, length]: 1, 2, ... for the documents of a row, in order, then 0 for padding.
              None promises one document a row.
A query sees the keys of its own segment up to itself, and only the last `window` of them, itself included.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

_MASKED = -1e30  # Finite, so that a query with no visible key gives no NaN.
# From this length on, score blocks are recomputed in the backward pass, which keeps memory linear.
_RECOMPUTE_FROM_LENGTH = 1024


def visible(query_positions: Array, key_positions: Array, window: int | None) -> Array:
    """[..., queries, keys]. A negative position marks an empty key."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    mask = (distance >= 0) & (key_positions[..., None, :] >= 0)
    return mask if window is None else mask & (distance < window)


def packed_mask(segments: Array | None, queries: range, keys: range, window: int | None) -> Array:
    """[batch or 1, queries, keys], for two spans of the rows."""
    mask = visible(jnp.arange(queries.start, queries.stop), jnp.arange(keys.start, keys.stop), window)[None]
    if segments is None:
        return mask
    return mask & (segments[:, queries.start : queries.stop, None] == segments[:, None, keys.start : keys.stop])


def reference_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *, scale: float, window: int | None = None
) -> Array:
    """The textbook form, with the whole score matrix."""
    row = range(q.shape[1])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(packed_mask(segments, row, row, window)[:, None], scores, _MASKED))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def masked_attention(q: Array, k: Array, v: Array, mask: Array, *, scale: float) -> Array:
    """Heads first, so that both products are plain batched matmuls.

    q [batch, kv_heads, group, queries, dim]; k, v [batch, kv_heads, keys, dim]; mask [batch, queries, keys].
    """
    scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask[:, None, None], scores, _MASKED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return (mixed / weights.sum(-1, keepdims=True)).astype(v.dtype)  # Cheaper than dividing every score.


def group_heads(q: Array, kv_heads: int) -> Array:
    """[batch, length, heads, dim] -> [batch, kv_heads, group, length, dim]"""
    return q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)


def ungroup_heads(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1, x.shape[-1])


def blockwise_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *, scale: float, window: int | None = None
) -> Array:
    """A block of queries at a time, against only the keys that the causal mask and the window leave it."""
    length = q.shape[1]
    block = min(max(128, length // 4), 512)  # Each block is compiled, so more of them skip little and cost time.
    q, k, v = group_heads(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)

    def attend(queries: range, q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        keys = range(0 if window is None else max(0, queries.start - window + 1), queries.stop)
        k, v = k[:, :, keys.start : keys.stop], v[:, :, keys.start : keys.stop]
        mask = packed_mask(segments, queries, keys, window)
        return masked_attention(q[:, :, :, queries.start : queries.stop], k, v, mask, scale=scale)

    spans = [partial(attend, range(start, min(start + block, length))) for start in range(0, length, block)]
    calls = [jax.checkpoint(span) if length >= _RECOMPUTE_FROM_LENGTH else span for span in spans]
    return ungroup_heads(jnp.concatenate([call(q, k, v, segments) for call in calls], axis=3))
