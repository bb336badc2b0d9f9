"""Converts names and LoRA factors between maxdeck's layouts and those of a loaded transformers model, which PEFT uses.

A loaded model differs from its checkpoint: transformers renames some tensors as it loads them, and always fuses the
experts. A parameter's layout is derived by applying its weight map to an array of indices.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.reader import Shape, bounded
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.moe.experts import hf_fused_experts
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.weight_maps.link import ConcatenatedLink, Link, Region
from maxdeck.engine.weight_maps.table import Row

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of the name, these rows replace the table's own.
_FUSED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")
_USUAL_AXES = {row.axes for row in hf_fused_experts().rows if isinstance(row, Row)}
# [experts, rows, rank] and [experts, rank, columns], whose product is the update. A plain matrix counts as one expert.
Factors = tuple[np.ndarray, np.ndarray]


def module_name(model_spec: ModelSpec, name: str) -> str:
    """Converts a name in the family's table to its name in the loaded model, or to "" if that has no such tensor."""
    for pattern, replacement in model_spec.family.module_names:
        name = re.sub(pattern, replacement, name)
    return name


def module_links(model_spec: ModelSpec, shapes: Mapping[str, Shape]) -> list[Link | ConcatenatedLink]:
    """Returns the links from all of maxdeck's weights to the parameters of the loaded model."""
    table = model_spec.table("hf")
    candidates = [links[0] for links in table.candidates(shapes) if links[0].theirs.endswith(_FUSED_EXPERTS)]
    # Some checkpoints are transposed as they load. Where a table has both layouts, the usual one is transformers' own.
    fused = {link.ours: link for link in sorted(candidates, key=lambda link: getattr(link, "axes", "") in _USUAL_AXES)}
    in_fused = {name for names in fused for name in names}
    return [*(link for link in table.links(shapes) if in_fused.isdisjoint(link.ours)), *fused.values()]


class ParameterPiece(NamedTuple):
    """Locates a block of one of maxdeck's matrices in a parameter of the transformers model."""

    weight: str
    experts: slice  # One of the weight's experts, or all if the parameter is fused.
    inputs: np.ndarray  # The weight's input index for each of the parameter's inputs.
    outputs: np.ndarray  # The weight's output index for each of `places`.
    places: np.ndarray  # The indices of the parameter's outputs that belong to this piece.
    is_inputs_first: bool  # The parameter is stored as [inputs, outputs].


def matrix_shape(spec: ArraySpec) -> tuple[int, int, int]:
    """Returns the number of experts, inputs and outputs of one layer's weight."""
    inputs, outputs = (math.prod(spec.struct.shape[axis] for axis in axes) for axes in spec.matrix_axes)
    return math.prod(spec.layer_shape) // (inputs * outputs), inputs, outputs


def transposed(factors: Factors) -> Factors:
    """Returns the factors of the transposed update."""
    return factors[1].swapaxes(1, 2), factors[0].swapaxes(1, 2)


def pieces(link: Link | ConcatenatedLink, specs: Mapping[str, ArraySpec]) -> list[ParameterPiece]:
    """Finds a parameter's pieces by applying the link to element indices, for one row and one column."""
    starts = np.cumsum([0, *(math.prod(specs[name].layer_shape) for name in link.ours)])
    is_fused = len(link.their_shape) == 3 and specs[link.ours[0]].is_by_expert

    def indices(name: str, region: Region) -> np.ndarray:
        return starts[link.ours.index(name)] + np.ravel_multi_index(np.ogrid[region], specs[name].layer_shape)

    def located(*region: slice) -> np.ndarray:
        """Returns, for each element: which of the link's weights it is in, and its expert, input and output there."""
        found = link.to_theirs(
            bounded((slice(0, 1), *region) if is_fused else region, link.their_shape), indices
        ).ravel()
        parts = np.searchsorted(starts, found, "right") - 1
        places = np.zeros((3, len(found)), int)
        for part, name in enumerate(link.ours):
            places[:, parts == part] = np.unravel_index(found[parts == part] - starts[part], matrix_shape(specs[name]))
        return np.stack([parts, *places])

    def split(by_input: np.ndarray, by_output: np.ndarray, is_inputs_first: bool) -> Iterator[ParameterPiece]:
        experts = slice(None) if is_fused else slice(by_input[1, 0], by_input[1, 0] + 1)
        # In a grouped projection, each group of outputs reads other inputs.
        for part, first_input in np.unique(by_output[[0, 2]], axis=1).T:
            (places,) = np.nonzero((by_output[0] == part) & (by_output[2] == first_input))
            inputs = by_input[2] - by_input[2, 0] + first_input
            yield ParameterPiece(link.ours[part], experts, inputs, by_output[3, places], places, is_inputs_first)

    is_unscaled = all(part.change.scale == 1 for part in (link.parts if isinstance(link, ConcatenatedLink) else [link]))
    if is_unscaled and (is_fused or len(link.their_shape) == 2):
        row = located(slice(0, 1))
        column = located(slice(None), slice(0, 1))
        for by_input, by_output, is_inputs_first in ((row, column, False), (column, row, True)):
            if not np.ptp(by_input[[0, 1, 3]], axis=1).any():
                return [*split(by_input, by_output, is_inputs_first)]
    raise InputError(
        f"LoRA on {link.theirs} cannot be converted to or from PEFT's format. Merge the adapter: a run with "
        "`maxdeck convert --to hf --merge-lora`, and a PEFT adapter with PEFT's merge_and_unload."
    )


def to_peft_factors(found: list[tuple[ParameterPiece, Factors]], their_shape: tuple[int, ...]) -> Factors:
    """Joins the factors of maxdeck's weights into those of one parameter, whose rank is the sum of theirs."""
    is_inputs_first = found[0][0].is_inputs_first
    lefts = []
    rights = []
    for piece, (a, b) in found:
        right = np.zeros((*b[piece.experts].shape[:2], their_shape[-1 if is_inputs_first else -2]), np.float32)
        right[..., piece.places] = b[piece.experts][..., piece.outputs]
        lefts.append(a[piece.experts][:, piece.inputs])
        rights.append(right)
    factors = np.concatenate(lefts, 2), np.concatenate(rights, 1)
    return factors if is_inputs_first else transposed(factors)


def from_peft_factors(found: list[tuple[ParameterPiece, Factors]], spec: ArraySpec) -> Factors:
    """Gathers the factors of one of maxdeck's weights from those of the parameters that hold its pieces."""
    experts, inputs, outputs = matrix_shape(spec)
    blocks = []
    ranks = np.zeros(experts, int)
    for piece, factors in found:
        a, b = factors if piece.is_inputs_first else transposed(factors)
        # Leaves out the ranks that only change other pieces, as those from `to_peft_factors` do.
        is_used = b[..., piece.places].any((0, 2)) | ~b.any((0, 2))
        start = ranks[piece.experts].max()
        ranks[piece.experts] = start + is_used.sum()
        blocks.append((piece, slice(start, start + is_used.sum()), a[..., is_used], b[:, is_used][..., piece.places]))
    left = np.zeros((experts, inputs, ranks.max()), np.float32)
    right = np.zeros((experts, ranks.max(), outputs), np.float32)
    for piece, span, a, b in blocks:
        left[piece.experts, :, span][:, piece.inputs] = a
        right[piece.experts, span][..., piece.outputs] = b
    return left, right
