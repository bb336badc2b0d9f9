"""Any stored model as readers of canonical names, one for its weights and one for each of the optimizer's slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from maxdeck.engine.checkpoints import maxtext
from maxdeck.engine.checkpoints.chunks import STREAMING_MEMORY, ChunkReader
from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.native import CheckedReader
from maxdeck.engine.checkpoints.reader import Reader, Shape
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.models.registry import Blueprint
from maxdeck.engine.storage.hub import HuggingFaceModel
from maxdeck.engine.storage.maxtext import MaxTextModel
from maxdeck.engine.storage.models import StoredModel
from maxdeck.engine.storage.native import WEIGHTS, Checkpoint, from_newest_whole


@dataclass(frozen=True)
class Opened:
    weights: Reader
    slots: dict[str, Reader] = field(default_factory=dict)
    updates: int | None = None  # Done so far.
    record: dict[str, Any] = field(default_factory=dict)  # Of one of our own checkpoints.


def require_fit(reader: Reader, shapes: Mapping[str, Shape], origin: object) -> None:
    found = {name: info.shape for name, info in reader.list().items()}
    if differing := [name for name in {**shapes, **found} if shapes.get(name) != found.get(name)]:
        details = (f"{n} ({found.get(n, 'absent')} there, {shapes.get(n, 'absent')} here)" for n in differing)
        raise InputError(f"{origin} does not fit this model: {some(details, 3)}. Check the shape keys.")


def open_stored(
    model: StoredModel,
    blueprint: Blueprint,
    shapes: Mapping[str, Shape],
    *,
    with_slots: bool = False,
    memory: int = STREAMING_MEMORY,
) -> Opened:
    """Checks names and shapes, and reads no weights."""
    chunks = ChunkReader(memory)
    if isinstance(model, HuggingFaceModel):
        table = blueprint.table("hf")
        stored = open_tensors(model, table.optional_prefix)
        return Opened(ImportedReader(stored, table, list(table.links(shapes)), shapes, model.name))
    if isinstance(model, MaxTextModel):
        table = blueprint.table("maxtext")
        weights = maxtext.open_group(model, table, shapes, chunks)
        slots = maxtext.MOMENTS if with_slots and maxtext.MOMENTS.keys() <= model.groups.keys() else ()
        moments: dict[str, Reader] = {slot: maxtext.open_group(model, table, shapes, chunks, slot) for slot in slots}
        return Opened(weights, moments, maxtext.updates_done(model))

    def opened(checkpoint: Checkpoint) -> Opened:
        groups: dict[str, Reader] = {
            group.removeprefix("optimizer."): CheckedReader(checkpoint, group, chunks)
            for group in checkpoint.record["arrays"]
        }
        weights, step = groups.pop(WEIGHTS), checkpoint.record["step"]
        require_fit(weights, shapes, checkpoint.folder)
        return Opened(weights, groups if with_slots else {}, None if step is None else step + 1, checkpoint.record)

    return from_newest_whole(model.checkpoints, opened)
