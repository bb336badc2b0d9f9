"""Attention for block diffusion: a token sees all of its own block, and the clean blocks before that.

The arguments are those of `attention.reference_attention`. Every document is whole blocks of `size` tokens. In a row
that `has_noisy_half`, the second half is a noisy copy of the first.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import group_heads, masked_attention, ungroup_heads
from maxdeck.kernels.split_attention import BLOCK, Tokens, over_whole_rows


def _turns(length: int, size: int, has_noisy_half: bool) -> Array:
    """Block b is noisy in turn 2b, and clean in turn 2b + 1."""
    clean = 2 * (jnp.arange(length // 2 if has_noisy_half else length) // size) + 1
    return jnp.concatenate([clean, clean - 1]) if has_noisy_half else clean


def _sees(queries: Array, keys: Array) -> Array:
    queries = queries[..., :, None]
    keys = keys[..., None, :]
    return (keys == queries) | ((keys < queries) & (keys % 2 == 1))


def reference_block_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, size: int, has_noisy_half: bool, **options: Any
) -> Array:
    turns = _turns(q.shape[1], size, has_noisy_half)[None]
    mask = _sees(turns, turns) & (True if segments is None else segments[:, :, None] == segments[:, None])
    q = group_heads(q, k.shape[2])
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    return ungroup_heads(masked_attention(q, k, v, mask, *sinks, **options))


def block_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, size: int, has_noisy_half: bool, **options: Any
) -> Array:
    """A long row goes in tiles, and skips those in which nothing is seen: about three quarters of a doubled one."""
    if q.shape[1] <= (tile := options.pop("block", None) or BLOCK):
        return reference_block_attention(q, k, v, segments, *sinks, size=size, has_noisy_half=has_noisy_half, **options)
    turns = jnp.broadcast_to(_turns(q.shape[1], size, has_noisy_half), q.shape[:2])
    tokens = Tokens(turns, jnp.ones_like(turns) if segments is None else segments)
    return over_whole_rows(q, k, v, tokens, *sinks, block=tile, sees=_sees, **options)
