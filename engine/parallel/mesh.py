"""Builds the device mesh, and maps logical axes onto it.

The mesh always has every axis, so that no other code needs to ask which kinds of parallelism are in use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array, Device
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxdeck.engine.config.axes import AXES, MeshShape, mesh_shape, requested_slices
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.plan.sharding import MeshAxes, Parts, Rules, Sharding, read_rules


def _slice_of(device: Device) -> int:
    if device.platform == "gpu" and device.client.runtime_type == "compile_only_runtime":
        return device.process_index  # Absent GPUs all report slice 0, though each host is an NVLink domain.
    return getattr(device, "slice_index", 0)


def shape_on(config: HardwareConfig, devices: Sequence[Device]) -> MeshShape:
    """Returns the mesh's ICI and DCN sizes for these devices. CPUs simulate the number of slices that was asked for."""
    slices = requested_slices(config) if devices[0].platform == "cpu" else len({*map(_slice_of, devices)})
    return mesh_shape(config, len(devices), slices)


def make_mesh(config: HardwareConfig, devices: Sequence[Device]) -> Mesh:
    """Arranges the devices in a mesh, with the ICI axes inside each slice and the DCN axes across slices."""
    ici, dcn = (tuple(sizes.values()) for sizes in shape_on(config, devices))
    slices = np.array(sorted(devices, key=_slice_of)).reshape(-1, np.prod(ici))
    grids = [mesh_utils.create_device_mesh(ici, [*each], allow_split_physical_axes=True) for each in slices]
    # Along each axis, the devices of one slice are neighbours.
    interleaved = np.arange(2 * len(AXES)).reshape(2, -1).T.ravel()
    grid = np.stack(grids).reshape(*dcn, *ici).transpose(interleaved).reshape(np.multiply(ici, dcn))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


Axes = Sequence[str | None]


def as_spec(parts: Parts) -> PartitionSpec:
    """Converts a tuple of mesh axes per array axis to a PartitionSpec."""
    return PartitionSpec(*(part or None for part in parts))


def as_parts(sharding: NamedSharding) -> Parts:
    """Converts a sharding to a tuple of mesh axes per array axis."""
    return [(part,) if isinstance(part, str) else part or () for part in sharding.spec]


def zero1_sharding(sharding: NamedSharding, shape: Sequence[int], is_stacked: bool) -> NamedSharding:
    """Returns `sharding` with the array also partitioned over the `data` axis, for ZeRO-1's optimizer state."""
    parts = as_parts(sharding)
    plan = Sharding(tuple(sharding.mesh.shape.items()), ())
    return sharding.update(spec=as_spec(plan.spread(parts, shape, ("data",), range(is_stacked, len(shape)))))


@dataclass(frozen=True)
class Layout:
    """Holds a mesh and the logical axis rules, and derives shardings from logical axis names."""

    mesh: Mesh
    rules: Rules = field(default_factory=read_rules)

    @cached_property
    def plan(self) -> Sharding:
        """Returns the same mesh and rules in the planner's form, which does not need JAX."""
        return Sharding(tuple(self.mesh.shape.items()), self.rules)

    @property
    def device(self) -> Device:
        """Returns the mesh's first device."""
        return self.mesh.devices.flat[0]

    @property
    def platform(self) -> str:
        """Returns the mesh's platform, not JAX's default, so that compiling for an absent TPU picks the TPU kernels."""
        return self.device.platform

    @property
    def replicated(self) -> NamedSharding:
        """Returns the sharding that puts a whole copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def without(self, axis: str) -> "Layout":
        """Returns a layout whose rules do not use the mesh axis `axis`."""
        return replace(self, rules=self.plan.without(axis).rules)

    def ways(self, axis: str) -> int:
        """Returns the number of shards into which the logical axis `axis` is split."""
        return self.plan.ways(axis)

    def mesh_axes(self, axis: str | None, size: int) -> MeshAxes:
        """Returns the mesh axes that partition a logical axis of this size.

        A size that does not divide evenly, such as GPT-2's vocabulary of 50257, is not partitioned.
        """
        return self.plan.used((size,), (axis,))[0]

    def token_axes(self, shape: Sequence[int]) -> MeshAxes:
        """Returns the mesh axes that partition the tokens of an array [batch, length, ...]."""
        return self.mesh_axes("batch", shape[0]) + self.mesh_axes("length", shape[1])

    def spec(self, shape: Sequence[int], axes: Axes) -> PartitionSpec:
        """Returns the PartitionSpec of an array with these logical axes while it is being computed with."""
        return as_spec(self.plan.used(shape, axes))

    def sharding(self, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """Returns `spec` as a sharding on the mesh."""
        return NamedSharding(self.mesh, self.spec(shape, axes))

    def stored(self, shape: Sequence[int], axes: Sequence[str]) -> NamedSharding:
        """Returns the sharding in which a parameter is stored, which includes FSDP."""
        return NamedSharding(self.mesh, as_spec(self.plan.stored(shape, axes)))

    def by_example(self, shape: Sequence[int]) -> NamedSharding:
        """Returns the sharding that partitions only the first axis, as the batch."""
        return self.sharding(shape, ("batch", *[None] * (len(shape) - 1)))

    def constrain(self, x: Array, *axes: str | None) -> Array:
        """Applies a sharding constraint to `x`, given its logical axes."""
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def per_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps a kernel in `shard_map`, since XLA cannot partition a custom call. One device needs no wrapper."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
