"""Defines the reader protocol of every stored format, and how a tensor is cut into blocks. It needs no JAX."""

import itertools
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

import ml_dtypes  # noqa: F401 (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

Shape = tuple[int, ...]
Slices = tuple[slice, ...]
FLOATS = ("float64", "float32", "float16", "bfloat16")
BLOCK_ELEMENTS = 2**23  # What streams through memory at a time.
# A layer's or an expert's index. It starts with the digit, which makes the search several times faster.
_NUMBER = re.compile(r"([0-9](?:(?<=\..)(?<!opt_state\..)|(?<=layers_.)|(?<=layer_.))[0-9]*)(?=\.|$)")
_split = lru_cache(2**18)(_NUMBER.split)


class TensorInfo(NamedTuple):
    """Holds a tensor's shape and the name of its NumPy dtype."""

    shape: Shape
    dtype: str

    @property
    def bytes(self) -> int:
        """Returns the tensor's size in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Reader(Protocol):
    """Gives access to named tensors, one slice at a time."""

    def list(self) -> Mapping[str, TensorInfo]:
        """Returns the shape and dtype of each tensor, by name, without reading any values."""

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor. It costs only the bytes asked for, so that a host reads just its own shards.

        Values that had to be computed come in float32, whatever type is listed, and so are rounded only once.
        """


def bounded(slices: Slices, shape: Shape) -> Slices:
    """Returns the slices with an explicit start and stop for every axis of the shape."""
    spans = itertools.zip_longest(slices, shape, fillvalue=slice(None))
    return tuple(slice(*span.indices(size)[:2]) for span, size in spans)  # type: ignore[arg-type]


def extent(region: Slices) -> Shape:
    """Returns the shape of a region whose slices are bounded."""
    return tuple(span.stop - span.start for span in region)


def block_shape(shape: Shape, limit: int | None = None) -> Shape:
    """Returns the shape of even blocks of at most `limit` elements, each contiguous in C order."""
    limit = limit or BLOCK_ELEMENTS
    for axis, size in enumerate(shape):
        if (inner := math.prod(shape[axis + 1 :])) <= limit:
            pieces = max(1, -(-size // (limit // max(inner, 1))))
            return (*[1] * axis, -(-size // pieces), *shape[axis + 1 :])
    return ()


def cells(region: Slices, cell: Shape) -> Iterator[Slices]:
    """Yields the parts of a region that fall in each cell of a grid, in C order."""
    return itertools.product(
        *(
            [slice(max(at, span.start), min(at + n, span.stop)) for at in range(span.start // n * n, span.stop, n)]
            for span, n in zip(region, (max(n, 1) for n in cell), strict=True)
        )
    )


def blocks(shape: Shape) -> Iterator[Slices]:
    """Yields the slices of each block of a tensor, in C order."""
    return cells(bounded((), shape), block_shape(shape))


def pattern(name: str) -> str:
    """Returns a name with `*` for the index of each layer and expert."""
    return "*".join(_split(name)[::2])


def indices(name: str) -> tuple[int, ...]:
    """Returns the layer and expert indices in a name."""
    return tuple(map(int, _split(name)[1::2]))


def natural_sort_key(name: str) -> str:
    """Returns a sort key that puts layer 2 before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(8), name)


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Sorts names by kind of tensor and then by layer, so that a scanned array is unpacked only once."""
    return sorted(names, key=lambda name: (pattern(name), indices(name)))


def as_contiguous(block: np.ndarray, dtype: str) -> np.ndarray:
    """Returns a block in C order and in this dtype. A transposed view is copied by tiles that stay in the cache."""
    axes = [axis for axis in range(block.ndim) if block.shape[axis] > 1]
    fastest = min(axes, key=lambda axis: abs(block.strides[axis]), default=0)
    if block.size < 2**16 or block.shape[fastest] < 16 or fastest == axes[-1]:
        return block.astype(dtype, order="C", copy=False)
    result = np.empty(block.shape, dtype)
    source = np.moveaxis(block, fastest, -1)
    target = np.moveaxis(result, fastest, -1)
    tile = (*block_shape(source.shape[:-1], 256), min(512, source.shape[-1]))
    buffer = np.empty((*tile[:-1], tile[-1] + 8), dtype)
    bits = f"u{result.itemsize}"
    for region in cells(bounded((), source.shape), tile):
        held = buffer[tuple(map(slice, extent(region)))]
        held[...] = source[region]
        target[region].view(bits)[...] = held.view(bits)
    return result


class InMemoryReader:
    """Presents a dict of NumPy arrays as a reader."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._tensors = {name: TensorInfo(x.shape, x.dtype.name) for name, x in arrays.items()}

    def list(self) -> dict[str, TensorInfo]:
        """Returns each array's shape and dtype."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Returns a view of a slice of an array."""
        return self._arrays[name][slices or ...]


class LockedReader:
    """Lets several threads use a reader that serves one at a time."""

    def __init__(self, reader: Reader) -> None:
        self.list = reader.list
        self._reader = reader
        self._lock = threading.Lock()

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice once no other thread is reading."""
        with self._lock:
            return self._reader.read(name, slices)


class CombinedReader:
    """Reads the tensors of several readers. Where two have the same name, the later one's is used."""

    def __init__(self, *readers: Reader) -> None:
        self._sources = {name: reader for reader in readers for name in reader.list()}
        self._tensors = {name: reader.list()[name] for name, reader in self._sources.items()}

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors of all the readers."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor from the last reader that has it."""
        return self._sources[name].read(name, slices)
