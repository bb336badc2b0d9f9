"""RMS norm and layer norm, computed in float32 whatever the activations' type."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build
from maxdeck.engine.plan.manifest import Cost


@dataclass(frozen=True)
class NormShape:
    size: int
    epsilon: float
    centered: bool = False  # Layer norm: subtracts the mean, and has a bias.


class Norm(nnx.Module):
    def __init__(self, shape: NormShape, build: Build) -> None:
        self.shape = shape
        self.scale = build.weight("norm", 1.0, norm=shape.size)
        self.bias = build.weight("bias", 0.0, norm=shape.size) if shape.centered else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.shape.centered:
            y -= y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.shape.epsilon) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)

    def cost(self) -> Cost:
        return Cost(saved_activations=2 * self.shape.size)
