"""Supports layers that read a fixed number of previous tokens, such as short convolutions.

In decoding, such a layer's cache is its inputs for those last tokens.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.plan.manifest import Cost


def with_history(x: Array, reach: int, ctx: Context, history: Array | None) -> tuple[Array, Array | None]:
    """Prepends `reach` earlier values to x. Returns [batch, reach + length, ...] and the next call's history.

    Without a history, zeros are prepended. In decoding, a row's padding must follow its real tokens.
    """
    if history is None:
        return jnp.pad(x, [(0, 0), (reach, 0)] + [(0, 0)] * (x.ndim - 2)), None
    whole = jnp.concatenate([history, x], 1)
    return whole, jax.vmap(lambda row, n: jax.lax.dynamic_slice_in_dim(row, n, reach))(whole, (ctx.segments > 0).sum(1))


def looking_back(whole: Array, distance: int, ctx: Context, fill: int = 0) -> Array:
    """Returns, for each token, the value `distance` tokens earlier, or `fill` if that is before its document."""
    start = whole.shape[1] - ctx.positions.shape[1] - distance
    length = ctx.positions.shape[1]
    exists = jnp.expand_dims(ctx.positions >= distance, range(2, whole.ndim))
    return jnp.where(exists, whole[:, start : start + length], fill)


def _taps(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape, minval=-1) / shape[-1] ** 0.5


class CausalConvolution(nnx.Module):
    """Applies a depthwise causal convolution along the length, which does not cross documents."""

    def __init__(self, channels: dict[str, int], taps: int, build: Build, dilation: int = 1) -> None:
        self.channels = tuple(channels.values())
        self.distances = tuple(range((taps - 1) * dilation, -1, -dilation))
        self.dtype = build.dtype
        self.taps = build.weight("convolution", _taps, **channels, taps=taps)

    @jax.named_scope("convolution")
    def __call__(self, x: Array, ctx: Context, history: Array | None) -> tuple[Array, Array | None]:
        whole, history = with_history(x, self.distances[0], ctx, history)
        taps = self.taps[...].astype(jnp.float32)
        terms = [looking_back(whole, distance, ctx) * taps[..., n] for n, distance in enumerate(self.distances)]
        return sum(terms[1:], terms[0]).astype(x.dtype), history

    def cache_spec(self) -> jax.ShapeDtypeStruct:
        """Describes one sequence's history, [reach, *channels]."""
        return jax.ShapeDtypeStruct((self.distances[0], *self.channels), self.dtype)

    def cost(self) -> Cost:
        """Returns the FLOPs and saved activations per token."""
        channels = math.prod(self.channels)
        return Cost(flops=2 * channels * len(self.distances), saved_activations=channels)
