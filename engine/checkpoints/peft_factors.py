"""An adapter's factors, between our projections and the modules that PEFT adapts, by the family's table.

One of theirs may hold several of ours, or one expert's part of one, with its rows and columns in any order.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.reader import bounded
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.link import Box, Link, SideBySide
from maxdeck.engine.layers.state import ArraySpec

Factors = tuple[np.ndarray, np.ndarray]  # [inputs, rank] and [rank, outputs].


class Piece(NamedTuple):
    """Where one of our matrices lies in one of theirs."""

    projection: str
    expert: int
    inputs: np.ndarray  # Ours, for each of theirs.
    outputs: np.ndarray  # Ours, for each of `places`.
    places: np.ndarray  # Some of their outputs.
    is_transposed: bool  # They store it as [inputs, outputs].


def matrix_shape(spec: ArraySpec) -> tuple[int, int, int]:
    """Experts, inputs and outputs, of one layer."""
    inputs, outputs = (math.prod(spec.struct.shape[axis] for axis in axes) for axes in spec.matrix_axes)
    return math.prod(spec.layer_shape) // (inputs * outputs), inputs, outputs


def pieces(link: Link | SideBySide, specs: Mapping[str, ArraySpec]) -> Iterator[Piece]:
    """Found by sending our elements' numbers through the link, for one row and one column. Names are canonical."""
    starts = np.cumsum([0, *(math.prod(specs[name].layer_shape) for name in link.ours)])

    def numbers(name: str, box: Box) -> np.ndarray:
        return starts[link.ours.index(name)] + np.ravel_multi_index(np.ogrid[box], specs[name].layer_shape)

    def located(box: Box) -> np.ndarray:
        """For each element: which of ours it is in, and its expert, input and output there."""
        found = link.to_theirs(bounded(box, link.their_shape), numbers).ravel()
        parts, places = np.searchsorted(starts, found, "right") - 1, np.zeros((3, len(found)), int)
        for part, name in enumerate(link.ours):
            places[:, parts == part] = np.unravel_index(found[parts == part] - starts[part], matrix_shape(specs[name]))
        return np.stack([parts, *places])

    is_plain = all(part.change.scale == 1 for part in (link.parts if isinstance(link, SideBySide) else [link]))
    row, column = (located(box) for box in ((slice(0, 1),), (slice(None), slice(0, 1)))) if is_plain else (None, None)
    if len(link.their_shape) == 2 and row is not None and column is not None:
        for by_input, by_output, is_transposed in ((row, column, False), (column, row, True)):
            if not np.ptp(by_input[[0, 1, 3]], axis=1).any() and not np.ptp(by_output[1:3], axis=1).any():
                for part, name in enumerate(link.ours):
                    (places,) = np.nonzero(by_output[0] == part)
                    projection, expert = name.removesuffix(".kernel"), int(by_input[1, 0])
                    yield Piece(projection, expert, by_input[2], by_output[3, places], places, is_transposed)
                return
    raise InputError(
        f"PEFT has no plain adapter for {link.theirs}. Merge this one (convert --to hf --merge-lora), "
        "or train one whose lora_module_path leaves that out."
    )


def joined(found: list[tuple[Piece, Factors]], outputs: int) -> Factors:
    """Theirs. Its rank is the sum of the pieces'."""
    wide = [np.zeros((len(b), outputs), b.dtype) for _, (_, b) in found]
    for whole, (piece, (_, b)) in zip(wide, found, strict=True):
        whole[:, piece.places] = b[:, piece.outputs]
    return np.concatenate([a[piece.inputs] for piece, (a, _) in found], 1), np.concatenate(wide)


def taken(piece: Piece, theirs: Factors) -> Factors:
    """Ours, without the ranks that `joined` gave to the other pieces."""
    a, b = theirs[0][np.argsort(piece.inputs)], theirs[1][:, piece.places[np.argsort(piece.outputs)]]
    is_used = b.any(1) | ~theirs[1].any(1)
    return a[:, is_used], b[is_used]
