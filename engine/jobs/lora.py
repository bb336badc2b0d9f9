"""Adds LoRA adapters to a job's model, and restores an adapter to continue training."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from maxdeck.engine.checkpoints.adapters import MAGNITUDES, output_norms
from maxdeck.engine.checkpoints.loading import read_arrays
from maxdeck.engine.checkpoints.native import CheckedReader
from maxdeck.engine.checkpoints.opening import open_weights
from maxdeck.engine.checkpoints.peft import PeftAdapter
from maxdeck.engine.checkpoints.reader import InMemoryReader, Reader
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.lora import LoraConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.native import WEIGHTS, MaxdeckModel, from_newest_intact
from maxdeck.engine.jobs.new_tokens import adapted_token_ids, rows_to_adapt
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import SCORE, Decoder
from maxdeck.engine.layers.head import CHANGES
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.lora import BASE_ADAPTER, MAGNITUDE_CHANGES, A, B, projections
from maxdeck.engine.layers.state import Arrays, ArraySpec, array_specs, by_canonical_name, canonical_shapes
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.plan.trainable import frozen_towers, is_frozen

if TYPE_CHECKING:
    from maxdeck.engine.jobs.job import Job

Specs = Mapping[str, ArraySpec]
Rows = Mapping[str, tuple[int, ...]]  # Token ids, by table.


def adapted_model(
    settings: LoraConfig, model_spec: ModelSpec, build: Build, rows: Rows | None = None, frozen: Sequence[str] = ()
) -> Decoder:
    """Builds the model with its adapter, if LoRA is on. Layers are stacked only if the same projections are adapted.

    `rows` are the token ids whose embeddings are trained too, and `frozen` are the patterns of the frozen towers.
    """
    if not settings.enable_lora:
        return model_spec.build(build)
    chosen = _targets(settings, model_spec, model_spec.build(build), frozen)
    in_layers = defaultdict[int, set[str]](set)
    for within in filter(None, (re.fullmatch(r"layers\.(\d+)\.(.*)", name) for name in chosen)):
        in_layers[int(within[1])].add(within[2])
    trained = dict(build.unlike)
    unlike = tuple((n, (trained.get(n), frozenset(in_layers[n]))) for n in range(len(model_spec.shape.layers)))
    model = model_spec.build(replace(build, unlike=unlike))
    specs = array_specs(model)
    for name, module in projections(model).items():
        are_chosen = {each.removesuffix(".kernel") in chosen for each in specs[f"{name}.kernel"].canonical_names}
        if len(are_chosen) > 1:
            raise InputError(f"lora_module_path picks only some of the layers of {name}. Set scan_layers=false.")
        if True not in are_chosen:
            continue
        module.adapt(settings.lora_rank, settings.scale, settings.lora_dropout)
        if settings.use_dora and isinstance(module, Linear):
            module.add_magnitudes()
        elif settings.use_dora:
            raise InputError(
                "use_dora is not supported for experts. Leave them out, as with lora_module_path=attention."
            )
    for table, ids in (rows or {}).items():
        if embedding := getattr(model, table.removesuffix(".table")):
            embedding.adapt_rows(ids)
    return model


def same_adapted_model(job: "Job", build: Build) -> Decoder:
    """Builds the job's model again, with the same adapter and other options, such as another mesh."""
    rows = rows_to_adapt(job.config, job.tokenizer, adapted_token_ids(job.trainer.model))
    return adapted_model(job.config.lora, job.model_spec, build, rows, frozen_towers(job.config))


def _targets(settings: LoraConfig, model_spec: ModelSpec, model: Decoder, frozen: Sequence[str]) -> set[str]:
    """Returns the projections to adapt, matched by maxdeck's names or Hugging Face's. Frozen towers are left out."""
    specs = array_specs(model)
    plain = (*frozen, rf"^{TOWERS}\w+\.(?!layers)")
    kernels = (name for module in projections(model) for name in specs[f"{module}.kernel"].canonical_names)
    spellings = {name: [name.removesuffix(".kernel")] for name in kernels if not is_frozen(plain, name)}
    if settings.lora_module_path and "hf" in model_spec.family.weights:
        for link in model_spec.table("hf").links(canonical_shapes(specs)):
            for name in spellings.keys() & link.ours:
                spellings[name].append(link.theirs.removesuffix(".weight"))
    chosen: set[str] = set()
    for pattern in settings.lora_module_path or [""]:
        if not (found := {names[0] for names in spellings.values() if any(re.search(pattern, x) for x in names)}):
            kinds = dict.fromkeys(re.sub(r"^layers\.\d+", "layers.0", names[0]) for names in spellings.values())
            raise InputError(f"In lora_module_path, {pattern} matches no projection. They are {short_list(kinds, 12)}.")
        chosen |= found
    return chosen


