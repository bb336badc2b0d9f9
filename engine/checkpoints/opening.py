"""Opens any stored model as readers of canonical names: one for its weights, and one for each optimizer slot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from maxdeck.engine.checkpoints import maxtext
from maxdeck.engine.checkpoints.adapters import AdaptedReader, require_same_base, shared_fingerprint
from maxdeck.engine.checkpoints.chunks import STREAMING_MEMORY, ChunkReader
from maxdeck.engine.checkpoints.huggingface import RenamedReader, open_files, open_tensors, quantization
from maxdeck.engine.checkpoints.native import CheckedReader
from maxdeck.engine.checkpoints.peft import PeftAdapter
from maxdeck.engine.checkpoints.reader import LockedReader, Reader, Shape
from maxdeck.engine.checkpoints.resized_embeddings import ResizedEmbeddingsReader
from maxdeck.engine.checkpoints.translated import FileOrder, ImportedReader
from maxdeck.engine.config.architecture import is_reward_model, read_shape_keys, text_shape
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel, pipeline_component
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel, base_of
from maxdeck.engine.formats.native import WEIGHTS, Checkpoint, MaxdeckModel, from_newest_intact
from maxdeck.engine.formats.pipelines import is_video
from maxdeck.engine.layers.decoder import SCORE
from maxdeck.engine.layers.head import TOKEN_TABLES
from maxdeck.engine.layers.lora import BASE_ADAPTER
from maxdeck.engine.layers.mtp import MTP_PREFIX
from maxdeck.engine.layers.state import ArraySpec, by_canonical_name, canonical_shapes
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.weight_maps.hf_config import HfConfig


@dataclass(frozen=True)
class OpenedModel:
    """Holds the readers of a stored model, and what is known of its training."""

    weights: Reader
    slots: dict[str, Reader] = field(default_factory=dict)
    updates: int | None = None  # The optimizer updates done so far.
    record: dict[str, Any] = field(default_factory=dict)  # Only maxdeck's checkpoints have one.
    adapted: AdaptedReader | None = None  # For a LoRA run or a PEFT adapter, whose `weights` are merged.
    # These two are set if the weights, or an adapter's base, are safetensors. Several threads may then read at once.
    file_orders: Mapping[str, FileOrder] = field(default_factory=dict)
    is_remote: bool = False


def without_mtp(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Returns the shapes without those of the MTP layers."""
    return {name: shape for name, shape in shapes.items() if not name.startswith(MTP_PREFIX)}


def require_fit(reader: Reader, shapes: Mapping[str, Shape], origin: object) -> Mapping[str, Shape]:
    """Raises unless the stored shapes match the model's, and returns those that can be read.

    Either side may lack the MTP layers. Stored towers that the model lacks are ignored.
    """
    towers = {name.split(".")[1] for name in shapes if name.startswith(TOWERS)}
    found = {n: x.shape for n, x in reader.list().items() if not n.startswith(TOWERS) or n.split(".")[1] in towers}
    if shapes == without_mtp(shapes) or found == without_mtp(found):
        shapes = without_mtp(shapes)
        found = without_mtp(found)
    if differing := [name for name in {**shapes, **found} if shapes.get(name) != found.get(name)]:
        details = (f"{n} ({found.get(n, 'absent')} there, {shapes.get(n, 'absent')} here)" for n in differing)
        raise InputError(f"{origin} does not fit this model: {short_list(details, 3)}. Check the shape keys.")
    return shapes


