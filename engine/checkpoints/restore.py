"""Restores sharded arrays from a checkpoint. A change of mesh or of scan only changes the slices read."""

from collections.abc import Callable, Container, Mapping
from functools import partial

import jax
import numpy as np
import psutil
from jax import Array

from maxdeck.engine.checkpoints.chunks import ChunkReader
from maxdeck.engine.checkpoints.native import GroupReader
from maxdeck.engine.checkpoints.opening import require_fit
from maxdeck.engine.checkpoints.reader import Reader, as_contiguous, bounded, extent
from maxdeck.engine.errors import DamagedCheckpointError
from maxdeck.engine.formats.native import WEIGHTS, Checkpoint
from maxdeck.engine.layers.state import Arrays, ArraySpec, canonical_shapes
from maxdeck.engine.parallel import hosts
from maxdeck.kernels.checksum import checksums

Specs = Mapping[str, ArraySpec]
Finish = Callable[[Array, ArraySpec], Array]  # Applied to each array as it arrives, to save memory.


def _loading_memory() -> int:
    """Returns the bytes up to which a job unpacks an array in memory. It exceeds `convert`'s limit by far."""
    return psutil.virtual_memory().available // 8


def _read_array(reader: Reader, spec: ArraySpec, dtype: str) -> Array:
    """Reads only this host's shards, each once, and all of one layer's together."""
    shape = spec.struct.shape
    sharding = spec.struct.sharding
    assert sharding is not None
    regions = {str(index): bounded(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()}
    if spec.is_stacked:
        shards = {index: np.empty(extent(region), dtype) for index, region in regions.items()}
        for layer, name in enumerate(spec.canonical_names):
            for index, region in regions.items():
                if region[0].start <= layer < region[0].stop:  # A pipeline's stage holds only some.
                    shards[index][layer - region[0].start] = as_contiguous(reader.read(name, region[1:]), dtype)
    else:  # A copy, since JAX would share the memory of a mapped file.
        (name,) = spec.canonical_names
        shards = {
            index: np.require(as_contiguous(reader.read(name, region), dtype), None, ("O", "W"))
            for index, region in regions.items()
        }
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)])


def _unchanged(array: Array, spec: ArraySpec) -> Array:
    return array


def _among(specs: Specs, stored: Container[str]) -> Specs:
    return {name: spec for name, spec in specs.items() if spec.canonical_names[0] in stored}


def restore_group(
    checkpoint: Checkpoint, specs: Specs, group: str = WEIGHTS, finish: Finish = _unchanged, only: Specs | None = None
) -> Arrays:
    """Restores the weights or one optimizer slot from a checkpoint, verifying checksums on the devices.

    All of `specs` must fit, even if `only` some are read.
    """
    reader = GroupReader(checkpoint, group, ChunkReader(_loading_memory()))
    arrays = {}
    for name, spec in _among(only or specs, require_fit(reader, canonical_shapes(specs), checkpoint.folder)).items():
        # Only the host that reads a bad chunk sees it, and all must fall back to the same checkpoint.
        with hosts.failing_together(DamagedCheckpointError, partial(DamagedCheckpointError, checkpoint.folder)):
            array = _read_array(reader, spec, reader.list()[spec.canonical_names[0]].dtype)
        sums = hosts.to_host(checksums(array, stacked=spec.is_stacked)).tolist()
        for canonical, found in zip(spec.canonical_names, sums, strict=True):
            reader.check(canonical, found)
        arrays[name] = finish(array.astype(spec.struct.dtype), spec)
    return arrays