def without_adapters(specs: Specs) -> dict[str, ArraySpec]:
    """Returns the specs of the base model's arrays."""
    return {name: spec for name, spec in specs.items() if spec.role != "adapter"}


def restored_adapter(config: Config, model_spec: ModelSpec, specs: Specs) -> Arrays:
    """Returns the arrays of lora_restore_path, rescaled so that they make the same change at this job's alpha."""
    stored = stored_model(config, config.lora.lora_restore_path, "lora_restore_path")
    wanted = canonical_shapes(specs)
    facts = stored.record().get("adapter") if isinstance(stored, MaxdeckModel) else None
    if isinstance(stored, MaxdeckModel) and facts:
        tokens = {*stored.record()["config"].get("new_tokens", ())}
        if tokens and tokens != {*config.data.new_tokens}:
            raise InputError(f"{stored.name} has rows for {short_list(sorted(tokens))}. Set new_tokens to just those.")
        own: Reader = from_newest_intact(stored.checkpoints, lambda checkpoint: CheckedReader(checkpoint, WEIGHTS))
        found = {name: own.read(name) * (facts["scale"] if name.endswith(B) else 1) for name in own.list()}
        found = {name: x for name, x in found.items() if facts["base"] or name.endswith((A, B, CHANGES, SCORE))}
    elif isinstance(stored, HuggingFaceModel) and stored.adapter_settings():
        found = _from_peft(config, replace(stored, base_name=config.model.load_parameters_path), model_spec, specs)
    else:
        raise InputError(
            f"lora_restore_path={stored.name} is not a LoRA run or PEFT adapter. For weights, use load_parameters_path."
        )
    if any(name.endswith(MAGNITUDE_CHANGES) for name in found) != config.lora.use_dora:
        is_dora = not config.lora.use_dora
        raise InputError(f"{stored.name} is {'' if is_dora else 'not '}DoRA. Set use_dora={str(is_dora).lower()}.")
    if unadapted := sorted(name.rpartition(".lora")[0] or name for name in found.keys() - wanted.keys()):
        raise InputError(
            f"{stored.name} adapts {short_list(dict.fromkeys(unadapted))}, and this job does not. "
            "Widen lora_module_path."
        )
    if wrong := next((name for name, x in found.items() if x.shape != wanted[name]), None):
        fix = f"Set lora_rank={found[wrong].shape[-1]}, and check" if wrong.endswith(A) else "Check"
        raise InputError(f"{stored.name} has {wrong} as {found[wrong].shape}, not {wanted[wrong]}. {fix} the base.")
    if any(0 < len(found.keys() & spec.canonical_names) < len(spec.canonical_names) for spec in specs.values()):
        raise InputError(f"{stored.name} adapts only some layers. Name those in lora_module_path.")
    rescaled = {name: x / config.lora.scale if name.endswith(B) else x for name, x in found.items()}
    return read_arrays(InMemoryReader(rescaled), specs)


def _from_peft(config: Config, stored: HuggingFaceModel, model_spec: ModelSpec, specs: Specs) -> dict[str, np.ndarray]:
    plain = {name: spec for name, spec in without_adapters(specs).items() if spec.role != BASE_ADAPTER}
    adapter = PeftAdapter(stored, model_spec, by_canonical_name(plain))
    whole = {name: adapter.replaced.read(name) for name in adapter.replaced.list() if name == SCORE}
    if replaced := adapter.replaced.list().keys() - whole.keys():
        raise InputError(
            f"{stored.name} also replaces {short_list(sorted(replaced))}. Start from it with load_parameters_path."
        )
    kernels = {name for name, spec in by_canonical_name(plain).items() if spec.role == "matrix"}
    modules = (name.removesuffix(A) for name in adapter.factors if name.endswith(A))
    if others := [module for module in modules if f"{module}.kernel" not in kernels]:
        raise InputError(
            f"{stored.name} adapts {short_list(others)}, which are not projections. Use load_parameters_path."
        )
    found = adapter.factors | whole
    if not (adapter.token_rows or adapter.magnitudes):
        return found
    base = open_weights(stored_model(config, config.model.load_parameters_path), model_spec, plain, grows=True)
    for name, magnitudes in adapter.magnitudes.items():
        module = name.removesuffix(MAGNITUDES)
        shape = base.list()[f"{module}.kernel"].shape
        norms = output_norms(partial(base.read, f"{module}.kernel"), shape, len(shape) - magnitudes.ndim)
        found[module + MAGNITUDE_CHANGES] = np.nan_to_num(magnitudes - norms)
    adapted = adapter.applied_to(base, None)
    rows = [(slice(n, n + 1),) for n in sorted({n for _, ids in adapter.token_rows.values() for n in ids})]
    return found | {
        table + CHANGES: np.concatenate([adapted.read(table, row) - base.read(table, row) for row in rows])
        for table in adapter.token_rows
    }