def open_stored(
    model: StoredModel,
    model_spec: ModelSpec,
    specs: Mapping[str, ArraySpec],
    *,
    with_slots: bool = False,
    memory: int = STREAMING_MEMORY,
) -> OpenedModel:
    """Opens a stored model of any format. It checks names and shapes, and reads no weights."""
    specs = {name: spec for name, spec in specs.items() if spec.role != BASE_ADAPTER}
    if lacks_score(model, model_spec):
        return _open_without_head(model, specs, model_spec, memory)
    if isinstance(model, HuggingFaceModel) and model.base:
        return _open_peft(model, model.base, model_spec, specs)
    chunks = ChunkReader(memory)
    shapes = canonical_shapes(specs)
    whole = {name for spec in specs.values() if spec.struct.dtype.kind == "i" for name in spec.canonical_names}
    if isinstance(model, HuggingFaceModel):
        model = pipeline_component(model) if is_video(model_spec.config) else model
        table = model_spec.table("hf")
        respelled = model_spec.respeller(model.config() or {})
        files = open_files(model)
        stored = open_tensors(model, respelled, with_towers=bool(model_spec.shape.towers), files=files)
        shapes = shapes if any("eh_proj" in name for name in stored.list()) else without_mtp(shapes)
        links = list(table.links(shapes, stored.list()))
        imported = ImportedReader(stored, table, links, shapes, model.name, whole, is_remote=files.is_remote)
        orders = imported.file_orders(is_mxfp4=quantization(model).get("quant_method") == "mxfp4")
        return OpenedModel(imported, file_orders=orders, is_remote=files.is_remote)
    if isinstance(model, MaxTextModel):
        table = model_spec.table("maxtext")
        shapes = without_mtp(shapes)
        buffers = {name for spec in specs.values() if spec.role == "buffer" for name in spec.canonical_names}
        group = partial(maxtext.open_group, model, table, shapes, chunks, buffers=buffers, whole_numbers=whole)
        slots = maxtext.MOMENTS if with_slots and maxtext.MOMENTS.keys() <= model.groups.keys() else ()
        return OpenedModel(group("weights"), {slot: group(slot) for slot in slots}, maxtext.updates_done(model))

    def opened(checkpoint: Checkpoint) -> OpenedModel:
        groups: dict[str, Reader] = {
            group.removeprefix("optimizer."): CheckedReader(checkpoint, group, chunks)
            for group in checkpoint.record["arrays"]
        }
        weights = groups.pop(WEIGHTS)
        step = checkpoint.record["step"]
        if facts := checkpoint.record.get("adapter"):  # Its optimizer's state means nothing for the merged weights.
            base = _open_base(model, checkpoint.record, model_spec, specs, memory)
            token_ids = dict.fromkeys(TOKEN_TABLES, facts.get("token_ids", ()))
            below = base.weights if base else None
            inner = base.adapted if base else None
            adapted = AdaptedReader(below, LockedReader(weights), facts["scale"], token_ids, inner)
            wanted = require_fit(adapted, shapes, checkpoint.folder)
            merged = OpenedModel(
                RenamedReader(adapted, {n: n for n in wanted}), {}, step + 1, checkpoint.record, adapted
            )
            return replace(merged, file_orders=base.file_orders, is_remote=base.is_remote) if base else merged
        wanted = require_fit(weights, shapes, checkpoint.folder)
        weights, *subsets = (
            RenamedReader(x, {n: n for n in x.list() if n in wanted}) for x in (weights, *groups.values())
        )
        groups = dict(zip(groups, subsets, strict=True))
        return OpenedModel(weights, groups if with_slots else {}, None if step is None else step + 1, checkpoint.record)

    return from_newest_intact(model.checkpoints, opened)


def lacks_score(model: StoredModel, model_spec: ModelSpec) -> bool:
    """Returns whether a language model is to be opened as the start of a reward model."""
    return model_spec.shape.has_score and not is_reward_model(model.architecture())


def _open_without_head(
    model: StoredModel, specs: Mapping[str, ArraySpec], reward_spec: ModelSpec, memory: int
) -> OpenedModel:
    """Opens a language model for a reward model, which takes all of its weights but the output projection."""
    embedding, head = TOKEN_TABLES
    is_tied = reward_spec.family.read(HfConfig(text_shape(model.architecture()) or reward_spec.config)).tied
    own_specs = {name: spec for name, spec in specs.items() if name != SCORE}
    if not is_tied:
        own_specs[head] = replace(specs[embedding], canonical_names=(head,))
    own_spec = replace(reward_spec, shape=replace(reward_spec.shape, has_score=False, tied=is_tied))
    opened = open_stored(model, own_spec, own_specs, memory=memory)
    return replace(opened, weights=RenamedReader(opened.weights, {n: n for n in opened.weights.list() if n != head}))


