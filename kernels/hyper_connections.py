"""The two passes of a hyper-connection over its streams, x [..., streams, embed], in plain XLA: the reference."""

import jax
import jax.numpy as jnp
from jax import Array


def read_streams(
    x: Array, kernel: Array, scale: Array, bias: Array, *, norm_epsilon: float, least: float
) -> tuple[Array, Array, Array]:
    """The branch's input; the logits, of which the first weigh the streams for that input; and x, to be merged.

    kernel [streams, embed, logits]; scale and bias [logits].
    """
    exact = x.astype(jnp.float32)
    normalized = exact * jax.lax.rsqrt(jnp.square(exact).mean((-2, -1), keepdims=True) + norm_epsilon)
    logits = jnp.tensordot(normalized, kernel, 2, precision="highest") * scale + bias
    reads = jax.nn.sigmoid(logits[..., : x.shape[-2]]) + least
    return (reads[..., None] * exact).sum(-2).astype(x.dtype), logits, x


def merge_streams(x: Array, y: Array, writes: Array, mixture: Array | None) -> Array:
    """The new streams, from the branch's output y, `writes` [..., streams] and `mixture` [..., from, to]."""
    kept = x if mixture is None else (mixture[..., None] * x[..., None, :]).sum(-3)
    return (kept + writes[..., None] * y[..., None, :]).astype(x.dtype)
