"""Writes shards with TensorStore straight to their destination, as an item that Orbax can read.

Each host writes an OCDBT database of its own, which packs many chunks into a few large files. One host then writes an
index that refers to all of them. A database's manifest stays in memory, since TensorStore rewrites it at every commit,
and Cloud Storage allows one write a second to an object.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import tensorstore

from maxdeck.engine.checkpoints.manager.shards import Shard
from maxdeck.engine.checkpoints.reader import Shape
from maxdeck.engine.formats.orbax import MANIFEST_FILE, ZARR3_HEADER, zarr_header
from maxdeck.engine.storage import tensorstores

CHUNK_BYTES = 32 * 2**20
_FILE_BYTES = (4 * 2**20, 256 * 2**20)  # The least and the most.
_CONFIG = {"manifest_kind": "single", "max_inline_value_bytes": 1024}  # The headers then arrive with the index.
Headers = Mapping[str, dict[str, Any]]  # The Zarr metadata of each array, by key.


def array_header(array: jax.Array, *, is_stacked: bool) -> dict[str, Any]:
    """Returns an array's Zarr metadata."""
    return zarr_header(array.shape, str(array.dtype), chunk_shape(array, is_stacked=is_stacked))


def chunk_shape(array: jax.Array, *, is_stacked: bool) -> Shape:
    """Returns a shape that divides the array's shards, so that no two hosts write to one chunk.

    No chunk spans two layers, so that one layer can be read alone. A large chunk is halved along its first even axis,
    which keeps it contiguous in memory, so that TensorStore need not copy it.
    """
    shape = [max(size, 1) for size in array.sharding.shard_shape(array.shape)]
    if is_stacked:
        shape[0] = 1
    for axis in range(len(shape)):
        while shape[axis] % 2 == 0 and math.prod(shape) * array.dtype.itemsize > CHUNK_BYTES:
            shape[axis] //= 2
    return tuple(shape)


class HostDatabase:
    """Writes one host's shards into an item's folder. `batch_bytes` is the size of a typical call of `write`."""

    def __init__(self, item: Path, host: int, headers: Headers, batch_bytes: int) -> None:
        self._headers = headers
        self._context = tensorstores.new_context()
        self._name = _database_name(host)
        # Each file is one upload, so a batch should have enough of them to use every connection.
        file_bytes = min(max(batch_bytes // tensorstores.CONCURRENT_REQUESTS, _FILE_BYTES[0]), _FILE_BYTES[1])
        self._spec = _database_spec(item, self._name) | {"target_data_file_size": file_bytes}

    def write(self, shards: list[Shard]) -> None:
        """Writes shards that are on the host, and returns when they are stored."""
        with _failures_as_os_errors():
            transaction = tensorstore.Transaction(atomic=True)
            arrays = {key: self._open(key, transaction) for key in {shard.key for shard in shards}}
            copies = [
                arrays[key].result()[region].write(values, can_reference_source_data_indefinitely=True)
                for key, region, values in shards
            ]
            for copy in copies:
                copy.result()
            transaction.commit_sync()

    def manifest(self) -> bytes:
        """Returns the database's manifest, which is empty if nothing was written."""
        return _manifests(self._context).read(self._name + MANIFEST_FILE).result().value

    def _open(self, key: str, transaction: tensorstore.Transaction) -> tensorstore.Future:
        spec = {
            "driver": "zarr3",
            "kvstore": self._spec | {"path": f"{key}/"},
            "metadata": self._headers[key],
            "store_data_equal_to_fill_value": True,  # So a reader can tell a lost chunk from one of zeros.
        }
        return tensorstore.open(spec, open=True, assume_metadata=True, context=self._context, transaction=transaction)


def write_index(item: Path, headers: Headers, manifests: Mapping[int, bytes]) -> bytes:
    """Writes the database that has the headers and refers to every host's chunks. Returns its manifest."""
    context = tensorstores.new_context()
    memory = _manifests(context)
    with _failures_as_os_errors():
        opened = []
        for host, manifest in manifests.items():
            memory[_database_name(host) + MANIFEST_FILE] = manifest
            opened.append(tensorstore.KvStore.open(_database_spec(item, _database_name(host)), context=context))
        transaction = tensorstore.Transaction(atomic=True)
        index = tensorstore.KvStore.open(_database_spec(item, ""), context=context).result()
        index = index.with_transaction(transaction)
        for copy in [database.result().experimental_copy_range_to(index) for database in opened]:
            copy.result()
        for key, header in headers.items():
            index.write(f"{key}/{ZARR3_HEADER}", json.dumps(header))
        transaction.commit_sync()
    return memory[MANIFEST_FILE]


def require_writable(folder: Path, name: str) -> None:
    """Writes, reads and deletes a small file with TensorStore, which finds its credentials by itself."""
    with _failures_as_os_errors():
        files = tensorstore.KvStore.open(tensorstores.folder_spec(folder), context=tensorstores.new_context()).result()
        files[name] = b"?"
        files.read(name).result()
        del files[name]


def _database_name(host: int) -> str:
    return f"ocdbt.process_{host}/"


def _database_spec(item: Path, name: str) -> dict[str, Any]:
    files = tensorstores.folder_spec(item)
    return {
        "driver": "ocdbt",
        "base": files | {"path": files["path"] + name},
        "manifest": {"driver": "memory", "path": name},
        "config": _CONFIG,
        "cache_pool": tensorstores.READ_CACHE,
    }


def _manifests(context: tensorstore.Context) -> tensorstore.KvStore:
    return tensorstore.KvStore.open({"driver": "memory"}, context=context).result()


@contextmanager
def _failures_as_os_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise OSError(tensorstores.cause(error)) from error
