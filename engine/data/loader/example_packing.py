"""Packs a batch of examples, such as preference pairs, into its first microbatches. A step skips the empty ones.

The loader gives one example to a row, as [rows, sides, length]. The packed batch has as many rows, of `sides * length`
tokens, so that it has room even if every sequence is as long as it may be.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.data.loader.batches import Batch, Batches, BatchWithExtras, padding_share, rows_and_known
from maxdeck.engine.data.loader.shared_prefixes import (
    MOST_SEQUENCES,
    RowShape,
    SequenceSize,
    filling_order,
    place_together,
    prefixes_of,
)
from maxdeck.engine.layers.prefixes import Prefixes


class PackedExtras(NamedTuple):
    """Accompanies packed rows, in which each example's sides are adjacent segments."""

    prefixes: Prefixes | None
    values: Any  # [rows, MOST_SEQUENCES / sides, ...]: the examples' own extras, in the order of their segments.


@dataclass(frozen=True)
class ExamplePacker:
    """Packs batches whose extras, if they have any, are one array with an entry for each example."""

    shape: RowShape  # Its number of rows is not used.
    microbatches: int

    def __call__(self, batch: Batch | BatchWithExtras) -> BatchWithExtras:
        examples, values = rows_and_known(batch)
        count, sides, _ = examples.tokens.shape
        shape = self.shape._replace(rows=count)
        numbers = np.flatnonzero(examples.weights.any((1, 2))).tolist()
        order = filling_order(range(count), self.microbatches)
        placements = place_together([_sizes(examples, number) for number in numbers], shape, order)
        packed = Batch(*(np.zeros((count, shape.length), array.dtype) for array in examples))
        slots = (count, MOST_SEQUENCES // sides)
        packed_values = None if values is None else np.zeros((*slots, *values.shape[1:]), values.dtype)
        for number, places in zip(numbers, placements, strict=True):
            for side, (row, segment, indices, shared, _) in enumerate(places):
                for target, source in zip(packed, examples, strict=True):
                    target[row, indices[shared:]] = source[number, side, shared : len(indices)]
                packed.segments[row, indices[shared:]] = segment
            if packed_values is not None:
                packed_values[places[0].row, (places[0].segment - 1) // sides] = values[number]
        prefixes = prefixes_of([each for places in placements for each in places], shape)
        return BatchWithExtras(packed, PackedExtras(prefixes, packed_values))


def _sizes(examples: Batch, number: int) -> list[SequenceSize]:
    """Returns the sizes of an example's sides. Their prefix ends where they differ, or where one has a loss weight."""
    tokens = examples.tokens[number]
    is_common = (tokens == tokens[0]).all(0) & ~examples.weights[number].any(0)
    prefix_length = int(is_common.argmin())
    return [SequenceSize(int(length), prefix_length, number) for length in (examples.segments[number] > 0).sum(1)]


class RepackedBatches:
    """Applies `pack` to each batch, and reports the padding of the result in place of the loader's."""

    def __init__(self, batches: Batches, pack: Callable[[Any], Any]) -> None:
        self._batches = batches
        self._pack = pack
        self._logged: dict[str, float] = {}
        self.restore = batches.restore
        self.close = batches.close

    def __iter__(self) -> Iterator[Any]:
        for batch in map(self._pack, self._batches):
            self._logged = {"padding": padding_share(rows_and_known(batch)[0].segments)}
            yield batch

    def position(self) -> dict[str, Any]:
        """Returns the loader's position."""
        position = self._batches.position()
        return position | {"logged": position["logged"] | self._logged} if "logged" in position else position
