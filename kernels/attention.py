"""Computes causal attention in plain XLA: a reference, and a blockwise version that any platform can run.

Every kernel here and in `attention_tpu` and `attention_gpu` takes
    q         [batch, length, heads, dim]
    k, v      [batch, length, kv_heads, dim]; each is shared by heads / kv_heads adjacent query heads (GQA)
    segments  [batch, length]: segment ids 1, 2, ... for the documents of a packed row, in order, then 0 for padding.
              None means that each row is one document. The kernels of this file also take `SharedSegments`.
    window    the sliding window: a query attends to the last `window` keys of its segment, itself included
    cap       the logit softcap: scores = cap * tanh(scores / cap)
    sinks     [heads]: attention sinks, which are extra logits in the softmax that have no value
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MASKED = -1e30  # Finite, so that a query with no visible key gives no NaN.
# From this length on, score blocks are recomputed in the backward pass, which keeps memory linear.
_RECOMPUTE_FROM_LENGTH = 1024


class SharedSegments(NamedTuple):
    """Replaces the segment ids of rows in which a token may belong to several sequences, as a shared prompt does."""

    ids: Array
    positions: Array  # [batch, length]: each token's position in its sequences.
    members: Array  # [batch, segment id, length]: whether a token belongs to that segment's sequence.

    def mask(self, queries: Array | slice, keys: slice, window: int | None) -> Array:
        """Returns the causal mask within sequences, [batch, queries, keys], for some indices of the rows."""
        in_sequence = jax.vmap(lambda members, ids: members[ids])(self.members[..., keys], self.ids[:, queries])
        return in_sequence & causal_mask(self.positions[:, queries], self.positions[:, keys], window)


Segments = Array | SharedSegments | None


def causal_mask(query_positions: Array, key_positions: Array, window: int | None, ahead: Array | None = None) -> Array:
    """Returns the causal mask [..., queries, keys] for these positions.

    A negative position marks an empty key. With `ahead` [..., queries], each query also attends to that many later
    keys.
    """
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    mask = (distance >= (0 if ahead is None else -ahead[..., None])) & (key_positions[..., None, :] >= 0)
    return mask if window is None else mask & (distance < window)


def packed_mask(segments: Segments, queries: range, keys: range, window: int | None) -> Array:
    """Returns the causal mask within segments, [batch or 1, queries, keys], for two ranges of the rows."""
    if isinstance(segments, SharedSegments):
        return segments.mask(slice(queries.start, queries.stop), slice(keys.start, keys.stop), window)
    mask = causal_mask(jnp.arange(queries.start, queries.stop), jnp.arange(keys.start, keys.stop), window)[None]
    if segments is None:
        return mask
    return mask & (segments[:, queries.start : queries.stop, None] == segments[:, None, keys.start : keys.stop])


def softcap(x: Array, cap: float | None) -> Array:
    """Applies the logit softcap, `cap * tanh(x / cap)`, unless `cap` is None."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def reference_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Segments,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> Array:
    """Computes softmax(scale * q k^T) v as in the textbook, with the whole score matrix in memory."""
    row = range(q.shape[1])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(packed_mask(segments, row, row, window)[:, None], softcap(scores, cap), MASKED)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))], -1)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., : len(row)].astype(v.dtype), v)


def attention_weights(
    q: Array, k: Array, mask: Array, sinks: Array | None = None, *, scale: float, cap: float | None = None
) -> tuple[Array, Array]:
    """Returns the softmax's numerators [batch, kv_heads, group, queries, keys] and their sums over the keys.

    q is [batch, kv_heads, group, queries, dim], k is [batch, kv_heads, keys, dim] and mask is [batch, queries, keys].
    Heads come first, so that the product is a plain batched matmul.
    """
    scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask[:, None, None], softcap(scores, cap), MASKED)
    row_max = scores.max(-1, keepdims=True)
    if sinks is not None:
        sinks = sinks.reshape(*q.shape[1:3], 1, 1)
        row_max = jnp.maximum(row_max, sinks)
    row_max = jax.lax.stop_gradient(row_max)
    weights = jnp.exp(scores - row_max)
    totals = weights.sum(-1, keepdims=True)
    return weights, totals if sinks is None else totals + jnp.exp(sinks - row_max)


