"""LoRA (arXiv:2106.09685): a projection's kernel stays as it is, and `scale * a @ b` is trained beside it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build

A, B = ".lora.a", ".lora.b"  # After the projection's name.


class Adapter(nnx.Module):
    """`stacked` is the axis of experts, if there is one. It starts by changing nothing."""

    def __init__(
        self,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        build: Build,
        rank: int,
        scale: float,
        **stacked: int,
    ) -> None:
        self.scale, self.dtype = scale, build.dtype
        spread = (3 * math.prod(inputs.values())) ** -0.5  # That of PEFT's uniform draw.
        exact = replace(build, weight_dtype="float32", init_std=spread)
        self.a = exact.weight("adapter", None, **stacked, **inputs, adapter=rank)
        self.b = exact.weight("adapter", 0.0, **stacked, adapter=rank, **outputs)
        self.a.set_metadata("input_axes", len(inputs))

    def factors(self) -> tuple[Array, Array]:
        return self.a[...].astype(self.dtype), (self.scale * self.b[...]).astype(self.dtype)

    def __call__(self, x: Array) -> Array:
        a, b = self.factors()
        return jnp.tensordot(jnp.tensordot(x, a, a.ndim - 1), b, 1)


def projections(model: nnx.Module) -> dict[str, Any]:
    """The modules that can take an adapter, by name."""
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model) if hasattr(module, "lora")}
