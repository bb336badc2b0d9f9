"""Computes the two passes of a hyper-connection in plain XLA, as the reference for the TPU kernels.

x [..., streams, embed] holds the residual streams.
"""

import jax
import jax.numpy as jnp
from jax import Array


def read_streams(
    x: Array, kernel: Array, scale: Array, bias: Array, *, norm_epsilon: float, least: float
) -> tuple[Array, Array, Array]:
    """Returns the branch's input [..., embed], the mixing logits [..., logits], and x for `merge_streams`.

    logits = (rms_norm(x) @ kernel) * scale + bias, for kernel [streams, embed, logits]. The input is the sum of the
    streams weighted by `sigmoid(logits[:streams]) + least`, which mHC calls H_pre.
    """
    exact = x.astype(jnp.float32)
    normalized = exact * jax.lax.rsqrt(jnp.square(exact).mean((-2, -1), keepdims=True) + norm_epsilon)
    logits = jnp.tensordot(normalized, kernel, 2, precision="highest") * scale + bias
    reads = jax.nn.sigmoid(logits[..., : x.shape[-2]]) + least
    return (reads[..., None] * exact).sum(-2).astype(x.dtype), logits, x


def merge_streams(x: Array, y: Array, writes: Array, mixture: Array | None) -> Array:
    """Returns the new residual streams, `mixture^T x + writes * y`, where y is the branch's output.

    `writes` [..., streams] is mHC's H_post. `mixture` [..., from, to] is its H_res, and None stands for the identity.
    """
    kept = x if mixture is None else (mixture[..., None] * x[..., None, :]).sum(-3)
    return (kept + writes[..., None] * y[..., None, :]).astype(x.dtype)
