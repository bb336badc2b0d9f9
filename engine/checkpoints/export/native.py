"""Writes a maxdeck checkpoint from readers. A training job writes its own from the devices: see `manager.writer`."""

from pathlib import Path

from maxdeck import __version__
from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.export.orbax_item import ArrayToWrite, write_item
from maxdeck.engine.checkpoints.reader import in_reading_order
from maxdeck.engine.checkpoints.streaming import Advance
from maxdeck.engine.config.show import to_yaml
from maxdeck.engine.formats.native import ITEMS, RECORD_FILE, TOKENIZER, WEIGHTS, fingerprint, seal_record, slot_group
from maxdeck.engine.formats.orbax import METADATA_FILE, TreePath
from maxdeck.engine.storage.buckets import read_whole
from maxdeck.engine.storage.staging import write_files

_RESUME_FIELDS = ("random_key", "data_position", "held_out_documents", "hardware", "recent_steps")


def write(folder: Path, export: Export, advance: Advance) -> None:
    """Writes the arrays, config and tokenizer, and last the record. With optimizer slots, training can resume."""
    tensors = export.tensors
    source = export.tensors.record
    groups = {WEIGHTS: tensors.weights} | {slot_group(slot): reader for slot, reader in tensors.slots.items()}
    tree: dict[TreePath, ArrayToWrite | None] = {
        (f"{group}.{name}",): ArrayToWrite(reader, [name])
        for group, reader in groups.items()
        for name in in_reading_order(reader.list())
    }
    written = write_item(folder / ITEMS, tree, advance, with_checksums=True)
    arrays = {
        group: {
            name: {
                "layer_shape": info.shape,
                "dtype": info.dtype,
                "stacked": False,
                "checksums": [[name, written.checksums[f"{group}.{name}"]]],
            }
            for name, info in reader.list().items()
        }
        for group, reader in groups.items()
    }
    config = (source.get("config") or export.config.flat()) | {"architecture": export.config.model.architecture}
    small = {"config.yml": to_yaml(config).encode()} | {f"{TOKENIZER}/{n}": x for n, x in export.companions.items()}
    write_files(folder, small)
    small[f"{ITEMS}/{METADATA_FILE}"] = read_whole(folder / ITEMS / METADATA_FILE)
    files = {f"{ITEMS}/{name}": [size, 0] for name, size in written.sizes.items()}  # The arrays' checksums cover these.
    record = {
        "maxdeck": __version__,
        "step": tensors.updates - 1 if tensors.updates else None,
        "config": config,
        "manifest": export.manifest.to_json(),
        "stop_ids": export.stop_ids,
        **{name: source[name] for name in _RESUME_FIELDS if name in source and tensors.slots},
        "arrays": arrays,
        "files": files | {name: fingerprint(data) for name, data in small.items()},
    }
    write_files(folder, {RECORD_FILE: seal_record(record)})
