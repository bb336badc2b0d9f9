"""The device mesh. It always has every axis, so that no other code asks which kinds of parallelism are on."""

from collections.abc import Sequence

import numpy as np
from jax import Device
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from maxdeck.engine.config.axes import AXES, MeshShape, mesh_shape, requested_slices
from maxdeck.engine.config.schema import HardwareConfig


def _slice_of(device: Device) -> int:
    return getattr(device, "slice_index", 0)


def shape_on(config: HardwareConfig, devices: Sequence[Device]) -> MeshShape:
    slices = requested_slices(config) if devices[0].platform == "cpu" else len({*map(_slice_of, devices)})
    return mesh_shape(config, len(devices), slices)


def make_mesh(config: HardwareConfig, devices: Sequence[Device]) -> Mesh:
    ici, dcn = (tuple(sizes.values()) for sizes in shape_on(config, devices))
    slices = np.array(sorted(devices, key=_slice_of)).reshape(-1, np.prod(ici))
    grids = [mesh_utils.create_device_mesh(ici, [*each], allow_split_physical_axes=True) for each in slices]
    # Along each axis, the devices of one slice are neighbours.
    interleaved = np.arange(2 * len(AXES)).reshape(2, -1).T.ravel()
    grid = np.stack(grids).reshape(*dcn, *ici).transpose(interleaved).reshape(np.multiply(ici, dcn))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))
