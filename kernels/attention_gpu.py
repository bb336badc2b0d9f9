"""Computes attention on an NVIDIA GPU with cuDNN. The arguments are those of `attention.reference_attention`.

JAX's binding supports neither attention sinks nor a logit softcap.
"""

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import packed_mask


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
) -> Array:
    """Computes causal attention with cuDNN's fused kernel.

    With `max_segments`, packed rows skip the work between documents, which needs Hopper or later. Without it they use a
    dense mask, which any cuDNN accepts but is several times slower.
    """
    missing_dims = q.shape[-1] - v.shape[-1]
    if missing_dims > 0:  # cuDNN needs values as wide as the keys.
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, missing_dims)])
        output = cudnn_attention(q, k, v, segments, scale=scale, window=window, max_segments=max_segments)
        return output[..., :-missing_dims]
    if segments is None:
        local = None if window is None else (window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=local, implementation="cudnn"
        )
    if max_segments is None:
        row = range(q.shape[1])
        mask = packed_mask(segments, row, row, window)[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, implementation="cudnn")

    # This import is private because JAX has no public way to pass offsets. `layers.kernel_choice` tests it before use.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # Before 0.11.1, JAX multiplies the key offsets by the number of query heads, so it needs as many KV heads.
    if jax.__version_info__ < (0, 11, 1):
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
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
