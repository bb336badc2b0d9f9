"""Reads MaxText's checkpoints: weights and Adam's moments, by unscanned name and then by ours."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from maxdeck.engine.checkpoints.chunks import ChunkReader
from maxdeck.engine.checkpoints.reader import Shape, Slices, TensorInfo
from maxdeck.engine.checkpoints.translated import ImportedReader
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
        return self._chunks.read(item, key, slices, LAYER_AXIS, layer)


def updates_done(model: MaxTextModel) -> int | None:
    """From the state itself: pre-training's folder 7 follows eight updates, and SFT's folder 8 does too."""
    place = model.groups.get("other", {}).get("step")
    return int(ChunkReader().read(place.item, place.key)) if place else None


def links_for(table: Table, shapes: Mapping[str, Shape], group: str = "weights", head_factor: float = 1) -> list[Link]:
    """`head_factor` is how many times larger than ours their last norm's output is."""

    def fitted(link: Link) -> Link:
        change = link.change
        if link.ours[0].startswith("final_norm."):
            change = replace(change, scale=change.scale * head_factor)
        return replace(link, change=change.for_moment(MOMENTS[group]) if group in MOMENTS else change)

    return [fitted(link) for link in table.links(shapes)]


def open_group(
    model: MaxTextModel, table: Table, shapes: Mapping[str, Shape], chunks: ChunkReader, group: str = "weights"
) -> ImportedReader:
    # MaxText may divide a tied head's logits by the root of the width. Here the last norm takes that factor.
    divisions = int(model.normalizes_logits) - int(table.settings.get("normalize_embedding_logits", False))
    head_factor = 1.0 if "unembed.table" in shapes else math.sqrt(shapes["embed.table"][1]) ** divisions
    links = links_for(table, shapes, group, head_factor)
    if group in MOMENTS and model.has_corrected_moments:
        correction = 1 - model.adam_decays[MOMENTS[group] - 1] ** (updates_done(model) or 1)
        links = [replace(link, change=replace(link.change, scale=link.change.scale / correction)) for link in links]
    stored = UnscannedReader(model, group, chunks)
    if group == "weights" and (others := sum(map(table.ignores, stored.list()))):
        notice(f"{model.name} is multimodal. Its text half is used, and {others} other tensors are not.")
    return ImportedReader(stored, table, links, shapes, model.name)
