"""What a resumed run keeps of the settings that its checkpoint was made with."""

from collections.abc import Collection, Mapping
from typing import Any

from maxdeck.engine.config.data import MEDIA_KEYS
from maxdeck.engine.config.schema import SECTION_OF, Config, HostsConfig
from maxdeck.engine.config.show import changes_since
from maxdeck.engine.config.upgrades import UPGRADED_KEYS, implicit_settings
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.jobs.tuned import TUNED_KEYS
from maxdeck.engine.notices import notice

# A stored data position means nothing if one of these changes.
DATA_ORDER_KEYS = (
    "dataset_type",
    "max_target_length",
    "packing",
    "grain_packing_type",
    "stream_above_gb",
    "max_segments_per_seq",
    "data_streams",
    "enable_data_shuffling",
    "data_shuffle_seed",
    "add_bos",
    "add_eos",
    "tokenizer_path",
    "chat_template",
    "chat_template_path",
    "row_template",
    "new_tokens",
    "use_sft",
    "use_dpo",
    "use_rl",
    "batch_size",
    "num_generations",
    "router_replay",
    "max_prompt_length",
    "sft_train_on_completion_only",
    "train_data_columns",
    "eval_holdout_fraction",
    *MEDIA_KEYS,
)
OPTIMIZER_STATE_KEYS = (
    "opt_type",
    "muon_include_routers",
    "trainable_parameters_mask",
    "freeze_vision_encoder_params",
    "freeze_audio_encoder_params",
    "enable_lora",
    "lora_rank",
    "lora_alpha",
    "lora_module_path",
    "learn_to_init_mode",
)
_KEPT_ANYWHERE: tuple[str, ...] = ("dtype", "weight_dtype", *DATA_ORDER_KEYS, *UPGRADED_KEYS)
_KEPT_IN_A_RAMP = ("global_batch_size_start", "global_batch_size_increment")
_KEPT_ON_THE_SAME_HARDWARE = ("attention", *TUNED_KEYS)
TRIVIAL_KEYS = {"run_name", "base_output_directory", "per_device_batch_size", "jax_cache_dir", "grain_worker_count"}
TRIVIAL_KEYS |= {"local_checkpoint_directory", "local_checkpoint_period", *HostsConfig.model_fields}
_PATHS_KNOWN_BY_CONTENT = ("tokenizer_path", "chat_template_path")
# A finished run is the answer to a command only if these are as they were.
_RESULT_SECTIONS = ("optimizer", "losses", "lora", "dpo", "distill", "rl", "video", "diloco", "recovery")
_RESULT_KEYS = (
    *("mixture_weights", "ignored_columns", "drop_reasoning", "data_encoding"),
    *("init_weights_seed", "dtype", "quantization", "dropout_rate", "dropout_type", "bos_at_cuts"),
)
_NOT_OF_RESULT = ("num_batches", "rollout_", "hang_", "offline_data_dir", "teacher_overrides")


def _stored_config(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run that does not have the key read all of its data in place."""
    return {"stream_above_gb": -1.0} | record["config"] | implicit_settings(record["config"])


def with_stored_streaming(config: Config, record: Mapping[str, Any]) -> Config:
    """For a new run that goes on from another's place in the data."""
    stored = _stored_config(record)
    current = config.flat()
    config = config.updated(**{name: stored.get(name) for name in UPGRADED_KEYS if current[name] is None})
    is_automatic = config.data.stream_above_gb is None and "data_position" in record
    return config.updated(stream_above_gb=_stored_config(record)["stream_above_gb"]) if is_automatic else config


def with_stored_choices(config: Config, record: Mapping[str, Any], hardware: Mapping[str, Any] | None) -> Config:
    """Keys that are left automatic take their stored values, and the stored global batch always wins."""
    stored = _stored_config(record)
    current = config.flat()
    kept = _KEPT_ANYWHERE + _KEPT_IN_A_RAMP * config.batch.enable_rampup_batch_size
    kept += _KEPT_ON_THE_SAME_HARDWARE if record["hardware"] == hardware else ()
    config = config.updated(**{name: stored.get(name) for name in kept if current[name] is None})
    if config.rl.use_rl and not config.batch.has_microbatches and record["hardware"] == hardware:
        config = config.updated(gradient_accumulation_steps=stored["gradient_accumulation_steps"])
    batch = config.batch
    rows = stored["global_batch_size"]
    devices = hardware["devices"] if hardware else record["hardware"]["devices"]
    asked = batch.global_batch_size or (batch.per_device_batch_size or 0) * devices * batch.gradient_accumulation_steps
    if asked and int(asked + 1e-6) != rows:
        notice(f"The run keeps its global batch of {rows} rows, though this command asks for {asked:g}.")
    return config.updated(global_batch_size=rows, per_device_batch_size=None)


def data_order_changes(config: Config, record: Mapping[str, Any], held_out: int) -> dict[str, tuple[Any, Any]]:
    changes = changes_since(_stored_config(record), config)
    found = {name: change for name, change in changes.items() if name in DATA_ORDER_KEYS}
    if bool(record["held_out_documents"]) != bool(held_out):
        found["documents held out (see eval_interval)"] = (record["held_out_documents"], held_out)
    return found


def listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return some(f"{name}: {old} -> {new}" for name, (old, new) in changes.items())


def refuse_changed_keys(config: Config, record: Mapping[str, Any], moved_keys: Collection[str]) -> None:
    """Refuses another tokenizer or chat template. `moved_keys` are those whose new path has the old content."""
    changes = changes_since(_stored_config(record), config)
    _refuse(config, {x: changes[x] for x in _PATHS_KNOWN_BY_CONTENT if x in changes and x not in moved_keys})


def result_changes(config: Config, record: Mapping[str, Any]) -> list[str]:
    """Returns the changed keys with which the run would have given another model. Files count by their content."""

    def changes_result(key: str) -> bool:
        if key.startswith(_NOT_OF_RESULT) or key.endswith("_path"):
            return False
        return key in _RESULT_KEYS or SECTION_OF.get(key) in _RESULT_SECTIONS

    return [*filter(changes_result, changes_since(_stored_config(record), config))]


def _refuse(config: Config, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        raise InputError(
            f"The run {config.run.run_name} cannot resume with these changes: {listed(changes)}. Undo them, or "
            "choose another run_name; load_parameters_path can start that run from this one's weights."
        )


def check_changes(config: Config, record: Mapping[str, Any], held_out: int) -> None:
    changes = changes_since(_stored_config(record), config)
    refused = {name: change for name, change in changes.items() if name.startswith("architecture.")}
    refused |= data_order_changes(config, record, held_out)
    _refuse(config, {name: change for name, change in refused.items() if name not in _PATHS_KNOWN_BY_CONTENT})
    if others := {name: change for name, change in changes.items() if name not in TRIVIAL_KEYS}:
        is_stretched = "steps" in others and config.optimizer.learning_rate_schedule_steps < 0
        consequence = " The learning-rate schedule follows steps." if is_stretched else ""
        notice(f"Changed since the checkpoint: {listed(others)}.{consequence}")
