"""Reads MaxText's checkpoints: weights and Adam's moments, by unscanned name and then by ours."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from maxdeck.engine.checkpoints.chunks import ChunkReader
from maxdeck.engine.checkpoints.reader import Shape, Slices, TensorInfo, bounded
from maxdeck.engine.checkpoints.translated import ImportedReader, Links
from maxdeck.engine.layers.link import Link
from maxdeck.engine.layers.table import Table
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.maxtext import LAYER_AXIS, MaxTextModel

MOMENTS = {"mu": 1, "nu": 2}  # The power of the gradient that each averages.


class UnscannedReader:
    def __init__(self, model: MaxTextModel, group: str, chunks: ChunkReader) -> None:
        self._places, self._chunks = model.groups[group], chunks
        self._tensors = {
            name: TensorInfo(place.shape, place.item.leaves[place.key].dtype) for name, place in self._places.items()
        }

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        item, key, layer = self._places[name]
        if len(layer) < 2:
            return self._chunks.read(item, key, slices, LAYER_AXIS, layer[0] if layer else None)
        box = bounded(slices, self._tensors[name].shape)
        inner = (*box[:LAYER_AXIS], slice(layer[1], layer[1] + 1), *box[LAYER_AXIS:])
        return self._chunks.read(item, key, inner, LAYER_AXIS, layer[0]).squeeze(LAYER_AXIS)


def updates_done(model: MaxTextModel) -> int | None:
    """From the state itself: pre-training's folder 7 follows eight updates, and SFT's folder 8 does too."""
    place = model.groups.get("other", {}).get("step")
    return int(ChunkReader().read(place.item, place.key)) if place else None


def links_for(
    table: Table, shapes: Mapping[str, Shape], group: str = "weights", head_factor: float = 1, correction: float = 1
) -> Links:
    """`head_factor` is how many times larger than ours their last norm's output is. `correction` divides theirs."""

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
    model: MaxTextModel, table: Table, shapes: Mapping[str, Shape], chunks: ChunkReader, group: str = "weights"
) -> ImportedReader:
    # MaxText may divide a tied head's logits by the root of the width. Here the last norm takes that factor.
    divisions = int(model.normalizes_logits) - int(table.settings.get("normalize_embedding_logits", False))
    head_factor = 1.0 if "unembed.table" in shapes else math.sqrt(shapes["embed.table"][1]) ** divisions
    correction = 1.0
    if group in MOMENTS and model.has_corrected_moments:
        correction = 1 - model.adam_decays[MOMENTS[group] - 1] ** (updates_done(model) or 1)
    links = links_for(table, shapes, group, head_factor, correction)
    stored = UnscannedReader(model, group, chunks)
    if group == "weights" and (others := sum(map(table.ignores, stored.list()))):
        notice(f"{model.name} is multimodal, or predicts further tokens. {others} tensors for that are not used.")
    return ImportedReader(stored, table, links, shapes, model.name)
