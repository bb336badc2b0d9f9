"""Reads the weights and Adam moments of MaxText's checkpoints, by unscanned name and then by canonical name."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from maxdeck.engine.checkpoints.chunks import ChunkReader
from maxdeck.engine.checkpoints.huggingface import RenamedReader
from maxdeck.engine.checkpoints.reader import Reader, Shape, Slices, TensorInfo, bounded
from maxdeck.engine.checkpoints.translated import ImportedReader, Links
from maxdeck.engine.formats.maxtext import LAYER_AXIS, MaxTextModel
from maxdeck.engine.notices import notice
from maxdeck.engine.weight_maps.link import Link
from maxdeck.engine.weight_maps.table import Table

MOMENTS = {"mu": 1, "nu": 2}  # The power of the gradient that each averages.


class UnscannedReader:
    """Reads one group of a MaxText checkpoint as if its layers were not scanned."""

    def __init__(self, model: MaxTextModel, group: str, chunks: ChunkReader) -> None:
        self._places = model.groups[group]
        self._chunks = chunks
        self._tensors = {
            name: TensorInfo(place.shape, place.item.leaves[place.key].dtype) for name, place in self._places.items()
        }

    def list(self) -> dict[str, TensorInfo]:
        """Returns the group's tensors by their unscanned names."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of one layer's tensor."""
        item, key, layer = place = self._places[name]
        if len(layer) < 2:
            return self._chunks.read(item, key, slices, place.axis, layer[0] if layer else None)
        region = bounded(slices, self._tensors[name].shape)
        inner = (*region[:LAYER_AXIS], slice(layer[1], layer[1] + 1), *region[LAYER_AXIS:])
        return self._chunks.read(item, key, inner, LAYER_AXIS, layer[0]).squeeze(LAYER_AXIS)


class _AsLinked:
    """Reads MaxText's tensors as the links expect them: with scale factors multiplied in, and integers as int32.

    `power` is the exponent of the factor. It is 1 for weights, and negative for moments, since a gradient scales
    inversely.
    """

    def __init__(self, stored: Reader, weights: Reader, links: Links, whole: Container[str], power: int) -> None:
        self._stored = stored
        self._weights = weights
        self._power = power
        self._factors = {name: factor for name, factor in factors(links).items() if factor in weights.list()}
        self._whole = {link.theirs for link in links if link.ours[0] in whole}
        self._tensors = {
            name: info._replace(dtype="int32") if name in self._whole else info
            for name, info in stored.list().items()
            if name not in self._factors.values()
        }

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        values = self._stored.read(name, slices)
        if name in self._factors:
            factor = self._weights.read(self._factors[name], slices[:1]).astype(np.float32)
            powers = np.power(factor, self._power, out=np.zeros_like(factor), where=factor != 0)
            return values.astype(np.float32) * powers[:, None]
        return values.astype(np.int32) if name in self._whole else values


def factors(links: Links) -> dict[str, str]:
    """Returns, for each MaxText tensor whose rows have a separate scale factor, the name of that factor."""
    return {link.theirs: link.factor for link in links if isinstance(link, Link) and link.factor}


def updates_done(model: MaxTextModel) -> int | None:
    """Returns the stored step count, if any. Folder names mislead: 8 updates are 7 in pre-training, 8 in SFT."""
    place = model.groups.get("other", {}).get("step")
    return int(ChunkReader().read(place.item, place.key)) if place else None


def links_for(
    table: Table, shapes: Mapping[str, Shape], group: str = "weights", head_factor: float = 1, correction: float = 1
) -> Links:
    """Returns the table's links, adjusted for the weights or for one of Adam's moments.

    The output of MaxText's final norm is `head_factor` times maxdeck's. `correction` divides MaxText's values.
    """

    def fitted(link: Link) -> Link:
        change = link.change
        if link.ours[0].startswith("final_norm."):
            change = replace(change, scale=change.scale * head_factor, offset=change.offset * head_factor)
        change = change.for_moment(MOMENTS[group]) if group in MOMENTS else change
        return replace(link, change=replace(change, scale=change.scale / correction))

    return [
        fitted(x) if isinstance(x, Link) else replace(x, parts=tuple(map(fitted, x.parts))) for x in table.links(shapes)
    ]


def open_group(
    model: MaxTextModel,
    table: Table,
    shapes: Mapping[str, Shape],
    chunks: ChunkReader,
    group: str = "weights",
    buffers: Container[str] = (),
    whole_numbers: Container[str] = (),
) -> ImportedReader:
    """Opens the weights or one moment by canonical name. `buffers` get no moments, even if MaxText keeps some."""
    # MaxText may divide a tied head's logits by the root of the width. Here the last norm takes that factor.
    divisions = int(model.normalizes_logits) - int(table.settings.get("normalize_embedding_logits", False))
    head_factor = 1.0 if "unembed.table" in shapes else math.sqrt(shapes["embed.table"][1]) ** divisions
    correction = 1.0
    if group in MOMENTS and model.has_corrected_moments:
        correction = 1 - model.adam_decays[MOMENTS[group] - 1] ** (updates_done(model) or 1)
    links = links_for(table, shapes, group, head_factor, correction)
    weights = UnscannedReader(model, "weights", chunks)
    power = -MOMENTS.get(group, -1)
    stored: Reader = _AsLinked(UnscannedReader(model, group, chunks), weights, links, whole_numbers, power)
    if group in MOMENTS:
        unused = {link.theirs for link in links if link.ours[0] in buffers}
        stored = RenamedReader(stored, {name: name for name in stored.list() if name not in unused})
        links = [link for link in links if link.theirs not in unused]
        shapes = {name: shape for name, shape in shapes.items() if name not in buffers}
    ignored = sum(map(table.ignores, stored.list())) if group == "weights" else 0
    if ignored:
        notice(f"{model.name} is multimodal, or has MTP layers. {ignored} tensors for that are not used.")
    return ImportedReader(stored, table, links, shapes, model.name, whole_numbers)
