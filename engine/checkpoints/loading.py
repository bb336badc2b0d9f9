"""Loads a stored model of any format onto the devices."""

from collections.abc import Collection, Container, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import psutil
from jax import Array

from maxdeck.engine.checkpoints.adapters import UnmergedReader
from maxdeck.engine.checkpoints.cpu_layout import as_transposed, read_for_cpu
from maxdeck.engine.checkpoints.opening import lacks_score, open_resized
from maxdeck.engine.checkpoints.reader import Reader, as_contiguous, bounded, extent, in_reading_order
from maxdeck.engine.checkpoints.restore import Finish, Specs, restore_groups, stored_among, unchanged
from maxdeck.engine.checkpoints.shared_loading import read_shared
from maxdeck.engine.formats.models import StoredModel, is_adapter
from maxdeck.engine.formats.native import WEIGHTS, MaxdeckModel, from_newest_intact
from maxdeck.engine.layers.lora import BASE_ADAPTER
from maxdeck.engine.layers.mtp import MTP_PREFIX
from maxdeck.engine.layers.state import Arrays, ArraySpec, canonical_shapes, initial_arrays
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts


def loading_memory() -> int:
    """Returns the bytes up to which a job unpacks an array in memory. It exceeds `convert`'s limit by far."""
    return psutil.virtual_memory().available // 8


def read_array(reader: Reader, spec: ArraySpec, dtype: str) -> Array:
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


def _in_reading_order(specs: Specs) -> Iterator[tuple[str, ArraySpec]]:
    by_first_layer = {spec.canonical_names[0]: name for name, spec in specs.items()}
    return ((name, specs[name]) for name in map(by_first_layer.__getitem__, in_reading_order(by_first_layer)))


def read_arrays(reader: Reader, specs: Specs, finish: Finish = unchanged) -> Arrays:
    """Reads the arrays of `specs` that the reader has, and applies `finish` to each."""
    return {
        name: finish(read_array(reader, spec, spec.struct.dtype.name), spec)
        for name, spec in _in_reading_order(stored_among(specs, reader.list()))
    }


def _transposed_if_among(kernels: Container[tuple[str, ...]], array: Array, spec: ArraySpec) -> Any:
    return as_transposed(array, spec) if spec.canonical_names in kernels else array


def load_weights(
    model: StoredModel,
    model_spec: ModelSpec,
    specs: Specs,
    seed: int = 0,
    finish: Finish = unchanged,
    only: Container[str] | None = None,
    grows: bool = False,
    transposed: Collection[str] = (),
) -> Arrays:
    """Loads a stored model of any format onto the devices. MTP layers that it lacks are initialized from `seed`.

    All of `specs` must fit, even if `only` some are read. With `grows`, they may have a larger vocabulary. The
    kernels named in `transposed` come as `Transposed`, for decoding on one CPU device, and `finish` is then not used.
    """
    if transposed:
        finish = partial(_transposed_if_among, {specs[name].canonical_names for name in transposed})
    wanted = {name: spec for name, spec in specs.items() if only is None or name in only}
    factors = canonical_shapes({name: spec for name, spec in specs.items() if spec.role == BASE_ADAPTER})
    is_as_stored = not (is_adapter(model) or grows or factors or lacks_score(model, model_spec))
    if isinstance(model, MaxdeckModel) and is_as_stored:
        restore = partial(restore_groups, groups={WEIGHTS: specs}, finish=finish, only=wanted)
        arrays = from_newest_intact(model.checkpoints, restore)[WEIGHTS]
    else:
        opened = open_resized(model, model_spec, specs, grows=grows, memory=loading_memory())
        reader = UnmergedReader(opened.weights, opened.adapted, factors)
        stored = dict(_in_reading_order(stored_among(wanted, reader.list())))
        if opened.file_orders and (opened.is_remote or hosts.count() > 1):
            shared = read_shared(reader, stored, opened.file_orders, model.name)
            arrays = {name: finish(array, stored[name]) for name, array in shared}
        elif transposed:
            arrays = read_for_cpu(reader, stored, transposed)
        else:
            arrays = read_arrays(reader, wanted, finish)
    new = {name: spec for name, spec in wanted.items() if name not in arrays}
    if any(name.startswith(MTP_PREFIX) for name in new):
        notice(f"{model.name} has no layers for mtp_num_layers that can be read, so those start from random weights.")
    return arrays | {name: finish(x, new[name]) for name, x in initial_arrays(new, seed).items()}
