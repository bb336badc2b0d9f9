"""Restores sharded arrays from a checkpoint. A change of mesh or of scan only changes the slices read.

TensorStore reads many arrays at once, and keeps reading while the first ones move to the devices and are verified.
Where several hosts hold the same shard, each reads a part of it, and the devices add the parts up.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from maxdeck.engine.checkpoints.batching import batched_by_size, started_ahead
from maxdeck.engine.checkpoints.native import ConcurrentReader, GroupReader
from maxdeck.engine.checkpoints.opening import require_fit
from maxdeck.engine.checkpoints.reader import Shape, Slices, bounded, cells, extent
from maxdeck.engine.checkpoints.shared_loading import read_shared
from maxdeck.engine.errors import DamagedCheckpointError
from maxdeck.engine.formats.native import Checkpoint
from maxdeck.engine.layers.state import Arrays, ArraySpec, canonical_shapes
from maxdeck.engine.parallel import hosts
from maxdeck.kernels.checksum import checksums

Specs = Mapping[str, ArraySpec]
Finish = Callable[[Array, ArraySpec], Array]  # Applied to each array as it arrives, to save memory.
_Wanted = Sequence[tuple[GroupReader, Specs]]
_StoredArrays = Iterator[tuple[GroupReader, str, Array]]
# These two are for each device.
BATCH_BYTES = 2**26
AHEAD_BYTES = 2**29
SHARED_SHARD_BYTES = 2**20  # Every host reads a smaller shard for itself, which costs less than compiling a collective.


def unchanged(array: Array, spec: ArraySpec) -> Array:
    """Returns the array as it is. It is the default `Finish`."""
    return array


def stored_among(specs: Specs, stored: Container[str]) -> Specs:
    """Returns the specs of the arrays whose canonical names are in `stored`."""
    return {name: spec for name, spec in specs.items() if spec.canonical_names[0] in stored}


def restore_groups(
    checkpoint: Checkpoint,
    groups: Mapping[str, Specs],
    finish: Finish = unchanged,
    only: Container[str] | None = None,
) -> dict[str, Arrays]:
    """Restores the weights and optimizer slots that `groups` names, verifying checksums on the devices.

    All of a group's specs must fit, even if `only` some are read.
    """
    wanted = []
    for group, specs in groups.items():
        reader = GroupReader(checkpoint, group)
        stored = stored_among(specs, require_fit(reader, canonical_shapes(specs), checkpoint.folder))
        wanted.append((reader, {name: spec for name, spec in stored.items() if only is None or name in only}))
    # `convert` stores whole rows, of which every host of a mesh that shards the columns would download all.
    is_by_rows = hosts.count() > 1 and not checkpoint.item.is_ocdbt
    arrays: dict[str, Arrays] = {group: {} for group in groups}
    for reader, name, array in _read_by_rows(wanted) if is_by_rows else _read_by_shards(wanted, checkpoint.folder):
        spec = groups[reader.group][name]
        sums = hosts.to_host(checksums(array, stacked=spec.is_stacked)).tolist()
        for canonical, found in zip(spec.canonical_names, sums, strict=True):
            reader.check(canonical, found)
        arrays[reader.group][name] = finish(array.astype(spec.struct.dtype), spec)
    return arrays


def _read_by_rows(wanted: _Wanted) -> _StoredArrays:
    """Yields each array in its stored dtype. Each host reads a share of its rows, and the devices reshard them."""
    for reader, specs in wanted:
        as_stored = {
            name: replace(spec, struct=spec.struct.update(dtype=reader.list()[spec.canonical_names[0]].dtype))
            for name, spec in specs.items()
        }
        tensors = ConcurrentReader(reader, canonical_shapes(specs))
        for name, array in read_shared(tensors, as_stored, {}, str(reader.folder)):
            yield reader, name, array


def _read_by_shards(wanted: _Wanted, folder: Path) -> _StoredArrays:
    """Yields each array in its stored dtype. Each host reads the chunks that its own shards overlap."""
    # Only the host that reads a bad chunk sees it, and all must fall back to the same checkpoint.
    together = partial(hosts.failing_together, DamagedCheckpointError, partial(DamagedCheckpointError, folder))
    with together():
        stores = {reader: reader.open_tensors(canonical_shapes(specs)) for reader, specs in wanted}

    def start(arrays: list[tuple[GroupReader, str, ArraySpec]]) -> deque[_ArrayRead]:
        with tensorstore.Batch() as batch:  # A chunk that several shards need is then read once.
            return deque(_ArrayRead(reader, name, spec, stores[reader], batch) for reader, name, spec in arrays)

    arrays = ((reader, name, spec) for reader, specs in wanted for name, spec in specs.items())
    batches = batched_by_size(arrays, lambda array: _shard_bytes(array[2]), BATCH_BYTES)
    started = started_ahead(map(start, batches), lambda reads: sum(_shard_bytes(x.spec) for x in reads), AHEAD_BYTES)
    for reads in started:
        with together():
            for read in reads:
                read.wait()
        while reads:
            read = reads.popleft()
            yield read.reader, read.name, read.to_devices()


class _ArrayRead:
    """Reads this host's part of one array into host memory, in the background."""

    def __init__(
        self, reader: GroupReader, name: str, spec: ArraySpec, stores: Mapping[str, Any], batch: tensorstore.Batch
    ) -> None:
        self.reader = reader
        self.name = name
        self.spec = spec
        self._sharding = _sharding(spec)
        self._replica_axes = _axes_that_share_reads(spec)
        replicas = math.prod(self._sharding.mesh.shape[axis] for axis in self._replica_axes)
        # The parts form an array with a leading axis for the replicas, in which what a replica does not read is zero.
        self._parts_shape = (replicas, *spec.struct.shape)
        self._parts_sharding = NamedSharding(
            self._sharding.mesh, PartitionSpec(self._replica_axes, *self._sharding.spec)
        )
        self._buffers: dict[str, np.ndarray] = {}
        self._copies = []
        dtype = reader.list()[spec.canonical_names[0]].dtype
        indices: Iterable[Any] = self._parts_sharding.addressable_devices_indices_map(self._parts_shape).values()
        for replica, *region in {str(index): bounded(index, self._parts_shape) for index in indices}.values():
            buffer = self._buffers[str((replica, *region))] = _aligned_zeros(extent(tuple(region)), dtype)
            chunks = _chunks(stores, spec, tuple(region), buffer)
            for target, source in itertools.islice(chunks, replica.start, None, replicas):
                self._copies.append(target.write(source, batch=batch))

    def wait(self) -> None:
        """Waits until the part is in host memory, or raises an error that says whether the checkpoint is damaged."""
        try:
            for copy in self._copies:
                copy.result()
        except ValueError as error:
            raise self.reader.failure(self.spec.canonical_names[0], error) from error

    def to_devices(self) -> Array:
        """Returns the whole array, in its stored dtype. Every host must call it."""
        if not self._replica_axes:
            shape = self.spec.struct.shape
            return jax.make_array_from_callback(shape, self._sharding, partial(self._shard, slice(None)))
        parts = jax.make_array_from_callback(self._parts_shape, self._parts_sharding, self._part)
        return jax.jit(_sum_of_parts, out_shardings=self._sharding)(parts)

    def _part(self, index: Any) -> np.ndarray:
        return self._shard(index[0], index[1:])[None]

    def _shard(self, replica: slice, index: Any) -> np.ndarray:
        return self._buffers[str(bounded((replica, *index), self._parts_shape))]


