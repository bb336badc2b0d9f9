"""Loads arrays so that the hosts read each stored byte once between them, however the mesh shards the arrays.

An array is loaded in slabs. Each host reads its share of a slab's rows, in the order in which the file has them. The
devices all-gather the slab, and each copies the part that falls in its own shard. `loading.read_array` is the
reference.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdeck.engine.checkpoints.batching import started_ahead
from maxdeck.engine.checkpoints.reader import Reader, Shape, Slices, block_shape, bounded, cells, extent
from maxdeck.engine.checkpoints.remote_tensors import REQUESTS_IN_FLIGHT
from maxdeck.engine.checkpoints.translated import FileOrder
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.parallel import hosts
from maxdeck.engine.storage.download_progress import byte_progress

SLAB_BYTES = 512 * 2**20  # What the devices gather at a time.
AHEAD_BYTES = 2**30  # What a host may have read that its devices have not yet taken.
READ_ELEMENTS = 2**21  # What one thread reads at a time.


@dataclass(frozen=True)
class _Group:
    """Holds arrays of one shape that are read together, because one stored tensor fuses them."""

    specs: dict[str, ArraySpec]
    axes: tuple[int, ...]  # The arrays' axes in the file's order.
    row_axes: int  # How many of those number the rows. A row is never cut.

    @property
    def first(self) -> ArraySpec:
        return next(iter(self.specs.values()))

    @cached_property
    def shape(self) -> Shape:
        return tuple(self.first.struct.shape[axis] for axis in self.axes)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[self.row_axes :])

    @cached_property
    def slab_shape(self) -> Shape:
        limit = SLAB_BYTES // (self.first.struct.dtype.itemsize * len(self.specs))
        return block_shape(self.shape, max(limit, self.row_size))

    @property
    def rows_per_device(self) -> int:
        return -(-math.prod(self.slab_shape[: self.row_axes]) // self.first.struct.sharding.mesh.size)

    def in_array_order(self, by_file_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_file_axis[self.axes.index(axis)] for axis in range(len(self.axes)))


@dataclass(frozen=True)
class _Share:
    """Holds this host's rows of one slab of each array in a group, which are complete once `reads` are."""

    group: _Group
    slab: Slices
    rows: dict[str, np.ndarray]
    reads: list[AsyncResult[None]]

    @property
    def bytes(self) -> int:
        return sum(rows.nbytes for rows in self.rows.values())


def read_shared(
    reader: Reader, specs: Mapping[str, ArraySpec], orders: Mapping[str, FileOrder], origin: str
) -> Iterator[tuple[str, Array]]:
    """Yields each array when it is complete. All hosts must call this, and `reader` must allow concurrent reads."""
    total = sum(spec.struct.size * spec.struct.dtype.itemsize for spec in specs.values())
    with ThreadPool(REQUESTS_IN_FLIGHT) as threads, byte_progress(f"Loading {origin}", total) as advance:
        slabs = ((x, slab) for x in _groups(specs, orders) for slab in cells(bounded((), x.shape), x.slab_shape))
        arrays: dict[str, Array] = {}
        shares = (_start_share(reader, group, slab, threads) for group, slab in slabs)
        for share in started_ahead(shares, lambda share: share.bytes, AHEAD_BYTES):
            with hosts.failing_together(InputError, InputError):  # No host enters a collective that another will miss.
                for read in share.reads:
                    read.get()
            for name, spec in share.group.specs.items():
                arrays[name] = _with_slab(arrays[name] if name in arrays else _zero_bits(spec), share, name)
                hosts.wait_for_devices(arrays[name])
                advance(math.prod(extent(share.slab)) * spec.struct.dtype.itemsize)
                if tuple(span.stop for span in share.slab) == share.group.shape:
                    yield name, jax.device_put(_from_bits(arrays.pop(name), spec.struct.dtype), spec.struct.sharding)


def _groups(specs: Mapping[str, ArraySpec], orders: Mapping[str, FileOrder]) -> Iterator[_Group]:
    members = defaultdict[Any, dict[str, ArraySpec]](dict)
    for name, spec in specs.items():
        rank = len(spec.layer_shape)
        order = orders.get(spec.canonical_names[0]) or FileOrder(name, tuple(range(rank)), max(rank - 1, 0))
        members[order, spec.struct.shape, spec.struct.dtype][name] = spec
    for (order, _, _), fused in members.items():
        stacked = next(iter(fused.values())).is_stacked
        yield _Group(fused, (0,) * stacked + tuple(axis + stacked for axis in order.axes), order.row_axes + stacked)


@cache
def _by_host(mesh: Mesh) -> list[Any]:
    """Returns the devices in the order in which they take a slab's rows, so that each host's rows are contiguous."""
    return sorted(mesh.devices.flat, key=lambda device: (device.process_index, device.id))


