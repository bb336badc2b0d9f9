"""Writes a checkpoint in the tree that MaxText's own training saves, with the settings that it must be run with."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from maxdeck.engine.checkpoints.export.huggingface import side_files
from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.export.orbax_item import ArrayToWrite, write_item
from maxdeck.engine.checkpoints.maxtext import factors, links_for
from maxdeck.engine.checkpoints.reader import (
    FLOATS,
    InMemoryReader,
    Reader,
    Slices,
    TensorInfo,
    bounded,
    extent,
    in_reading_order,
)
from maxdeck.engine.checkpoints.streaming import Advance
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import LAYER_AXIS, SETTINGS_FILE, Scanning
from maxdeck.engine.formats.orbax import COMMIT_FILE, STEP_METADATA_FILE, TreePath
from maxdeck.engine.storage.staging import write_files

_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


class _Filled:
    """Reads in MaxText's dtypes, where integers are floats too, and fills missing tensors with one value."""

    def __init__(self, reader: Reader, wanted: Mapping[str, TensorInfo], value: float) -> None:
        self._reader = reader
        self._value = value
        self._tensors = {
            name: info if info.dtype in FLOATS else info._replace(dtype="float32")
            for name, info in {**wanted, **reader.list()}.items()
        }

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        if name not in self._reader.list():
            return np.full(extent(bounded(slices, self._tensors[name].shape)), self._value, np.float32)
        values = self._reader.read(name, slices)
        return values if values.dtype.name in FLOATS else values.astype(np.float32)


def step_name(export: Export) -> str:
    """Returns the step folder's name. As in MaxText's pre-training, the folder 7 follows eight updates."""
    return str(max((export.tensors.updates or 0) - 1, 0))


def settings(export: Export) -> dict[str, Any]:
    """Returns the MaxText keys that the checkpoint must be run with. Layers are scanned where possible."""
    table = export.model_spec.table("maxtext")
    asked = export.config.compute.scan_layers
    can_scan = table.scanning.serves(table.settings["base_num_decoder_layers"])
    if asked and not can_scan:
        raise InputError("These layers are written for MaxText unscanned only. Remove scan_layers=true.")
    return {**table.settings, "scan_layers": can_scan and asked is not False}


def write(folder: Path, export: Export, advance: Advance) -> None:
    """Writes the weights and any Adam moments as one committed step, with maxtext.yml and the tokenizer beside it."""
    table = export.model_spec.table("maxtext")
    tensors = export.tensors
    keys = settings(export)

    def arrays(canonical: Reader, group: str) -> Iterator[tuple[str, list[str], ArrayToWrite]]:
        """Yields each array with its collection and path. Buffers have moments of 0, and folded-in factors are 1."""
        links = links_for(table, export.shapes, group)
        exported = ExportedReader(_Filled(canonical, tensors.weights.list(), 0), links)
        rows = {factor: exported.list()[name] for name, factor in factors(links).items()}
        ones = {factor: info._replace(shape=info.shape[:1]) for factor, info in rows.items()}
        for name, array in _arrays(_Filled(exported, ones, group == "weights"), table.scanning, keys):
            collection = next((found for end, found in table.collections.items() if name.endswith(end)), "params")
            is_stacked_buffer = collection != "params" and array.layer_axis
            yield collection, name.split("."), array._replace(layer_axis=0) if is_stacked_buffer else array

    tree: dict[TreePath, ArrayToWrite | None] = {}
    for collection, path, array in arrays(tensors.weights, "weights"):
        if export.as_nnx:
            tree[(*path, "value")] = array
            continue
        # MaxText looks for a buffer in three places: to decode, to start training, and to continue it.
        tree["params", "params", *path] = tree["params", collection, *path] = array
        if tensors.slots and collection != "params":
            tree["nnx_aux", "model", *path] = array
    if tensors.slots:  # Optax's AdamW is a chain of the moments, the decay and the schedule.
        for slot, reader in tensors.slots.items():
            moments = ((path, array) for collection, path, array in arrays(reader, slot) if collection == "params")
            tree |= {("opt_state", 0, slot, "params", *path): array for path, array in moments}
        count = ArrayToWrite(InMemoryReader({"count": np.array(tensors.updates or 0, np.int32)}), ["count"])
        tree |= {("opt_state", 0, "count"): count, ("opt_state", 1): None, ("opt_state", 2, "count"): count}
        tree[("step",)] = count
    step = folder / step_name(export)
    now = time.time_ns()
    write_item(step / "items", tree, advance)
    heading = "# What MaxText must be told to run these weights, with load_parameters_path= their items folder.\n"
    if "model_name" in keys:
        heading += "# Give them as key=value: there, the model's preset wins over a config file.\n"
    listed = yaml.safe_dump({"base_config": "base.yml", **keys}, sort_keys=False, default_flow_style=None)
    write_files(folder, side_files(export) | {SETTINGS_FILE: (heading + listed).encode()})
    facts = {"item_handlers": {"items": _HANDLER}, "metrics": {}, "performance_metrics": {}}
    facts |= {"init_timestamp_nsecs": now, "commit_timestamp_nsecs": time.time_ns()}  # type: ignore[dict-item]
    facts |= {"custom_metadata": {"scan_layers": keys["scan_layers"]}}
    marks = dict.fromkeys((f"items/{COMMIT_FILE}", COMMIT_FILE), b"Written whole by maxdeck convert.\n")
    write_files(step, {STEP_METADATA_FILE: json.dumps(facts).encode(), **marks})


def _arrays(exported: Reader, scanning: Scanning, keys: dict[str, Any]) -> Iterator[tuple[str, ArrayToWrite]]:
    stacks: dict[str, list[str]] = {}
    for name in in_reading_order(exported.list()):
        stored, is_stacked = scanning.stored_name(name, keys["base_num_decoder_layers"], keys["scan_layers"])
        if is_stacked:
            stacks.setdefault(stored, []).append(name)
        else:
            yield stored, ArrayToWrite(exported, [name])
    yield from ((name, ArrayToWrite(exported, layers, LAYER_AXIS)) for name, layers in stacks.items())
