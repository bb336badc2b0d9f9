"""Computes attention on an NVIDIA GPU with cuDNN. The arguments are those of `attention.reference_attention`.

JAX's binding supports neither attention sinks nor a logit softcap.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.extend.core import jaxpr_as_fun

from maxdeck.kernels.attention import packed_mask
from maxdeck.kernels.blocks import padded

_LATENT_DIMS = (192, 128)  # The sizes of keys and values in DeepSeek's latent attention, for which cuDNN has a kernel.
_MOST_ELEMENTS = 2**31  # cuDNN's offsets count elements in 32 bits.


def segment_spans(segments: Array, max_segments: int) -> tuple[Array, Array]:
    """Returns the segments' lengths [batch, max_segments + 1] and offsets [batch, max_segments + 2] for cuDNN.

    Unused entries are -1. Padding counts as a last segment, because cuDNN leaves the output unset for tokens that are
    in no segment.
    """
    order = jnp.where(segments > 0, segments - 1, segments.max(-1, keepdims=True))
    lengths = (order[:, :, None] == jnp.arange(max_segments + 1)).sum(1, dtype=jnp.int32)
    starts = jnp.cumsum(lengths, -1) - lengths
    offsets = jnp.pad(jnp.where(lengths > 0, starts, -1), ((0, 0), (0, 1)), constant_values=-1)
    return jnp.where(lengths > 0, lengths, -1), offsets


def cudnn_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    *,
    scale: float,
    window: int | None = None,
    max_segments: int | None = None,
    is_mapped: bool = False,
) -> Array:
    """Computes causal attention with cuDNN's fused kernel.

    With `max_segments`, packed rows skip the work between documents, which needs Hopper or later. Without it they use a
    dense mask, which any cuDNN accepts but is several times slower.

    `is_mapped` must be set under `vmap`, whose rule for cuDNN assumes unpacked rows. A pipeline and DiLoCo map over an
    axis of which each device has one entry, so a loop over it costs nothing.
    """
    attend = partial(_attend, scale=scale, window=window, max_segments=max_segments)
    return _with_sequential_vmap(attend, q, k, v, segments) if is_mapped else attend(q, k, v, segments)


def _with_sequential_vmap(attend: Callable[..., Array], *inputs: Any) -> Array:
    """Calls `attend` so that `vmap` loops over it, in the backward pass too."""

    def with_pullback(q: Array, k: Array, v: Array, segments: Array | None) -> Any:
        return jax.vjp(lambda q, k, v: attend(q, k, v, segments), q, k, v)

    def forward(*arrays: Any) -> Any:
        # It is traced only once, since each trace would give the pullback another pytree structure.
        program, results = jax.make_jaxpr(with_pullback, return_shape=True)(*arrays)
        leaves = sequential_vmap(jaxpr_as_fun(program))(*jax.tree.leaves(arrays))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    def backward(pullback: Any, cotangent: Array) -> tuple[Array | None, ...]:
        return *sequential_vmap(lambda pullback, cotangent: pullback(cotangent))(pullback, cotangent), None

    looped = jax.custom_vjp(lambda *arrays: sequential_vmap(attend)(*arrays))
    looped.defvjp(forward, backward)
    return looped(*inputs)


def _attend(q: Array, k: Array, v: Array, segments: Array | None, **options: Any) -> Array:
    # This import is private because JAX has no public way to pass offsets. A start-up check tests it before use.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    scale, window, max_segments = (options[name] for name in ("scale", "window", "max_segments"))
    if q.shape[1] % 2:  # JAX refuses an odd length in training. No real token attends to one more token of padding.
        even_q, even_k, even_v, even_segments = jax.tree.map(lambda x: padded(x, {1: 2}), (q, k, v, segments))
        return _attend(even_q, even_k, even_v, even_segments, **options)[:, :-1]
    if segments is None and (q.shape[-1], v.shape[-1]) == _LATENT_DIMS:
        causal = cudnn.MaskType.CAUSAL
        return cudnn.dot_product_attention(q, k, v, scale=scale, mask_type=causal, sliding_window_length=window)
    # cuDNN takes multiples of 8. For packed rows, JAX gives the values the offsets of the keys, so they need one size.
    width = 8 * math.ceil(max(q.shape[-1], v.shape[-1]) / 8)
    if min(q.shape[-1], v.shape[-1]) < width:
        wide_q, wide_k, wide_v = (padded(x, {3: width}) for x in (q, k, v))
        return _attend(wide_q, wide_k, wide_v, segments, **options)[..., : v.shape[-1]]
    if segments is None:
        local = None if window is None else (window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=local, implementation="cudnn"
        )
    if max_segments is None:
        row = range(q.shape[1])
        mask = packed_mask(segments, row, row, window)[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, implementation="cudnn")

    is_too_large = q.size >= _MOST_ELEMENTS  # Then each half of the heads is computed by itself.
    # Before 0.11.1, JAX multiplies the key offsets by the number of query heads, so it needs as many KV heads.
    if jax.__version_info__ < (0, 11, 1) or (is_too_large and k.shape[2] % 2):
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    if is_too_large:
        halves = zip(*(jnp.array_split(x, 2, 2) for x in (q, k, v)), strict=True)
        return jnp.concatenate([_attend(q, k, v, segments, **options) for q, k, v in halves], 2)
    lengths, offsets = segment_spans(segments, max_segments)
    return cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
