"""Computes attention for block diffusion: a token attends to its whole block and to the clean blocks before it.

The arguments are those of `attention.reference_attention`. Every document consists of whole blocks of `size` tokens.
With `has_noisy_half`, the second half of a row is a noisy copy of the first.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import group_heads, masked_attention, ungroup_heads
from maxdeck.kernels.flash_attention import BLOCK, MaskInputs, flash_attention_over_rows


def _block_ranks(length: int, size: int, has_noisy_half: bool) -> Array:
    """Returns each token's rank in the attention order, [length]: 2b in noisy block b, and 2b + 1 in clean block b."""
    clean = 2 * (jnp.arange(length // 2 if has_noisy_half else length) // size) + 1
    return jnp.concatenate([clean, clean - 1]) if has_noisy_half else clean


def _mask(queries: Array, keys: Array) -> Array:
    """Returns the mask [..., queries, keys] that allows keys of the same rank, and clean keys of a lower rank."""
    queries = queries[..., :, None]
    keys = keys[..., None, :]
    return (keys == queries) | ((keys < queries) & (keys % 2 == 1))


def reference_block_diffusion_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, size: int, has_noisy_half: bool, **options: Any
) -> Array:
    """Computes block-diffusion attention with the whole score matrix in memory."""
    ranks = _block_ranks(q.shape[1], size, has_noisy_half)[None]
    mask = _mask(ranks, ranks) & (True if segments is None else segments[:, :, None] == segments[:, None])
    q = group_heads(q, k.shape[2])
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    return ungroup_heads(masked_attention(q, k, v, mask, *sinks, **options))


def block_diffusion_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, size: int, has_noisy_half: bool, **options: Any
) -> Array:
    """Computes block-diffusion attention in tiles, and skips the fully masked ones.

    Those are about three quarters of the tiles of a row with a noisy half. A row that fits one tile uses the reference.
    """
    tile = options.pop("block", None) or BLOCK
    if q.shape[1] <= tile:
        return reference_block_diffusion_attention(
            q, k, v, segments, *sinks, size=size, has_noisy_half=has_noisy_half, **options
        )
    ranks = jnp.broadcast_to(_block_ranks(q.shape[1], size, has_noisy_half), q.shape[:2])
    tokens = MaskInputs(ranks, jnp.ones_like(ranks) if segments is None else segments)
    return flash_attention_over_rows(q, k, v, tokens, *sinks, block=tile, mask_function=_mask, **options)
