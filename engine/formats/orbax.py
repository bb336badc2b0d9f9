"""Reads and writes the metadata of an Orbax item without Orbax, which imports JAX and cannot use S3."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import DamagedCheckpointError, InputError
from maxdeck.engine.storage import tensorstores
from maxdeck.engine.storage.buckets import failures_as_bad_input, in_bucket, read_whole

METADATA_FILE = "_METADATA"
STEP_METADATA_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
SHARDING_FILE = "_sharding"
MANIFEST_FILE = "manifest.ocdbt"
ZARR3_HEADER = "zarr.json"
TreePath = tuple[str | int, ...]
# Chunks that are next to each other in a file are then fetched in one request, of up to 32 MiB.
_COALESCED_READS = {
    "experimental_read_coalescing_threshold_bytes": 2**12,
    "experimental_read_coalescing_merged_bytes": 2**25,
    "experimental_read_coalescing_interval": "1ms",
}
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
    def is_ocdbt(self) -> bool:
        """Returns whether the chunks are packed in a database, as opposed to one file each."""
        stated = self.metadata.get("use_ocdbt")
        return (self.folder / MANIFEST_FILE).exists() if stated is None else stated

    @cached_property
    def store(self) -> dict[str, Any]:
        """Returns the TensorStore spec of the item's key-value store, which is OCDBT or plain files."""
        files = tensorstores.folder_spec(self.folder)
        if not self.is_ocdbt:
            return files
        database = {"driver": "ocdbt", "base": files, "path": "", "cache_pool": tensorstores.READ_CACHE}
        return database | (_COALESCED_READS if in_bucket(self.folder) else {})

    @cached_property
    def _context(self) -> Any:
        """Returns the context of all reads, in which the index is cached."""
        return tensorstores.new_context()

    def open_arrays(self, keys: Iterable[str], *, caches_chunks: bool = False) -> dict[str, Any]:
        """Opens arrays for reading, all at once. `caches_chunks` is for reads that are smaller than a chunk."""
        import tensorstore

        cache = {"cache_pool": tensorstores.READ_CACHE} if caches_chunks else {}
        opening = {key: tensorstore.open(self._spec(key) | cache, read=True, context=self._context) for key in keys}
        arrays = {}
        for key, array in opening.items():
            try:
                arrays[key] = array.result()
            except ValueError as error:
                raise self.failure(key, error) from error
        return arrays

    def _spec(self, key: str) -> dict[str, Any]:
        """Returns the TensorStore spec of one array. Where possible, a lost chunk is an error and not zeros."""
        return {
            "driver": "zarr3" if self.metadata.get("use_zarr3") else "zarr",
            "kvstore": self.store | {"path": f"{self.store['path']}{key}/"},
            "fill_missing_data_reads": not self.metadata.get("store_array_data_equal_to_fill_value"),
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        """Returns each array's shape and dtype from its own header, as `_METADATA` has only a shard's shape."""
        import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
        import numpy as np
        import tensorstore

        header = ZARR3_HEADER if self.metadata.get("use_zarr3") else ".zarray"
        key = "the list of arrays"
        try:
            keys = [
                ".".join(str(part["key"]) for part in entry["key_metadata"])
                for entry in self.metadata["tree_metadata"].values()
                if not entry["value_metadata"].get("skip_deserialize")
                and entry["value_metadata"].get("value_type") != "string"
            ]
            store = tensorstore.KvStore.open(self.store, context=self._context).result()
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
            saved = json.loads(read_whole(self.folder / SHARDING_FILE))
            texts = {text: described(json.loads(text)) for text in set(saved.values())}
            return {base64.urlsafe_b64decode(key).decode(): texts[text] for key, text in saved.items() if texts[text]}
        return {}

    def failure(self, key: str, error: Exception) -> InputError:
        """Converts a read error to one for the user.

        An unreachable bucket does not count as damage, since a resume must not discard an intact checkpoint for it.
        """
        cause = tensorstores.cause(error)
        if str(error).startswith(_ACCESS_ERRORS):
            return InputError(f"Cannot read {self.folder}: {cause}. Check the network and your permissions.")
        return DamagedCheckpointError(self.folder, f"{key} is unreadable ({cause})")


def zarr_header(shape: Sequence[int], dtype: str, chunk_shape: Sequence[int]) -> dict[str, Any]:
    """Returns the Zarr 3 metadata of an uncompressed array."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [*shape],
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*chunk_shape]}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "fill_value": 0,
    }


def tree_metadata(tree: Mapping[TreePath, object], *, is_ocdbt: bool) -> bytes:
    """Returns the content of `_METADATA`. A leaf is an array, unless its value is None.

    The arrays are listed as NumPy's, which Orbax can restore on a machine that lacks the devices that saved them.
    """
    leaves = {
        str(tuple(map(str, path))): {
            "key_metadata": [{"key": str(part), "key_type": 1 if isinstance(part, int) else 2} for part in path],
            "value_metadata": {
                "value_type": "None" if leaf is None else "np.ndarray",
                "skip_deserialize": leaf is None,
            },
        }
        for path, leaf in tree.items()
    }
    layout = {"use_ocdbt": is_ocdbt, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": leaves, **layout, "custom_metadata": None}).encode()


def sharding_metadata(layouts: Mapping[str, tuple[Mapping[str, int], Sequence[Any]]]) -> bytes:
    """Returns the content of `_sharding`, from each array's mesh shape and partition spec."""
    described = {}
    for key, (mesh, spec) in layouts.items():
        fields = {"shape": [*mesh.values()], "axis_names": [*mesh], "partition_spec": spec}
        name = base64.urlsafe_b64encode(key.encode()).decode()
        described[name] = json.dumps({"sharding_type": "NamedSharding", **fields})
    return json.dumps(described).encode()
