"""Every weight matmul inside a block goes through `Linear`."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.layers.base import Build
from maxdeck.engine.plan.manifest import Cost
from maxdeck.kernels.matmul import cpu_matmul


class Linear(nnx.Module):
    """[batch, length, *inputs] -> [batch, length, *outputs]. Remat policies know the result by `name`."""

    def __init__(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int], build: Build, *, bias: bool = False, name: str = ""
    ) -> None:
        self.build, self.name, self.output_axes = build, name, tuple(outputs)
        self.input_shape, self.output_shape = tuple(inputs.values()), tuple(outputs.values())
        self.kernel = build.weight("matrix", None, **inputs, **outputs)
        self.bias = build.weight("bias", 0.0, **outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        kernel, contracted = self.kernel[...].astype(self.build.dtype), len(self.input_shape)
        if self.build.layout.platform == "cpu":
            inputs = math.prod(self.input_shape)
            y = cpu_matmul(x.reshape(-1, inputs), kernel.reshape(inputs, -1))
            y = y.reshape(*x.shape[:-contracted], *self.output_shape)
        else:
            y = jnp.tensordot(x, kernel, contracted)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return checkpoint_name(self.build.layout.constrain(y, "batch", "length", *self.output_axes), self.name)

    def cost(self) -> Cost:
        outputs = math.prod(self.output_shape)
        return Cost(flops=2 * math.prod(self.input_shape) * outputs, saved_activations=outputs)
