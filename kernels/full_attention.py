"""Computes unmasked attention, in which every query attends to every key.

Each kernel takes q [batch, queries, heads, dim], and k and v [batch, keys, heads, dim], and scales by 1 / sqrt(dim).
"""

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.blocks import over_query_blocks, padded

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
    if q.shape[1] % 2 == 0 and k.shape[1] % 2 == 0:
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    # JAX refuses an odd length in training. The added query is dropped, and the added key is masked.
    even_q, even_k, even_v = (padded(x, {1: 2}) for x in (q, k, v))
    keys = jnp.full(len(k), k.shape[1], jnp.int32)
    output = jax.nn.dot_product_attention(even_q, even_k, even_v, key_value_seq_lengths=keys, implementation="cudnn")
    return output[:, : q.shape[1]]