def _chunks(
    stores: Mapping[str, Any], spec: ArraySpec, region: Slices, buffer: np.ndarray
) -> Iterator[tuple[Any, Any]]:
    """Yields, for each stored chunk that a shard overlaps, the overlap in the shard's buffer and in the store."""
    target = tensorstore.array(buffer, copy=False, write=True).translate_to[tuple(span.start for span in region)]
    if spec.is_stacked:
        layers = [(target[n], spec.canonical_names[n]) for n in range(region[0].start, region[0].stop)]
    else:
        layers = [(target, spec.canonical_names[0])]
    for layer, name in layers:
        store = stores[name]
        for cell in cells(region[spec.is_stacked :], store.chunk_layout.read_chunk.shape or ()):
            yield layer[cell], store[cell]


def _aligned_zeros(shape: Shape, dtype: str) -> np.ndarray:
    """Returns zeros at a 64-byte boundary, which JAX's CPU devices use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _sum_of_parts(parts: Array) -> Array:
    """Sums over the first axis as integers, which keeps every bit. A float sum would turn -0 into 0."""
    bits = lax.bitcast_convert_type(parts, jnp.dtype(f"uint{8 * parts.dtype.itemsize}"))
    return lax.bitcast_convert_type(bits.sum(0, dtype=bits.dtype), parts.dtype)


def _axes_that_share_reads(spec: ArraySpec) -> tuple[str, ...]:
    """Returns the mesh axes along which an array is replicated, if sharing its reads along them saves traffic."""
    sharding = _sharding(spec)
    used = set(jax.tree.leaves(tuple(sharding.spec)))
    axes = tuple(axis for axis, size in sharding.mesh.shape.items() if size > 1 and axis not in used)
    return axes if hosts.count() > 1 and _shard_bytes(spec) >= SHARED_SHARD_BYTES else ()


def _shard_bytes(spec: ArraySpec) -> int:
    return math.prod(_sharding(spec).shard_shape(spec.struct.shape)) * spec.struct.dtype.itemsize


def _sharding(spec: ArraySpec) -> NamedSharding:
    sharding = spec.struct.sharding
    assert isinstance(sharding, NamedSharding)
    return sharding
