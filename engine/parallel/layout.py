"""Sharding by name: layers give logical axes, and the rules here map those onto the mesh."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, Device
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = Sequence[str | None]
Rules = Mapping[str, tuple[str, ...]]

_TENSOR: Rules = dict.fromkeys(("heads", "kv_heads", "mlp", "vocab"), ("tensor",))
STORAGE: Rules = {**_TENSOR, "embed": ("fsdp",)}  # Weights and optimizer state at rest.
COMPUTE: Rules = {**_TENSOR, "batch": ("data", "fsdp")}  # Activations, caches, and weights while in use.


@dataclass(frozen=True)
class Layout:
    mesh: Mesh

    @property
    def device(self) -> Device:
        return self.mesh.devices.flat[0]

    @property
    def platform(self) -> str:
        """The mesh's, not JAX's default: compiling for an absent TPU must pick the TPU's kernels."""
        return self.device.platform

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def ways(self, axis: str, rules: Rules = COMPUTE) -> int:
        return math.prod(self.mesh.shape[name] for name in rules.get(axis, ()))

    def mesh_axes(self, axis: str | None, size: int, rules: Rules = COMPUTE) -> tuple[str, ...]:
        """A size that does not divide, such as GPT-2's vocabulary of 50257, stays whole."""
        if axis is None or size % self.ways(axis, rules):
            return ()
        return tuple(name for name in rules.get(axis, ()) if self.mesh.shape[name] > 1)

    def spec(self, shape: Sequence[int], axes: Axes, rules: Rules = COMPUTE) -> PartitionSpec:
        parts = [self.mesh_axes(axis, size, rules) for axis, size in zip(axes, shape, strict=True)]
        return PartitionSpec(*(part if part and part not in parts[:i] else None for i, part in enumerate(parts)))

    def sharding(self, shape: Sequence[int], axes: Axes, rules: Rules = COMPUTE) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shape, axes, rules))

    def by_example(self, shape: Sequence[int]) -> NamedSharding:
        return self.sharding(shape, ("batch", *[None] * (len(shape) - 1)))

    def constrain(self, x: Array, *axes: str | None, rules: Rules = COMPUTE) -> Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes, rules))

    def per_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs a kernel on each device's own arrays, since XLA cannot partition a custom call."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
