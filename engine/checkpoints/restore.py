"""From any reader to sharded arrays, one array at a time. A change of mesh or of scan is only another read."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.huggingface import SafetensorsReader, TranslatedReader, weight_files
from maxdeck.engine.checkpoints.native import WEIGHTS, Checkpoint, GroupReader, from_newest_whole
from maxdeck.engine.checkpoints.reader import Reader, Slices
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.layers.family import Family
from maxdeck.engine.layers.state import Arrays, ArraySpec, canonical_shapes
from maxdeck.engine.storage.models import DamagedCheckpointError, HuggingFaceModel, StoredModel
from maxdeck.kernels.checksum import checksums

Specs = Mapping[str, ArraySpec]


def read_array(reader: Reader, spec: ArraySpec, dtype: str | np.dtype) -> Array:
    assert spec.struct.sharding is not None
    shape, shards = spec.struct.shape, {}  # Replicas share one read.

    def shard(index: Slices | None) -> np.ndarray:
        assert index is not None
        if str(index) not in shards:
            block = np.empty(spec.struct.sharding.shard_shape(shape), dtype)
            for layer, name in enumerate(spec.canonical_names):
                block[layer if spec.is_stacked else ...] = reader.read(name, index[1:] if spec.is_stacked else index)
            shards[str(index)] = block
        return shards[str(index)]

    return jax.make_array_from_callback(shape, spec.struct.sharding, shard)


def open_group(checkpoint: Checkpoint, specs: Specs, group: str = WEIGHTS) -> GroupReader:
    reader, wanted = GroupReader(checkpoint, group), canonical_shapes(specs)
    found = {name: info.shape for name, info in reader.list().items()}
    differing = [name for name in wanted | found if wanted.get(name) != found.get(name)]
    if differing:
        details = (
            f"{name} ({found.get(name, 'absent')} there, {wanted.get(name, 'absent')} here)" for name in differing
        )
        raise InputError(f"{checkpoint.folder} does not fit this model: {some(details, 3)}. Check the shape keys.")
    return reader


def restore_group(checkpoint: Checkpoint, specs: Specs, group: str = WEIGHTS) -> Arrays:
    reader, arrays = open_group(checkpoint, specs, group), {}
    for name, spec in specs.items():
        array = read_array(reader, spec, reader.list()[spec.canonical_names[0]].dtype)
        # Orbax's files carry no checksum of the values: a flipped bit would load in silence.
        for canonical, found in zip(
            spec.canonical_names, checksums(array, stacked=spec.is_stacked).tolist(), strict=True
        ):
            if found != reader.checksums[canonical]:
                raise DamagedCheckpointError(checkpoint.folder, f"{group}.{canonical} fails its checksum")
        arrays[name] = array.astype(spec.struct.dtype)
    return arrays


def open_weights(model: StoredModel, family: Family, specs: Specs) -> Reader:
    """Checks names and shapes, and reads no values."""
    if not isinstance(model, HuggingFaceModel):
        return from_newest_whole(model.checkpoints, lambda checkpoint: open_group(checkpoint, specs))
    if "hf" not in family.weights:
        raise InputError(f"The {family.name} family has no table for Hugging Face weights. Add weights={{'hf': ...}}.")
    stored = SafetensorsReader(weight_files(model))
    return TranslatedReader(stored, family.weights["hf"], canonical_shapes(specs), model.name)


def load_weights(model: StoredModel, family: Family, specs: Specs) -> Arrays:
    if not isinstance(model, HuggingFaceModel):
        return from_newest_whole(model.checkpoints, lambda checkpoint: restore_group(checkpoint, specs))
    reader = open_weights(model, family, specs)
    return {name: read_array(reader, spec, spec.struct.dtype) for name, spec in specs.items()}
