"""The device mesh. It always has every axis, so that no other code asks which kinds of parallelism are on."""

import math
from collections.abc import Sequence

from jax import Device
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from maxdeck.engine.config.checks import mesh_problems, requested_mesh
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.errors import InputError

# The last axis gets the fastest links.
AXIS_KEYS = {"data": "ici_data_parallelism", "fsdp": "ici_fsdp_parallelism", "tensor": "ici_tensor_parallelism"}


def make_mesh(config: HardwareConfig, devices: Sequence[Device]) -> Mesh:
    if problems := list(mesh_problems(config, len(devices))):
        raise InputError(*problems)
    sizes = [requested_mesh(config)[key] for key in AXIS_KEYS.values()]
    rest = len(devices) // math.prod(size for size in sizes if size > 0)
    shape = [rest if size == -1 else size for size in sizes]
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(AXIS_KEYS), axis_types=(AxisType.Auto,) * len(shape))
