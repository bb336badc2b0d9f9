"""Attention on an NVIDIA GPU, by cuDNN. The arguments are those of `attention.reference_attention`.

JAX's binding takes no sinks and no cap.
"""

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.attention import packed_mask


def segment_spans(segments: Array, max_segments: int) -> tuple[Array, Array]:
    """Lengths [batch, max_segments + 1] and offsets [batch, max_segments + 2], with -1 in the unused places.

    Padding counts as a last segment: cuDNN would leave the output of tokens outside every segment unset.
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
    """Given `max_segments`, packed rows skip the work between documents, which needs Hopper or later.

    Without it they are described by a dense mask, which any cuDNN accepts and which is several times slower.
    """
    if (spare := q.shape[-1] - v.shape[-1]) > 0:  # It wants values as wide as the keys.
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, spare)])
        return cudnn_attention(q, k, v, segments, scale=scale, window=window, max_segments=max_segments)[..., :-spare]
    if segments is None:
        local = None if window is None else (window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=local, implementation="cudnn"
        )
    if max_segments is None:
        row = range(q.shape[1])
        mask = packed_mask(segments, row, row, window)[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, implementation="cudnn")

    # The only private import: JAX has no public form of the offsets. `layers.kernel_choice` tries it before use.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    if jax.__version_info__ < (0, 12):  # JAX 0.10 strides the key offsets by the number of query heads.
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