def _open_base(
    run: MaxdeckModel, record: Mapping[str, Any], model_spec: ModelSpec, specs: Mapping[str, ArraySpec], memory: int
) -> OpenedModel | None:
    """Opens the weights that a LoRA run was trained on, and checks that they are the same."""
    if (stored := base_of(run)) is None:
        return None
    expected = record["adapter"]["fingerprint"]
    grows = bool(record["config"].get("new_tokens"))
    base = open_resized(stored, model_spec, specs, grows=grows, memory=memory)
    beside = stored.base if isinstance(stored, HuggingFaceModel) else None
    if beside and beside.ignores_adapter and shared_fingerprint(base.weights, stored) != expected:
        # The folder holds an adapter beside its model, and the run was trained on the model alone.
        base = open_resized(beside, model_spec, specs, grows=grows, memory=memory)
    require_same_base(base.weights, stored, run.name, record["adapter"])
    return base


def _open_peft(
    adapter: HuggingFaceModel, base: HuggingFaceModel, model_spec: ModelSpec, specs: Mapping[str, ArraySpec]
) -> OpenedModel:
    """Opens a PEFT adapter on its base, whose vocabulary it may have resized, or whose head it may have untied."""
    base_config = text_shape(base.architecture())
    embedding, head = TOKEN_TABLES
    base_specs = specs
    is_untied = False
    if base_config != text_shape(adapter.architecture()):
        shape = model_spec.family.read(HfConfig(base_config))
        is_untied = shape.tied and head in specs
        base_specs = {n: x for n, x in _with_vocabulary(specs, shape.vocabulary).items() if n != head or not is_untied}
    opened = open_stored(base, model_spec, base_specs)
    weights = opened.weights
    if is_untied:
        weights = RenamedReader(weights, {name: name for name in weights.list()} | {head: embedding})
    weights = ResizedEmbeddingsReader(
        weights, {name: model_spec.shape.vocabulary for name in TOKEN_TABLES if name in specs}
    )
    in_base = {name: spec for name, spec in by_canonical_name(specs).items() if name in weights.list() or name == SCORE}
    adapted = PeftAdapter(adapter, model_spec, in_base).applied_to(weights, opened.adapted)
    return replace(opened, weights=adapted, adapted=adapted)


def _with_vocabulary(specs: Mapping[str, ArraySpec], rows: int) -> dict[str, ArraySpec]:
    def resized(spec: ArraySpec) -> ArraySpec:
        return replace(spec, struct=spec.struct.update(shape=(rows, spec.struct.shape[1])))

    return {name: resized(spec) if name in TOKEN_TABLES else spec for name, spec in specs.items()}


def open_weights(
    model: StoredModel,
    model_spec: ModelSpec,
    specs: Mapping[str, ArraySpec],
    *,
    grows: bool,
    memory: int = STREAMING_MEMORY,
) -> Reader:
    """Returns the weights of `open_resized`, in which any adapter is merged."""
    return open_resized(model, model_spec, specs, grows=grows, memory=memory).weights


def open_resized(
    model: StoredModel,
    model_spec: ModelSpec,
    specs: Mapping[str, ArraySpec],
    *,
    grows: bool,
    memory: int = STREAMING_MEMORY,
) -> OpenedModel:
    """Opens a stored model. With `grows`, a vocabulary smaller than that of `specs` is extended."""
    wanted = rows = model_spec.shape.vocabulary
    if grows:
        sizes = model.sizes() if isinstance(model, MaxTextModel) else read_shape_keys(text_shape(model.architecture()))
        rows = min(wanted, sizes.get("vocab_size") or wanted)
    if rows == wanted:
        return open_stored(model, model_spec, specs, memory=memory)
    opened = open_stored(model, model_spec, _with_vocabulary(specs, rows), memory=memory)
    return replace(
        opened, weights=ResizedEmbeddingsReader(opened.weights, {n: wanted for n in TOKEN_TABLES if n in specs})
    )
