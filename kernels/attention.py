"""Causal attention in plain XLA: the reference, and the blockwise form that any platform can run.

Every kernel here and in `attention_tpu` and `attention_gpu` takes
    q         [batch, length, heads, dim]
    k, v      [batch, length, kv_heads, dim]; each is shared by heads / kv_heads neighbouring query heads
    segments  [batch, length]: 1, 2, ... for the documents of a row, in order, then 0 for padding.
              None promises one document a row.
A query sees the keys of its own segment up to itself, and only the last `window` of them, itself included.
`cap` bounds the scores, softly. `sinks` [heads] are scores that take a share of the softmax and add nothing.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

MASKED = -1e30  # Finite, so that a query with no visible key gives no NaN.
# From this length on, score blocks are recomputed in the backward pass, which keeps memory linear.
_RECOMPUTE_FROM_LENGTH = 1024


def visible(query_positions: Array, key_positions: Array, window: int | None, ahead: Array | None = None) -> Array:
    """[..., queries, keys]. A negative position marks an empty key. A query also sees `ahead` later ones."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    mask = (distance >= (0 if ahead is None else -ahead[..., None])) & (key_positions[..., None, :] >= 0)
    return mask if window is None else mask & (distance < window)


def packed_mask(segments: Array | None, queries: range, keys: range, window: int | None) -> Array:
    """[batch or 1, queries, keys], for two spans of the rows."""
    mask = visible(jnp.arange(queries.start, queries.stop), jnp.arange(keys.start, keys.stop), window)[None]
    if segments is None:
        return mask
    return mask & (segments[:, queries.start : queries.stop, None] == segments[:, None, keys.start : keys.stop])


def capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def reference_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> Array:
    """The textbook form, with the whole score matrix."""
    row = range(q.shape[1])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(packed_mask(segments, row, row, window)[:, None], capped(scores, cap), MASKED)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))], -1)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., : len(row)].astype(v.dtype), v)


def attention_weights(
    q: Array, k: Array, mask: Array, sinks: Array | None = None, *, scale: float, cap: float | None = None
) -> tuple[Array, Array]:
    """The softmax's numerators and their totals. Heads come first, so that the product is a plain batched matmul.

    q [batch, kv_heads, group, queries, dim]; k [batch, kv_heads, keys, dim]; mask [batch, queries, keys].
    """
    scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask[:, None, None], capped(scores, cap), MASKED)
    peak = scores.max(-1, keepdims=True)
    if sinks is not None:
        sinks = sinks.reshape(*q.shape[1:3], 1, 1)
        peak = jnp.maximum(peak, sinks)
    peak = jax.lax.stop_gradient(peak)
    weights = jnp.exp(scores - peak)
    totals = weights.sum(-1, keepdims=True)
    return weights, totals if sinks is None else totals + jnp.exp(sinks - peak)


def weighted_values(weights: Array, totals: Array, v: Array) -> Array:
    mixed = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return (mixed / totals).astype(v.dtype)  # Cheaper than dividing every score.


def masked_attention(
    q: Array, k: Array, v: Array, mask: Array, sinks: Array | None = None, *, scale: float, cap: float | None = None
) -> Array:
    return weighted_values(*attention_weights(q, k, mask, sinks, scale=scale, cap=cap), v)


def group_heads(q: Array, kv_heads: int) -> Array:
    """[batch, length, heads, dim] -> [batch, kv_heads, group, length, dim]"""
    return q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)


def ungroup_heads(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1, x.shape[-1])


def blockwise_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    block: int | None = None,
) -> Array:
    """A block of queries at a time, against only the keys that the causal mask and the window leave it."""
    length = q.shape[1]
    block = block or min(max(128, length // 4), 512)  # Each is compiled, so more of them skip little and cost time.
    q = group_heads(q, k.shape[2])
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)

    def attend(queries: range, q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        keys = range(0 if window is None else max(0, queries.start - window + 1), queries.stop)
        k = k[:, :, keys.start : keys.stop]
        v = v[:, :, keys.start : keys.stop]
        mask = packed_mask(segments, queries, keys, window)
        return masked_attention(q[:, :, :, queries.start : queries.stop], k, v, mask, sinks, scale=scale, cap=cap)

    spans = [partial(attend, range(start, min(start + block, length))) for start in range(0, length, block)]
    calls = [jax.checkpoint(span) if length >= _RECOMPUTE_FROM_LENGTH else span for span in spans]
    return ungroup_heads(jnp.concatenate([call(q, k, v, segments) for call in calls], axis=3))


def peak_scores(q: Array, k: Array, segments: Array, window: int | None) -> Array:
    """[heads]: the largest q . k between a real token and a key that it sees, or 0 if that is larger."""
    places = jnp.arange(q.shape[1])

    def of_query(inputs: tuple[Array, Array, Array]) -> Array:
        query, place, segment = inputs  # [batch, heads, dim], [], [batch]
        grouped = query.reshape(len(query), k.shape[2], -1, k.shape[3])
        scores = jnp.einsum("bhgd,bkhd->bkhg", grouped, k, preferred_element_type=jnp.float32)
        mask = visible(place[None], places, window) & (segments == segment[:, None]) & (segments > 0)
        return jnp.where(mask[..., None, None], scores, 0).max((0, 1)).ravel()

    return jax.lax.map(of_query, (q.swapaxes(0, 1), places, segments.T), batch_size=256).max(0, initial=0)
