"""Reads slices of Orbax's arrays, decoding each stored chunk once however the reads cut across it.

A chunk is compressed whole, and in MaxText's scanned arrays it spans all the layers. So a chunk of which only a part is
wanted is unpacked for later reads: into memory if its array is small, and otherwise into a scratch folder.
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorstore

from maxdeck.engine.checkpoints.reader import Shape, Slices, block_shape, bounded, cells, extent
from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.formats.orbax import OrbaxItem
from maxdeck.engine.storage.files import cache_folder, scratch_folder

STREAMING_MEMORY = 2**27
_KEPT_ARRAYS = 2  # A tensor of an external format may join two of maxdeck's.
_TILE_ELEMENTS = 2**19


@dataclass
class _Unpacked:
    store: Any
    folder: tempfile.TemporaryDirectory[str] | None = None
    chunks: set[str] = field(default_factory=set)


class ChunkReader:
    """Reads slices of stored arrays. An array of up to `memory` bytes is unpacked in memory."""

    def __init__(self, memory: int = STREAMING_MEMORY) -> None:
        self._memory = memory
        self._opened: dict[tuple[OrbaxItem, str], Any] = {}
        self._unpacked: dict[object, _Unpacked] = {}

    def read(self, item: OrbaxItem, key: str, slices: Slices = (), axis: int = 0, layer: int | None = None) -> Any:
        """Reads a slice of an array. With `layer`, the slices apply to that index along `axis`."""
        try:
            if (item, key) not in self._opened:
                self._opened[item, key] = item.open_arrays([key])[key]
            array = self._opened[item, key]
            if layer is None:
                return self._read(array, (item, key), bounded(slices, array.shape))
            if _chunk_shape(array)[axis] == 1:
                array = array[tensorstore.d[axis][layer]]
                return self._read(array, (item, key, layer), bounded(slices, array.shape))
            region = bounded(slices, array.shape[:axis] + array.shape[axis + 1 :])
            with_layer = (*region[:axis], slice(layer, layer + 1), *region[axis:])
            return self._read(array, (item, key), with_layer, axis).squeeze(axis)
        except ValueError as error:
            raise item.failure(key, error) from error

    def _read(self, array: Any, identity: object, region: Slices, layer_axis: int | None = None) -> np.ndarray:
        grid = _chunk_shape(array)
        spans = zip(region, grid, array.shape, strict=True)
        cover = tuple(slice(span.start // n * n, min(-(-span.stop // n) * n, size)) for span, n, size in spans)
        if cover == region and identity not in self._unpacked:
            return array[region].read().result()
        if identity not in self._unpacked:
            while len(self._unpacked) >= _KEPT_ARRAYS:
                if folder := self._unpacked.pop(next(iter(self._unpacked))).folder:
                    folder.cleanup()
            self._unpacked[identity] = self._allocate(array, _tile(grid, layer_axis))
        unpacked = self._unpacked[identity] = self._unpacked.pop(identity)  # The last used is the last dropped.
        chunks = [chunk for chunk in cells(cover, grid) if str(chunk) not in unpacked.chunks]
        if unpacked.folder:
            for chunk in chunks:
                _spill(array, chunk, unpacked, _tile(grid, layer_axis))
        else:
            for copy in [unpacked.store[chunk].write(array[chunk]) for chunk in chunks]:
                copy.result()
        unpacked.chunks.update(map(str, chunks))
        return unpacked.store[region].read().result()

    def _allocate(self, array: Any, tile: Shape) -> _Unpacked:
        dtype = array.dtype.numpy_dtype
        if array.size * dtype.itemsize <= self._memory:
            return _Unpacked(tensorstore.array(np.empty(array.shape, dtype), copy=False, write=True))
        try:
            folder = scratch_folder()
            spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder.name}/"}}
            spec |= {"context": {"file_io_sync": False}, "metadata": {"codecs": [{"name": "bytes"}]}}
            layout = tensorstore.ChunkLayout(chunk_shape=tile)
            return _Unpacked(
                tensorstore.open(spec, create=True, dtype=dtype, shape=array.shape, chunk_layout=layout).result(),
                folder,
            )
        except (OSError, ValueError) as error:
            raise _unpack_error(error) from error


def _chunk_shape(array: Any) -> Shape:
    return array.chunk_layout.read_chunk.shape or ()  # A scalar has none.


def _tile(chunk: Shape, layer_axis: int | None) -> Shape:
    """Returns a roughly square tile shape, so that rows and columns are both cheap to read."""
    tile = [1 if axis == layer_axis else size for axis, size in enumerate(chunk)]
    while math.prod(tile) > _TILE_ELEMENTS:
        longest = tile.index(max(tile))
        tile[longest] = -(-tile[longest] // 2)
    return tuple(tile)


def _spill(array: Any, chunk: Slices, unpacked: _Unpacked, tile: Shape) -> None:
    """Copies a chunk to the scratch folder by blocks, from a cache. A plain read would hold a second copy of it."""
    cache_bytes = 2 * math.prod(extent(chunk)) * array.dtype.numpy_dtype.itemsize + 2**20
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    cached = tensorstore.open(array.spec(), context=context, read=True).result()
    tiles = block_shape(tuple(-(-size // n) for size, n in zip(extent(chunk), tile, strict=True)), 16)
    for region in cells(chunk, tuple(count * n for count, n in zip(tiles, tile, strict=True))):
        block = cached[region].read().result()
        try:
            unpacked.store[region].write(block).result()
        except ValueError as error:
            raise _unpack_error(error) from error


def _unpack_error(error: Exception) -> JobError:
    return JobError(
        f"Cannot unpack an array in {cache_folder()}: {first_line(error, 120)}. "
        "Free some space there, or point XDG_CACHE_HOME at a larger disk."
    )


def whole_chunks(item: OrbaxItem, key: str) -> Iterator[np.ndarray]:
    """Yields every value of an array, one stored chunk at a time, which is the cheapest order."""
    try:
        array = item.open_arrays([key])[key]
        for chunk in cells(bounded((), array.shape), _chunk_shape(array)):
            yield array[chunk].read().result()
    except ValueError as error:
        raise item.failure(key, error) from error
