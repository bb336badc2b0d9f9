"""Reads the arrays of maxdeck's own checkpoints. docs/runs.md describes the format."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.chunks import ChunkReader
from maxdeck.engine.checkpoints.reader import Shape, Slices, TensorInfo, blocks, bounded, extent
from maxdeck.engine.errors import DamagedCheckpointError, InputError
from maxdeck.engine.formats.native import WEIGHTS, Checkpoint

_GOLDEN = 0x9E3779B1
_RAMP = np.arange(2**16, dtype=np.uint32) * np.uint32(_GOLDEN)


def block_checksum(block: np.ndarray, region: Slices, shape: Shape) -> int:
    """Computes `kernels.checksum` on the host for one of a tensor's `blocks`. The results add up mod 2^32."""
    first = sum(span.start * math.prod(shape[axis + 1 :]) for axis, span in enumerate(region))
    bits = block.reshape(-1).view(f"u{block.itemsize}")
    total = 0
    # Small enough to stay in the cache.
    hashes = np.empty_like(_RAMP)
    spare = np.empty_like(_RAMP)
    for start in range(0, len(bits), len(_RAMP)):
        piece = bits[start : start + len(_RAMP)]
        h = hashes[: len(piece)]
        shifted = spare[: len(piece)]
        np.add(_RAMP[: len(piece)], np.uint32((first + start) * _GOLDEN % 2**32), out=h)
        h += piece
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            h ^= np.right_shift(h, shift, out=shifted)
            h *= np.uint32(factor)
        h ^= np.right_shift(h, 16, out=shifted)
        total += int(h.sum(dtype=np.uint32))
    return total % 2**32


class GroupReader:
    """Reads the weights, or one optimizer slot, by canonical name, however the run had them stacked."""

    def __init__(self, checkpoint: Checkpoint, group: str = WEIGHTS, chunks: ChunkReader | None = None) -> None:
        self.folder = checkpoint.folder
        self.group = group
        self.checksums: dict[str, int] = {}
        self._item = checkpoint.item
        self._chunks = chunks or ChunkReader()
        self._tensors: dict[str, TensorInfo] = {}
        self._locations: dict[str, tuple[str, int | None]] = {}
        for array, entry in checkpoint.record["arrays"].get(group, {}).items():
            for index, (name, checksum) in enumerate(entry["checksums"]):
                self.checksums[name] = checksum
                self._tensors[name] = TensorInfo(tuple(entry["layer_shape"]), entry["dtype"])
                self._locations[name] = (f"{group}.{array}", index if entry["stacked"] else None)

    def list(self) -> dict[str, TensorInfo]:
        """Returns the group's tensors by canonical name."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of one layer's tensor, without verifying it."""
        array, layer = self._locations[name]
        return self._chunks.read(self._item, array, slices, layer=layer)

    def open_tensors(self, names: Collection[str], *, caches_chunks: bool = False) -> dict[str, Any]:
        """Returns a TensorStore view of each named tensor, for a caller that makes many reads at once."""
        arrays = self._item.open_arrays({self._locations[name][0] for name in names}, caches_chunks=caches_chunks)
        places = {name: self._locations[name] for name in names}
        return {name: arrays[key] if layer is None else arrays[key][layer] for name, (key, layer) in places.items()}

    def failure(self, name: str, error: Exception) -> InputError:
        """Converts an error from reading one of those views to one for the user."""
        return self._item.failure(self._locations[name][0], error)

    def check(self, name: str, checksum: int) -> None:
        """Raises unless a tensor's checksum is the recorded one. Orbax's files have no checksum of values."""
        if checksum % 2**32 != self.checksums[name]:
            raise DamagedCheckpointError(self.folder, f"{self.group}.{name} fails its checksum")


class ConcurrentReader:
    """Reads some of a group's tensors from many threads at once, which `ChunkReader` does not allow."""

    def __init__(self, group: GroupReader, names: Collection[str]) -> None:
        self.list = group.list
        self._group = group
        self._stores = group.open_tensors(names, caches_chunks=True)

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of one layer's tensor, without verifying it."""
        try:
            return self._stores[name][slices or ...].read().result()
        except ValueError as error:
            raise self._group.failure(name, error) from error


class CheckedReader(GroupReader):
    """Checks each tensor on the host when it is first read. A job does that on its devices instead."""

    def __init__(self, checkpoint: Checkpoint, group: str = WEIGHTS, chunks: ChunkReader | None = None) -> None:
        super().__init__(checkpoint, group, chunks)
        self._checked: set[str] = set()

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor, verifying the whole tensor the first time."""
        read = super().read
        shape = self._tensors[name].shape
        block = read(name, slices)
        region = bounded(slices, shape)
        if name not in self._checked:
            parts = (
                [(block, region)] if extent(region) == shape else ((read(name, part), part) for part in blocks(shape))
            )
            self.check(name, sum(block_checksum(values, part, shape) for values, part in parts))
            self._checked.add(name)
        return block
