"""Decides which settings a resumed run keeps from its checkpoint, and which changes it refuses."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.schema import SECTION_OF, SECTIONS, Config, HostsConfig, KernelConfig, keys_with
from maxdeck.engine.config.show import changes_since
from maxdeck.engine.config.upgrades import implicit_settings
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.native import MaxdeckModel, slot_group
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.train.step import Trainer

Changes = dict[str, tuple[Any, Any]]  # The old and the new value, by key.

INCIDENTAL_KEYS = {*keys_with(Tag.INCIDENTAL), *HostsConfig.model_fields}
_RAMP_SIZES = ("global_batch_size_start", "global_batch_size_increment")
# These change the data order, but their paths may change as long as the content does not.
_PATHS_KNOWN_BY_CONTENT = set(keys_with(Tag.DATA_ORDER)) & set(keys_with(Tag.INPUT))


def _stored_config(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's config. One without stream_above_gb read all of its data in place."""
    return {"stream_above_gb": -1.0} | record["config"] | implicit_settings(record["config"])


def with_inherited_choices(config: Config, record: Mapping[str, Any]) -> Config:
    """Fills automatic keys for a new run that continues another run's state and position in the data."""
    stored = _stored_config(record)
    current = config.flat()
    # The new run chooses its own dtypes, which may suit other hardware.
    inherited = [name for name in keys_with(Tag.KEPT) if name not in ("dtype", "weight_dtype")]
    if "data_position" in record:
        inherited += ["stream_above_gb", "split_shards"]
    return config.updated(**{name: stored.get(name) for name in inherited if current[name] is None})


def with_stored_choices(config: Config, record: Mapping[str, Any], hardware: Mapping[str, Any] | None) -> Config:
    """Fills automatic keys from the run's own checkpoint. The stored global batch size wins even over a given one."""
    stored = _stored_config(record)
    current = config.flat()
    is_same_hardware = record["hardware"] == hardware
    kept = [*keys_with(Tag.KEPT, Tag.DATA_ORDER)]
    if config.batch.enable_rampup_batch_size:
        kept += _RAMP_SIZES
    if is_same_hardware:
        kept += keys_with(Tag.TUNED, Tag.MEASURED)
    if any(current[name] not in (None, stored.get(name)) for name in ("attention", "dtype", "quantization")):
        kept = [name for name in kept if name not in KernelConfig.model_fields]  # Their defaults follow those keys.
    config = config.updated(**{name: stored.get(name) for name in kept if current[name] is None})
    batch = config.batch
    if is_same_hardware and config.kind.fills_microbatches and not batch.has_microbatches:
        config = config.updated(gradient_accumulation_steps=stored["gradient_accumulation_steps"])
    rows = stored["global_batch_size"]
    devices = hardware["devices"] if hardware else record["hardware"]["devices"]
    asked = batch.global_batch_size or (batch.per_device_batch_size or 0) * devices * batch.gradient_accumulation_steps
    if asked and int(asked + 1e-6) != rows:
        notice(f"The run keeps its global batch of {rows} rows, though this command asks for {asked:g}.")
    return config.updated(global_batch_size=rows, per_device_batch_size=None)


def data_order_changes(config: Config, record: Mapping[str, Any], held_out: int) -> Changes:
    """Returns the changes that void the checkpoint's position in the data. `held_out` counts the job's documents."""
    changes = changes_since(_stored_config(record), config)
    found = {name: changes[name] for name in keys_with(Tag.DATA_ORDER) if name in changes}
    if bool(record["held_out_documents"]) != bool(held_out):
        found["documents held out (see eval_interval)"] = (record["held_out_documents"], held_out)
    return found


def result_changes(config: Config, record: Mapping[str, Any]) -> list[str]:
    """Returns the changed keys with which the run would have given another model. Files count by their content."""
    keys = {name for name, title in SECTION_OF.items() if SECTIONS[title].defines_result}
    keys -= set(keys_with(Tag.SAME_RESULT, Tag.INPUT))
    keys |= set(keys_with(Tag.RESULT))
    return [name for name in changes_since(_stored_config(record), config) if name in keys]


def describe_changes(changes: Changes) -> str:
    """Returns the first few changes as text."""
    return short_list(f"{name}: {old} -> {new}" for name, (old, new) in changes.items())


def refuse_changed_keys(config: Config, record: Mapping[str, Any], moved_keys: Collection[str]) -> None:
    """Refuses another tokenizer or chat template. `moved_keys` are those whose new path has the old content."""
    changes = changes_since(_stored_config(record), config)
    refused = _PATHS_KNOWN_BY_CONTENT - set(moved_keys)
    _refuse(config, {name: change for name, change in changes.items() if name in refused})


def check_changes(config: Config, record: Mapping[str, Any], held_out: int) -> None:
    """Refuses changes to the architecture and the data order, and gives a notice of all others."""
    changes = changes_since(_stored_config(record), config)
    refused = {name: change for name, change in changes.items() if name.startswith("architecture.")}
    refused |= data_order_changes(config, record, held_out)
    _refuse(config, {name: change for name, change in refused.items() if name not in _PATHS_KNOWN_BY_CONTENT})
    if others := {name: change for name, change in changes.items() if name not in INCIDENTAL_KEYS}:
        is_stretched = "steps" in others and config.optimizer.learning_rate_schedule_steps < 0
        consequence = " The learning-rate schedule follows steps." if is_stretched else ""
        notice(f"Changed since the checkpoint: {describe_changes(others)}.{consequence}")


def require_same_optimizer_state(saved: MaxdeckModel | MaxTextModel, trainer: "Trainer", config: Config) -> None:
    """Refuses a checkpoint whose optimizer state does not fit. MaxText's has Adam's moments for every weight."""
    record = saved.record() if isinstance(saved, MaxdeckModel) else {}
    alternative = "or start another run from its weights with load_parameters_path."
    drift_arrays = record.get("arrays", {}).get(slot_group("drift"), {})
    stored_replicas = next((array["layer_shape"][0] for array in drift_arrays.values()), 0)
    replicas = trainer.layout.mesh.shape["diloco"] if "drift" in trainer.slot_specs() else 0
    if stored_replicas != replicas:
        raise InputError(
            f"{saved.name} has the state of {stored_replicas} DiLoCo replicas, and this job has {replicas}. Keep the "
            f"diloco axis as it was, {alternative}"
        )
    changes = changes_since(record.get("config", {}), config)
    if refused := {name: changes[name] for name in keys_with(Tag.OPTIMIZER_STATE) if name in changes}:
        raise InputError(
            f"{saved.name} has another optimizer's state ({describe_changes(refused)}). Undo that, {alternative}"
        )


def _refuse(config: Config, changes: Changes) -> None:
    if changes:
        raise InputError(
            f"The run {config.run.run_name} cannot resume with these changes: {describe_changes(changes)}. Undo them, "
            "or choose another run_name; load_parameters_path can start that run from this one's weights."
        )
