"""Writes an Orbax item block by block as plain Zarr 3. One file per chunk needs little memory and suits a bucket."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.native import block_checksum
from maxdeck.engine.checkpoints.reader import Reader, Shape, Slices, block_shape, blocks
from maxdeck.engine.checkpoints.streaming import Advance, as_stored, in_threads, raw
from maxdeck.engine.checkpoints.translated import common_dtype
from maxdeck.engine.formats.orbax import METADATA_FILE, ZARR3_HEADER, TreePath, tree_metadata, zarr_header
from maxdeck.engine.storage.staging import write_file, write_files


class ArrayToWrite(NamedTuple):
    """Describes an array to write: one tensor of a reader or, with `layer_axis`, several stacked along that axis."""

    reader: Reader
    names: Sequence[str]
    layer_axis: int | None = None

    @property
    def layer_shape(self) -> Shape:
        """Returns the shape of each of the tensors."""
        return self.reader.list()[self.names[0]].shape

    @property
    def dtype(self) -> str:
        """Returns a dtype that holds all of the tensors."""
        return common_dtype(self.reader.list()[name].dtype for name in self.names)

    def with_layer(self, values: Sequence[int], layer: int) -> list[int]:
        """Inserts `layer` into a shape or an index at the layer axis, if the array has one."""
        axis = self.layer_axis
        return list(values) if axis is None else [*values[:axis], layer, *values[axis:]]


class WrittenItem(NamedTuple):
    """Holds the file sizes and array checksums of a written item."""

    sizes: dict[str, int]  # Of the chunks' files.
    checksums: Counter[str]  # By key, if they were asked for.


def write_item(
    folder: Path, tree: Mapping[TreePath, ArrayToWrite | None], advance: Advance, *, with_checksums: bool = False
) -> WrittenItem:
    """Writes a tree of arrays as an Orbax item. A None in the tree is kept, as Optax's empty states are."""
    arrays = {".".join(map(str, path)): array for path, array in tree.items() if array}

    def write_chunk(key: str, layer: int, region: Slices, block: np.ndarray) -> tuple[str, str, int, int]:
        array = arrays[key]
        block = as_stored(array.names[layer], block, array.dtype)
        grid = block_shape(array.layer_shape)
        checksum = block_checksum(block, region, array.layer_shape) if with_checksums else 0
        place = array.with_layer([span.start // n for span, n in zip(region, grid, strict=True)], layer)
        file = "/".join([key, "c", *map(str, place)])
        padding = bytes((int(np.prod(grid)) - block.size) * block.itemsize)
        write_file(folder / file, [raw(block), padding])  # Zarr stores a last chunk at the full size.
        advance(block.nbytes)
        return key, file, block.nbytes + len(padding), checksum

    def jobs() -> Iterator[Callable[[], tuple[str, str, int, int]]]:
        for key, array in arrays.items():
            for layer, name in enumerate(array.names):
                for region in blocks(array.layer_shape):
                    yield partial(write_chunk, key, layer, region, array.reader.read(name, region))

    written = WrittenItem({}, Counter())
    for key, file, size, checksum in in_threads(jobs()):
        written.sizes[file] = size
        written.checksums[key] = (written.checksums[key] + checksum) % 2**32
    headers = {f"{key}/{ZARR3_HEADER}": _zarr_header(array) for key, array in arrays.items()}
    write_files(folder, headers)
    write_files(folder, {METADATA_FILE: tree_metadata(tree, is_ocdbt=False)})
    written.sizes.update({name: len(header) for name, header in headers.items()})
    return written


def _zarr_header(array: ArrayToWrite) -> bytes:
    shape = array.with_layer(array.layer_shape, len(array.names))
    return json.dumps(zarr_header(shape, array.dtype, array.with_layer(block_shape(array.layer_shape), 1))).encode()
