"""Any stored model as readers of canonical names, one for its weights and one for each of the optimizer's slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from maxdeck.engine.checkpoints import maxtext
from maxdeck.engine.checkpoints.adapters import AdaptedReader, require_same_base
from maxdeck.engine.checkpoints.chunks import STREAMING_MEMORY, ChunkReader
from maxdeck.engine.checkpoints.huggingface import RenamedReader, open_tensors
from maxdeck.engine.checkpoints.longer import LongerReader
from maxdeck.engine.checkpoints.native import CheckedReader
from maxdeck.engine.checkpoints.reader import Reader, Shape
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.config.shape import read_shape_keys, text_shape
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.layers.head import TOKEN_TABLES
from maxdeck.engine.layers.predictor import PREDICTORS
from maxdeck.engine.layers.state import ArraySpec, canonical_shapes
from maxdeck.engine.models.registry import Blueprint
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.storage.hub import HuggingFaceModel
from maxdeck.engine.storage.maxtext import MaxTextModel
from maxdeck.engine.storage.models import StoredModel, base_of
from maxdeck.engine.storage.native import WEIGHTS, Checkpoint, from_newest_whole
from maxdeck.engine.storage.pipelines import is_video, part_of


@dataclass(frozen=True)
class Opened:
    weights: Reader
    slots: dict[str, Reader] = field(default_factory=dict)
    updates: int | None = None  # Done so far.
    record: dict[str, Any] = field(default_factory=dict)  # Of one of our own checkpoints.
    adapted: AdaptedReader | None = None  # Of a LoRA run, whose `weights` are merged.


def without_predictors(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {name: shape for name, shape in shapes.items() if not name.startswith(PREDICTORS)}


def require_fit(reader: Reader, shapes: Mapping[str, Shape], origin: object) -> Mapping[str, Shape]:
    """Returns what can be read. Either side may lack the layers that predict further tokens.

    Stored towers that the model lacks are passed over.
    """
    towers = {name.split(".")[1] for name in shapes if name.startswith(TOWERS)}
    found = {n: x.shape for n, x in reader.list().items() if not n.startswith(TOWERS) or n.split(".")[1] in towers}
    if shapes == without_predictors(shapes) or found == without_predictors(found):
        shapes, found = without_predictors(shapes), without_predictors(found)
    if differing := [name for name in {**shapes, **found} if shapes.get(name) != found.get(name)]:
        details = (f"{n} ({found.get(n, 'absent')} there, {shapes.get(n, 'absent')} here)" for n in differing)
        raise InputError(f"{origin} does not fit this model: {some(details, 3)}. Check the shape keys.")
    return shapes


def open_stored(
    model: StoredModel,
    blueprint: Blueprint,
    specs: Mapping[str, ArraySpec],
    *,
    with_slots: bool = False,
    memory: int = STREAMING_MEMORY,
) -> Opened:
    """Checks names and shapes, and reads no weights."""
    chunks, shapes = ChunkReader(memory), canonical_shapes(specs)
    whole = {name for spec in specs.values() if spec.struct.dtype.kind == "i" for name in spec.canonical_names}
    if isinstance(model, HuggingFaceModel):
        model = part_of(model) if is_video(blueprint.config) else model
        table, respelled = blueprint.table("hf"), blueprint.respeller(model.config() or {})
        stored = open_tensors(model, table.optional_prefix, respelled, with_towers=bool(blueprint.shape.towers))
        shapes = shapes if any("eh_proj" in name for name in stored.list()) else without_predictors(shapes)
        return Opened(
            ImportedReader(stored, table, list(table.links(shapes, stored.list())), shapes, model.name, whole)
        )
    if isinstance(model, MaxTextModel):
        table, shapes = blueprint.table("maxtext"), without_predictors(shapes)
        buffers = {name for spec in specs.values() if spec.role == "buffer" for name in spec.canonical_names}
        group = partial(maxtext.open_group, model, table, shapes, chunks, buffers=buffers, whole_numbers=whole)
        slots = maxtext.MOMENTS if with_slots and maxtext.MOMENTS.keys() <= model.groups.keys() else ()
        return Opened(group("weights"), {slot: group(slot) for slot in slots}, maxtext.updates_done(model))

    def opened(checkpoint: Checkpoint) -> Opened:
        groups: dict[str, Reader] = {
            group.removeprefix("optimizer."): CheckedReader(checkpoint, group, chunks)
            for group in checkpoint.record["arrays"]
        }
        weights, step = groups.pop(WEIGHTS), checkpoint.record["step"]
        if facts := checkpoint.record.get("adapter"):  # Its optimizer's state means nothing for the merged weights.
            base = None
            if stored := base_of(model):
                grows = bool(checkpoint.record["config"].get("new_tokens"))
                base = open_weights(stored, blueprint, specs, grows=grows, memory=memory)
                require_same_base(base, stored.name, model.name, facts["fingerprint"])
            adapted = AdaptedReader(base, weights, facts["scale"], facts.get("token_ids", ()))
            wanted = require_fit(adapted, shapes, checkpoint.folder)
            return Opened(RenamedReader(adapted, {n: n for n in wanted}), {}, step + 1, checkpoint.record, adapted)
        wanted = require_fit(weights, shapes, checkpoint.folder)
        weights, *subsets = (
            RenamedReader(x, {n: n for n in x.list() if n in wanted}) for x in (weights, *groups.values())
        )
        groups = dict(zip(groups, subsets, strict=True))
        return Opened(weights, groups if with_slots else {}, None if step is None else step + 1, checkpoint.record)

    return from_newest_whole(model.checkpoints, opened)


def open_weights(
    model: StoredModel,
    blueprint: Blueprint,
    specs: Mapping[str, ArraySpec],
    *,
    grows: bool,
    memory: int = STREAMING_MEMORY,
) -> Reader:
    """If it `grows`, the stored model may have a smaller vocabulary than `specs`."""
    wanted = rows = blueprint.shape.vocabulary
    if grows:
        sizes = model.sizes() if isinstance(model, MaxTextModel) else read_shape_keys(text_shape(model.architecture()))
        rows = min(wanted, sizes.get("vocab_size") or wanted)
    shorter = {
        name: replace(spec, struct=spec.struct.update(shape=(rows, spec.struct.shape[1])))
        for name, spec in specs.items()
        if name in TOKEN_TABLES and rows < wanted
    }
    stored = open_stored(model, blueprint, {**specs, **shorter}, memory=memory).weights
    return LongerReader(stored, dict.fromkeys(shorter, wanted)) if shorter else stored