def weighted_values(weights: Array, totals: Array, v: Array) -> Array:
    """Returns `(weights @ v) / totals` for the results of `attention_weights` and v [batch, kv_heads, keys, dim]."""
    mixed = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return (mixed / totals).astype(v.dtype)  # Cheaper than dividing every score.


def masked_attention(
    q: Array, k: Array, v: Array, mask: Array, sinks: Array | None = None, *, scale: float, cap: float | None = None
) -> Array:
    """Computes attention under any mask, on arrays in the layout that `attention_weights` takes."""
    return weighted_values(*attention_weights(q, k, mask, sinks, scale=scale, cap=cap), v)


def group_heads(q: Array, kv_heads: int) -> Array:
    """Groups the query heads by their KV head: [batch, length, heads, dim] -> [batch, kv_heads, group, length, dim]."""
    return q.reshape(*q.shape[:2], kv_heads, -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)


def ungroup_heads(x: Array) -> Array:
    """Reverses `group_heads`: [batch, kv_heads, group, length, dim] -> [batch, length, heads, dim]."""
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1, x.shape[-1])


def blockwise_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Segments,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    block: int | None = None,
) -> Array:
    """Computes attention for one block of queries at a time, skipping keys outside the causal mask and window."""
    length = q.shape[1]
    # Each block is compiled separately, so smaller blocks would cost compile time and skip few more keys.
    block = block or min(max(128, length // 4), 512)
    q = group_heads(q, k.shape[2])
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    reach = length if window is None or isinstance(segments, SharedSegments) else window  # A prefix may be far back.

    def attend(queries: range, q: Array, k: Array, v: Array, segments: Segments) -> Array:
        keys = range(max(0, queries.start - reach + 1), queries.stop)
        k = k[:, :, keys.start : keys.stop]
        v = v[:, :, keys.start : keys.stop]
        mask = packed_mask(segments, queries, keys, window)
        return masked_attention(q[:, :, :, queries.start : queries.stop], k, v, mask, sinks, scale=scale, cap=cap)

    spans = [partial(attend, range(start, min(start + block, length))) for start in range(0, length, block)]
    calls = [jax.checkpoint(span) if length >= _RECOMPUTE_FROM_LENGTH else span for span in spans]
    return ungroup_heads(jnp.concatenate([call(q, k, v, segments) for call in calls], axis=3))


def max_attention_scores(q: Array, k: Array, segments: Array | SharedSegments, window: int | None) -> Array:
    """Returns each head's largest unmasked q . k over the real tokens, [heads], and at least 0. QK-Clip uses it."""
    indices = jnp.arange(q.shape[1])

    def visible_keys(index: Array) -> Array:
        if isinstance(segments, SharedSegments):
            return segments.mask(index[None], slice(None), window)[:, 0]
        own_segment = jnp.take(segments, index[None], axis=1)
        return causal_mask(index[None], indices, window) & (segments == own_segment) & (segments > 0)

    def max_for_query(inputs: tuple[Array, Array]) -> Array:
        query, index = inputs  # [batch, heads, dim], []
        grouped = query.reshape(len(query), k.shape[2], -1, k.shape[3])
        scores = jnp.einsum("bhgd,bkhd->bkhg", grouped, k, preferred_element_type=jnp.float32)
        return jnp.where(visible_keys(index)[..., None, None], scores, 0).max((0, 1)).ravel()

    return jax.lax.map(max_for_query, (q.swapaxes(0, 1), indices), batch_size=256).max(0, initial=0)
