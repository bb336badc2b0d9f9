"""RMS norm and layer norm, computed in float32 whatever the activations' type."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig


@dataclass(frozen=True)
class NormShape:
    size: int
    epsilon: float
    centered: bool = False  # Layer norm: subtracts the mean, and has a bias.
    offset: float = 0.0  # Added to the stored scale.
    learned: bool = True
    biased: bool | None = None  # If it is not as `centered` says.
    groups: int = 1  # Equal parts of the last axis, each normalized alone.

    @staticmethod
    def read(hf: HfConfig, epsilon: float = 1e-6, offset: float = 0.0) -> "NormShape":
        return NormShape(hf.get("hidden_size"), hf.get("rms_norm_eps", epsilon), offset=offset)


def rms_normalized(x: Array, epsilon: float) -> Array:
    y = x.astype(jnp.float32)
    return y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)


class Norm(nnx.Module):
    def __init__(self, shape: NormShape, build: Build) -> None:
        self.shape = shape
        self.scale = build.weight("norm", 1.0 - shape.offset, norm=shape.size) if shape.learned else None
        is_biased = shape.learned and (shape.centered if shape.biased is None else shape.biased)
        self.bias = build.weight("bias", 0.0, norm=shape.size) if is_biased else None

    def __call__(self, x: Array) -> Array:
        shape = self.shape
        y = x.astype(jnp.float32)
        if shape.groups > 1:
            y = y.reshape(*x.shape[:-1], shape.groups, -1)
        if shape.centered:
            y -= y.mean(-1, keepdims=True)
        y = rms_normalized(y, shape.epsilon).reshape(x.shape)
        if self.scale is not None:
            y *= self.scale[...].astype(jnp.float32) + shape.offset if shape.offset else self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)

    def cost(self) -> Cost:
        return Cost(saved_activations=2 * self.shape.size)


def optional_norm(shape: NormShape | None, build: Build) -> Norm | None:
    return Norm(shape, build) if shape else None


def through(norm: Norm | None, x: Array) -> Array:
    return x if norm is None else norm(x)
