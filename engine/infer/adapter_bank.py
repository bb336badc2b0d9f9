"""Loads several LoRA adapters beside one base model, so that requests for any of them share a batch.

Each projection holds all the adapters' factors, joined along the rank. A token uses only its own adapter's columns.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maxdeck.engine.checkpoints.adapters import AdaptedReader, factor_names
from maxdeck.engine.checkpoints.loading import read_arrays
from maxdeck.engine.checkpoints.opening import open_stored
from maxdeck.engine.checkpoints.reader import InMemoryReader
from maxdeck.engine.checkpoints.source_model import SourceModel
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel, is_adapter
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.lora import projections
from maxdeck.engine.layers.mtp import MTP_PREFIX
from maxdeck.engine.layers.state import Arrays, array_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.manifest import TOWERS


def load_adapter_bank(model: Decoder, base: SourceModel, adapters: Sequence[StoredModel]) -> Arrays:
    """Gives the model's projections a bank for these adapters, and returns the arrays of the banks."""
    readers = [_open_on(base, adapter) for adapter in adapters]
    specs = array_specs(model)
    # An MTP layer only drafts tokens, so it gives the same output without its adapter.
    modules = {name: x for name, x in projections(model).items() if not name.startswith((MTP_PREFIX, TOWERS))}
    kernels = {name: specs[f"{name}.kernel"].canonical_names for name in modules}
    for adapter, reader in zip(adapters, readers, strict=True):
        _require_only_factors(adapter, reader, {kernel for names in kernels.values() for kernel in names})
    ranks = {name: max(x.rank(kernel) for x in readers for kernel in kernels[name]) for name in modules}
    for name in filter(ranks.get, modules):
        modules[name].add_bank(len(readers) * ranks[name])
    added = {name: spec for name, spec in array_specs(model).items() if name not in specs}
    factors = {}
    for name in filter(ranks.get, modules):
        a, b = added[f"{name}.bank.a"], added[f"{name}.bank.b"]
        for kernel, name_a, name_b in zip(kernels[name], a.canonical_names, b.canonical_names, strict=True):
            factors[name_a] = _joined(readers, kernel, 0, a.layer_shape, axis=-1)
            factors[name_b] = _joined(readers, kernel, 1, b.layer_shape, axis=int(b.is_by_expert))
    return read_arrays(InMemoryReader(factors), added)


def with_base(adapter: StoredModel, base: StoredModel) -> StoredModel:
    """Returns the adapter on this base, whichever it names. It refuses a model that is no adapter."""
    if isinstance(adapter, HuggingFaceModel | MaxdeckModel):
        # A run's name may be relative to base_output_directory.
        place = str(base.checkpoints[0]) if isinstance(base, MaxdeckModel) else base.name
        adapter = replace(adapter, base_name=place)
    if not is_adapter(adapter):
        raise InputError(f"{adapter.name} is a whole model, and no LoRA adapter. Serve it on its own.")
    return adapter


def _open_on(base: SourceModel, adapter: StoredModel) -> AdaptedReader:
    """Opens an adapter on the given base. A LoRA run's record then proves that it was trained on those weights."""
    stored = base.stored
    adapter = with_base(adapter, stored)
    settings = adapter.adapter_settings() if isinstance(adapter, HuggingFaceModel) else None
    named = str((settings or {}).get("base_model_name_or_path") or stored.name)
    if _last_part(named) != _last_part(stored.name):
        notice(f"The adapter {adapter.name} names {named} as its base, and is applied to {stored.name}.")
    adapted = open_stored(adapter, base.model_spec, base.specs).adapted
    assert adapted is not None
    return adapted.without_inner()


def _last_part(name: str) -> str:
    return name.partition("@")[0].rstrip("/").rpartition("/")[2]


def _require_only_factors(adapter: StoredModel, reader: AdaptedReader, kernels: set[str]) -> None:
    """Refuses an adapter that changes any other weight than `kernels`, or changes those by more than its factors."""

    def differs(name: str) -> bool:
        if name not in reader.base.list() or reader.base is reader.own:
            return True
        if name in kernels and factor_names(name)[0] in reader.own.list():
            return reader.replaces(name) or reader.has_gains(name)
        adapted, original = (each.read(name).astype(np.float32) for each in (reader, reader.base))
        return not np.array_equal(adapted, original)

    touched = (name for name in reader.list() if reader.changes(name) or reader.token_ids(name))
    if others := [name for name in touched if not name.startswith(MTP_PREFIX) and differs(name)]:
        raise InputError(
            f"The adapter {adapter.name} cannot share a batch with its base, because it also changes "
            f"{short_list(others, 3)}. Serve it on its own, as MODEL."
        )


def _joined(readers: Sequence[AdaptedReader], kernel: str, which: int, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Joins every adapter's factor A (0) or B (1) along the rank. Zeros pad each to the same rank."""
    parts = np.split(np.zeros(shape, np.float32), len(readers), axis)
    for part, reader in zip(parts, readers, strict=True):
        if reader.rank(kernel):
            factor = reader.factors(kernel)[which]
            part[tuple(map(slice, factor.shape))] = factor
    return np.concatenate(parts, axis)
