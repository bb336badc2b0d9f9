"""Attention on a TPU, by JAX's splash kernel. The arguments are those of `attention.reference_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

_LANES = 128


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    interpret: bool = False,
) -> Array:
    length, heads = q.shape[1:3]
    padded = length + -length % _LANES  # The causal mask hides keys that are added at the end.
    block = next(size for size in (512, 256, _LANES) if padded % size == 0)
    sizes: dict[str, Any] = {f"block_{name}": block for name in ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")}
    square = (padded, padded)
    mask = splash.CausalMask(square) if window is None else splash.LocalMask(square, (window - 1, 0), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        residual_checkpoint_name="context",  # So that a remat policy can keep the kernel from running twice.
        attn_logits_soft_cap=cap,
        interpret=interpret,
    )

    def heads_first(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, padded - length), (0, 0), (0, 0))).swapaxes(1, 2)

    ids = None if segments is None else splash.SegmentIds(*[jnp.pad(segments, ((0, 0), (0, padded - length)))] * 2)
    scaled = (q.astype(jnp.float32) * scale).astype(q.dtype)
    mixed = jax.vmap(kernel, (0, 0, 0, 0, None))(heads_first(scaled), heads_first(k), heads_first(v), ids, sinks)
    return mixed.swapaxes(1, 2)[:, :length]
