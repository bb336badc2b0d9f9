"""Finds the problems that involve more than one key. Each check yields messages, so that all are reported at once."""

import re
from collections.abc import Iterable, Iterator

from maxdeck.engine.config.axes import mesh_problems
from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.schema import Config


def shared_problems(config: Config) -> Iterator[str]:
    """Yields the problems that matter to every command."""
    model = config.model
    hardware = config.hardware
    heads = model.base_num_query_heads
    kv_heads = model.base_num_kv_heads
    if heads and kv_heads and heads % kv_heads:
        yield f"base_num_query_heads={heads} must be a multiple of base_num_kv_heads={kv_heads}."
    if hardware.simulate_devices and hardware.hardware in ("tpu", "gpu"):
        yield f"simulate_devices runs on the CPU, but hardware={hardware.hardware}. Set hardware=cpu."
    if config.data.chat_template and config.data.chat_template_path:
        yield "Set chat_template or chat_template_path, not both."
    yield from mesh_problems(hardware, hardware.simulate_devices)


def training_problems(config: Config) -> Iterator[str]:
    """Yields the problems of a training job, including those that its kind finds."""
    data = config.data
    batch = config.batch
    optimizer = config.optimizer
    if data.dataset_type != "synthetic" and not getattr(data, data.data_key):
        yield "There is no data. Set dataset_path to a file, folder or glob, or dataset_type=synthetic."
    for name in ("train_data_columns", "eval_data_columns"):
        fields = len(getattr(data, name))
        if fields > 1 and config.kind.reads_plain_text:
            yield f"{name} names {fields} fields, and training on text reads one. row_template joins several."
    if data.new_tokens and not config.kind.is_next_token:
        yield "new_tokens are learned by train or sft. Make that run first, and start this one from it."
    if not all(token.strip() for token in data.new_tokens):
        yield 'new_tokens has an empty one. Separate them with commas, or write a list: ["[A]", "b,c"].'
    if not data.train_data_columns:
        yield "train_data_columns is empty. Name the field that holds the text."
    positions = config.model.trainable_position_size
    if positions and data.max_target_length and data.max_target_length > positions > 0:
        yield f"max_target_length={data.max_target_length} exceeds the model's {positions} learned positions. Lower it."
    if batch.global_batch_size and batch.gradient_accumulation_steps > batch.global_batch_size:
        yield f"gradient_accumulation_steps exceeds global_batch_size={batch.global_batch_size}. Lower it."
    warmup_share = optimizer.warmup_steps_fraction if optimizer.warmup_steps is None else 0
    if optimizer.lr_schedule_type == "wsd" and warmup_share + optimizer.wsd_decay_steps_fraction > 1:
        yield "warmup_steps_fraction and wsd_decay_steps_fraction add up to more than the whole schedule. Lower one."
    if config.recovery.most_skipped >= config.recovery.skip_step_interval:
        yield "max_skipped_steps counts among the last skip_step_interval steps, so it must be less. Lower it."
    yield from _order_problems(config)
    yield from _lora_problems(config)
    yield from _kind_problems(config)
    yield from _media_problems(config)
    if optimizer.nu_dtype == "bfloat16" and optimizer.adam_b2 > 0.99:
        yield "nu_dtype=bfloat16 would round away the decay of an adam_b2 above 0.99. Lower it, or remove nu_dtype."
    yield from _pattern_problems("trainable_parameters_mask", optimizer.trainable_parameters_mask)
    yield from _pattern_problems("dump_hlo_module_name", [config.hardware.dump_hlo_module_name])
    if config.diloco.overlap[0] >= config.diloco.diloco_sync_period:
        yield "num_communication_overlapping_steps must be less than diloco_sync_period. Lower it."
    if config.model.load_parameters_path and config.checkpoint.load_full_state_path:
        yield "Set load_parameters_path (weights only) or load_full_state_path (optimizer too), not both."
    if config.checkpoint.load_best_checkpoint and not config.checkpoint.enable_checkpointing:
        yield "load_best_checkpoint needs enable_checkpointing=true. Set that, or remove it."
    if config.run.objective_path and not config.kind.takes_custom_objective:
        yield f"{config.kind.title} takes no objective of your own. Remove objective_path."
    if config.run.eval_prompts and not config.kind.generates_text:
        yield "eval_prompts is for a model that generates text. Remove it."
    if bool(config.checkpoint.local_checkpoint_directory) != bool(config.checkpoint.local_checkpoint_period):
        yield "local_checkpoint_directory and local_checkpoint_period go together. Set both, or neither."
    elif config.checkpoint.local_checkpoint_period and not config.checkpoint.enable_checkpointing:
        yield "Local checkpoints need enable_checkpointing=true. Set that, or remove the local_checkpoint_* keys."


def _order_problems(config: Config) -> Iterator[str]:
    data = config.data
    if data.grain_packing_type == "concat_then_split" and config.kind.reads_conversations:
        yield "concat_then_split cuts at any token, which would split conversations. Use best_fit."
    for name in ("hf_name", "hf_data_dir"):
        if getattr(data, name) and not data.hf_path:
            yield f"{name} needs hf_path. Add that, or remove it."
    ramp_keys = config.batch.changed_keys(Tag.RAMP)
    if ramp_keys and not config.batch.enable_rampup_batch_size:
        yield f"{ramp_keys[0]} needs enable_rampup_batch_size=true. Add that, or remove it."


def _kind_problems(config: Config) -> Iterator[str]:
    chosen = config.kind
    for kind in config.all_kinds:
        if isinstance(chosen, type(kind)):
            continue
        if kind.is_selected:
            yield f"{chosen.switch} does not go with {kind.switch}. Remove one, or make two runs of them."
        else:
            yield from kind.problems_if_unselected()
    yield from chosen.problems()


def _media_problems(config: Config) -> Iterator[str]:
    kind = config.kind
    if config.model.has_towers and not (kind.is_next_token or kind.trains_on_media):
        yield f"{kind.title} is not supported for a model with towers. use_multimodal=false trains its text half."
    given = config.data.changed_keys(Tag.MEDIA) + config.optimizer.changed_keys(Tag.MEDIA)
    if given and config.model.architecture and not kind.trains_on_media:
        yield f"{given[0]} is for `maxdeck sft`, `dpo` or `rl` with use_multimodal=true. Run that, or remove it."


def _pattern_problems(name: str, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            yield f"In {name}, {pattern} is no regular expression ({error}). For any text, write .*"


def _lora_problems(config: Config) -> Iterator[str]:
    lora = config.lora
    is_quantized = bool(config.compute.weight_quantization)
    yield from _pattern_problems("lora_module_path", lora.lora_module_path)
    if not lora.enable_lora:
        if given := lora.changed_keys():  # Continuing would train all the weights instead.
            yield f"{given[0]} needs enable_lora=true. Add that, or remove it."
        if is_quantized:
            yield "weight_quantization trains only with enable_lora=true. For 8-bit matmuls, set quantization=int8."
        return
    if config.losses.use_qk_clip:
        yield "use_qk_clip changes weights that LoRA freezes. Remove it."
    has_base = config.model.load_parameters_path or config.checkpoint.load_full_state_path
    if (is_quantized or lora.lora_restore_path) and not has_base:
        key = "weight_quantization" if is_quantized else "lora_restore_path"
        yield f"{key} needs a base. Set load_parameters_path."