def _start_share(reader: Reader, group: _Group, slab: Slices, threads: ThreadPool) -> _Share:
    """Starts reading this host's rows of a slab."""
    mesh = group.first.struct.sharding.mesh
    grid = group.shape[: group.row_axes]
    own_rows = len(mesh.local_devices) * group.rows_per_device
    skipped = group.rows_per_device * sum(device.process_index < jax.process_index() for device in _by_host(mesh))
    slab_start = sum(span.start * math.prod(grid[axis + 1 :]) for axis, span in enumerate(slab[: group.row_axes]))
    start = slab_start + skipped
    stop = min(start + own_rows, slab_start + math.prod(extent(slab[: group.row_axes])))
    rows = {name: np.zeros((own_rows, group.row_size), group.first.struct.dtype) for name in group.specs}

    def read(at: int, box: Slices) -> None:
        region = group.in_array_order(bounded(box, group.shape))
        for name, spec in group.specs.items():
            if spec.is_stacked:
                values = reader.read(spec.canonical_names[region[0].start], region[1:])[None]
            else:
                values = reader.read(spec.canonical_names[0], region)
            values = values.transpose(group.axes)
            rows[name][at - start :][: math.prod(extent(box))].reshape(values.shape)[...] = values

    rows_per_read = max(1, min(READ_ELEMENTS, math.prod(group.first.layer_shape)) // group.row_size)
    reads = [threads.apply_async(read, found) for found in _boxes(grid, start, stop, rows_per_read)]
    return _Share(group, slab, rows, reads)


def _boxes(grid: Shape, start: int, stop: int, limit: int) -> Iterator[tuple[int, Slices]]:
    """Cuts a range of a flattened grid into boxes of at most `limit` cells. Yields each with its flat start."""
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    while start < stop:
        room = min(limit, stop - start)
        box = []
        for size, stride in zip(grid, strides, strict=True):
            index = start // stride % size
            count = min(room // stride, size - index) if start % stride == 0 else 0
            box.append(slice(index, index + max(count, 1)))
            if count:
                break
        whole = bounded(tuple(box), grid)
        yield start, whole
        start += math.prod(extent(whole))


def _zero_bits(spec: ArraySpec) -> Array:
    """Returns unsigned integers of the array's width. XLA copies those exactly and in place, unlike 16-bit floats."""
    sharding = NamedSharding(spec.struct.sharding.mesh, spec.struct.sharding.spec)
    return _zeros(spec.struct.shape, f"uint{8 * spec.struct.dtype.itemsize}", sharding)()


@cache
def _zeros(shape: Shape, dtype: str, sharding: NamedSharding) -> Any:
    return jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding)


_from_bits = jax.jit(lax.bitcast_convert_type, static_argnums=1, donate_argnums=0)


def _with_slab(array: Array, share: _Share, name: str) -> Array:
    """Sends this host's rows to its devices, and returns the array with every host's rows written into it."""
    group = share.group
    sharding = group.specs[name].struct.sharding
    mesh = sharding.mesh
    local = [device for device in _by_host(mesh) if device.process_index == jax.process_index()]
    rows = jax.make_array_from_single_device_arrays(
        (mesh.size * group.rows_per_device, group.row_size),
        NamedSharding(mesh, PartitionSpec(mesh.axis_names)),
        jax.device_put(np.split(share.rows[name].view(array.dtype), len(local)), local),
    )
    write = _slab_writer(NamedSharding(mesh, sharding.spec), array.shape, group.slab_shape, group.axes)
    return write(array, rows, np.array(group.in_array_order([span.start for span in share.slab]), np.int32))


@cache
def _slab_writer(sharding: NamedSharding, shape: Shape, slab_shape: Shape, axes: tuple[int, ...]) -> Any:
    """Returns the program that writes a slab into an array in place, given the rows and the slab's start."""
    mesh: Any = sharding.mesh
    shards = sharding.devices_indices_map(shape)
    origins = np.array([[span.start or 0 for span in shards[device]] for device in mesh.devices.flat], np.int32)
    positions = {device: position for position, device in enumerate(mesh.devices.flat)}
    in_row_order = np.array([positions[device] for device in _by_host(mesh)])

    def write(shard: Array, rows: Array, start: Array) -> Array:
        gathered = lax.all_gather(rows, mesh.axis_names)[in_row_order]
        slab = gathered.reshape(-1)[: math.prod(slab_shape)].reshape(slab_shape).transpose(np.argsort(axes))
        return _with_overlap(shard, slab, start - jnp.asarray(origins)[lax.axis_index(mesh.axis_names)], shape)

    in_specs = (sharding.spec, PartitionSpec(mesh.axis_names), PartitionSpec())
    per_device = jax.shard_map(write, mesh=mesh, in_specs=in_specs, out_specs=sharding.spec, check_vma=False)
    return jax.jit(per_device, out_shardings=sharding, donate_argnums=0)


def _with_overlap(shard: Array, slab: Array, offset: Array, shape: Shape) -> Array:
    """Copies into a shard the part of a slab that overlaps it. `offset` is the slab's start, relative to the shard's.

    The overlap's size differs between devices, so this rewrites a window of a fixed size that contains it.
    """
    window = tuple(map(min, shard.shape, slab.shape))
    in_shard = jnp.clip(offset, 0, np.subtract(shard.shape, window))
    wanted = in_shard - offset
    in_slab = jnp.clip(wanted, 0, np.subtract(slab.shape, window))
    values = lax.dynamic_slice(slab, [*in_slab], window)
    overlaps = jnp.ones(window, bool)
    for axis in range(len(shape)):
        if slab.shape[axis] < shape[axis]:
            values = jnp.roll(values, in_slab[axis] - wanted[axis], axis)
            index = wanted[axis] + lax.broadcasted_iota(jnp.int32, window, axis)
            overlaps &= (index >= 0) & (index < slab.shape[axis])
    before = lax.dynamic_slice(shard, [*in_shard], window)
    return lax.dynamic_update_slice(shard, jnp.where(overlaps, values, before), [*in_shard])
