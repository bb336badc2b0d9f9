"""Computes unmasked attention, in which every query attends to every key.

Each kernel takes q [batch, queries, heads, dim], and k and v [batch, keys, heads, dim], and scales by 1 / sqrt(dim).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.blocks import LANES, over_query_blocks, padded

_BLOCK = 512


def reference_attention(q: Array, k: Array, v: Array) -> Array:
    """Computes attention as in the textbook, with the whole score matrix in memory."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def blockwise_attention(q: Array, k: Array, v: Array, block: int | None = None) -> Array:
    """Computes attention with the scores of only one block of queries in memory, in the backward pass too."""
    return over_query_blocks(lambda queries: reference_attention(queries, k, v), q, block or _BLOCK)


def cudnn_attention(q: Array, k: Array, v: Array) -> Array:
    """Computes attention on an NVIDIA GPU with cuDNN's fused kernel."""
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


def splash_attention(q: Array, k: Array, v: Array, block: int | None = None, interpret: bool = False) -> Array:
    """Computes attention on a TPU with JAX's splash kernel, after padding the inputs to whole blocks."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import.

    queries, heads, dim = q.shape[1:]
    keys = k.shape[1]
    q_block, k_block = (min(block or _BLOCK, size + -size % LANES) for size in (queries, keys))
    q = padded(q, {1: q_block})
    k = padded(k, {1: k_block})
    v = padded(v, {1: k_block})
    sizes: dict[str, Any] = dict.fromkeys(("block_q", "block_q_dkv", "block_q_dq"), q_block)
    sizes |= dict.fromkeys(("block_kv", "block_kv_dkv", "block_kv_dq"), k_block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.FullMask((q.shape[1], k.shape[1]))] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        residual_checkpoint_name="context",
        interpret=interpret,
    )
    is_padding = (jnp.arange(k.shape[1]) >= keys).astype(jnp.int32)  # These keys form a segment with no queries.
    ids = splash.SegmentIds(jnp.zeros(q.shape[1], jnp.int32), is_padding) if k.shape[1] > keys else None
    q = (q.astype(jnp.float32) * dim**-0.5).astype(q.dtype)
    return jax.vmap(lambda *row: kernel(*row, ids))(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)[:, :queries]
