"""Reads the structure of an Orbax item with TensorStore alone, since Orbax imports JAX and cannot read from S3."""

import base64
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import DamagedCheckpointError, InputError, first_line
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole, tensorstore_folder

METADATA_FILE = "_METADATA"
STEP_METADATA_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
_ACCESS_ERRORS = ("UNAVAILABLE", "PERMISSION_DENIED", "UNAUTHENTICATED", "ABORTED", "DEADLINE", "RESOURCE")


class Leaf(NamedTuple):
    """Holds the shape and dtype of one stored array."""

    shape: tuple[int, ...]
    dtype: str


class OrbaxItem:
    """Describes one pytree that Orbax saved, reading its metadata when first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Returns the content of `_METADATA`, or raises a DamagedCheckpointError."""
        with failures_as_bad_input(self.folder), suppress(FileNotFoundError, ValueError, RecursionError):
            found = json.loads(read_whole(self.folder / METADATA_FILE))
            if isinstance(found, dict) and isinstance(found.get("tree_metadata"), dict):
                return found
        raise DamagedCheckpointError(self.folder, f"{METADATA_FILE} is missing or unreadable")

    @cached_property
    def store(self) -> dict[str, Any]:
        """Returns the TensorStore spec of the item's key-value store, which is OCDBT or plain files."""
        files = tensorstore_folder(self.folder)
        is_ocdbt = self.metadata.get("use_ocdbt")
        if is_ocdbt is None:
            is_ocdbt = (self.folder / "manifest.ocdbt").exists()
        return {"driver": "ocdbt", "base": files, "path": ""} if is_ocdbt else files

    def spec(self, key: str) -> dict[str, Any]:
        """Returns the TensorStore spec of one array. Where possible, a lost chunk is an error and not zeros."""
        return {
            "driver": "zarr3" if self.metadata.get("use_zarr3") else "zarr",
            "kvstore": self.store | {"path": f"{self.store['path']}{key}/"},
            "fill_missing_data_reads": not self.metadata.get("store_array_data_equal_to_fill_value"),
            "recheck_cached_data": False,
        }

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        """Returns each array's shape and dtype from its own header, as `_METADATA` has only a shard's shape."""
        import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
        import numpy as np
        import tensorstore

        header = "zarr.json" if self.metadata.get("use_zarr3") else ".zarray"
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 2**25}})
        key = "the list of arrays"
        try:
            keys = [
                ".".join(str(part["key"]) for part in entry["key_metadata"])
                for entry in self.metadata["tree_metadata"].values()
                if not entry["value_metadata"].get("skip_deserialize")
                and entry["value_metadata"].get("value_type") != "string"
            ]
            store = tensorstore.KvStore.open(self.store, context=context).result()
            leaves = {}
            for key, read in [(key, store.read(f"{key}/{header}")) for key in keys]:
                if not read.result().value:
                    raise ValueError("its header is missing")
                found = json.loads(read.result().value)
                dtype = found.get("data_type") or np.dtype(found["dtype"]).name
                leaves[key] = Leaf(tuple(map(int, found["shape"])), str(dtype))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.failure(key, error) from error
        return leaves

    def shardings(self) -> dict[str, str]:
        """Returns, for each array that was saved sharded, the mesh axes of each axis, as in `(fsdp=4, -)`."""

        def described(saved: dict[str, Any]) -> str:
            sizes = dict(zip(saved.get("axis_names", ()), saved.get("shape", ()), strict=True))
            axes = [[entry] if isinstance(entry, str) else entry or [] for entry in saved.get("partition_spec", ())]
            parts = [" ".join(f"{name}={sizes[name]}" for name in names if sizes[name] > 1) for names in axes]
            return f"({', '.join(part or '-' for part in parts)})" if any(parts) else ""

        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # Nothing depends on it.
            saved = json.loads(read_whole(self.folder / "_sharding"))
            texts = {text: described(json.loads(text)) for text in set(saved.values())}
            return {base64.urlsafe_b64decode(key).decode(): texts[text] for key, text in saved.items() if texts[text]}
        return {}

    def failure(self, key: str, error: Exception) -> InputError:
        """Converts a read error to one for the user.

        An unreachable bucket does not count as damage, since a resume must not discard an intact checkpoint for it.
        """
        cause = first_line(error, 160).partition(" [")[0]
        if str(error).startswith(_ACCESS_ERRORS):
            return InputError(f"Cannot read {self.folder}: {cause}. Check the network and your permissions.")
        return DamagedCheckpointError(self.folder, f"{key} is unreadable ({cause})")
