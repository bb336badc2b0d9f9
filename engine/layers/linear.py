"""Every weight matmul inside a block goes through `Linear`, or for experts through `GroupedLinear`."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxdeck.engine.layers.base import Build
from maxdeck.engine.plan.manifest import Cost
from maxdeck.kernels.grouped_matmul import Plan, megablox_matmul, tiled_matmul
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

    def matrix(self) -> Array:
        """For a caller that contracts it in another way."""
        return self.kernel[...].astype(self.build.dtype)

    def __call__(self, x: Array) -> Array:
        kernel, contracted = self.matrix(), len(self.input_shape)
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


class GroupedLinear(nnx.Module):
    """A matrix for each expert, of which a token uses `active`.

    Each shard of the batch sorts its own rows, so those are [shards, rows, inputs], and each has its own plan.
    """

    def __init__(
        self,
        experts: int,
        active: int,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        build: Build,
        *,
        bias: bool = False,
        name: str = "",
    ) -> None:
        self.build, self.name, self.active, self.axes = build, name, active, (*inputs, *outputs)
        self.sizes = (*inputs.values(), *outputs.values())
        self.kernel = build.weight("matrix", None, expert=experts, **inputs, **outputs)
        self.bias = build.weight("bias", 0.0, expert=experts, **outputs) if bias else None

    def __call__(self, rows: Array, plan: Plan) -> Array:
        layout, kernel = self.build.layout, self.kernel[...].astype(self.build.dtype)
        multiply = megablox_matmul if layout.platform == "tpu" else tiled_matmul
        by_shard = layout.by_example(rows.shape[:1]).spec
        _, inputs, outputs = layout.spec(kernel.shape, (None, *self.axes))

        def on_shard(rows: Array, kernel: Array, plan: Plan) -> Array:
            return jax.lax.psum(multiply(rows[0], kernel, Plan(*(x[0] for x in plan))), inputs or ())[None]

        specs = (PartitionSpec(*by_shard, None, inputs), PartitionSpec(None, inputs, outputs), by_shard)
        y = layout.per_shard(on_shard, specs, PartitionSpec(*by_shard, None, outputs))(rows, kernel, plan)
        if self.bias is not None:
            y += jnp.repeat(self.bias[...][plan.tile_groups], y.shape[1] // plan.tile_groups.shape[1], 1).astype(
                y.dtype
            )
        return checkpoint_name(y, self.name)

    def cost(self) -> Cost:
        return Cost(flops=2 * self.active * math.prod(self.sizes), saved_activations=self.active * self.sizes[1])
