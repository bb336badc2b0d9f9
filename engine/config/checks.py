"""Problems that involve more than one key. Each check yields sentences, so that all are reported at once."""

import re
from collections.abc import Iterable, Iterator

from maxdeck.engine.config.axes import mesh_problems
from maxdeck.engine.config.data import MEDIA_KEYS, RAMP_KEYS
from maxdeck.engine.config.schema import Config


def shared_problems(config: Config) -> Iterator[str]:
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
    data = config.data
    batch = config.batch
    optimizer = config.optimizer
    if data.dataset_type != "synthetic" and not getattr(data, data.data_key):
        yield "There is no data. Set dataset_path to a file, folder or glob, or dataset_type=synthetic."
    for name in ("train_data_columns", "eval_data_columns"):
        if (fields := len(getattr(data, name))) > 1 and not (data.is_chat or config.rl.use_rl):
            yield f"{name} names {fields} fields, and training on text reads one. row_template joins several."
    if data.new_tokens and not config.is_next_token:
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
    if optimizer.lr_schedule_type == "wsd" and optimizer.warmup_steps_fraction + optimizer.wsd_decay_steps_fraction > 1:
        yield "warmup_steps_fraction and wsd_decay_steps_fraction add up to more than the whole schedule. Lower one."
    if config.recovery.most_skipped >= config.recovery.skip_step_interval:
        yield "max_skipped_steps counts among the last skip_step_interval steps, so it must be less. Lower it."
    yield from _order_problems(config)
    yield from _lora_problems(config)
    yield from _objective_problems(config)
    yield from _rl_problems(config)
    yield from _media_problems(config)
    if optimizer.nu_dtype == "bfloat16" and optimizer.adam_b2 > 0.99:
        yield "nu_dtype=bfloat16 would round away the decay of an adam_b2 above 0.99. Lower it, or remove nu_dtype."
    yield from _pattern_problems("trainable_parameters_mask", optimizer.trainable_parameters_mask)
    if config.diloco.overlap[0] >= config.diloco.diloco_sync_period:
        yield "num_communication_overlapping_steps must be less than diloco_sync_period. Lower it."
    if config.model.load_parameters_path and config.checkpoint.load_full_state_path:
        yield "Set load_parameters_path (weights only) or load_full_state_path (optimizer too), not both."
    if bool(config.checkpoint.local_checkpoint_directory) != bool(config.checkpoint.local_checkpoint_period):
        yield "local_checkpoint_directory and local_checkpoint_period go together. Set both, or neither."
    elif config.checkpoint.local_checkpoint_period and not config.checkpoint.enable_checkpointing:
        yield "Local checkpoints need enable_checkpointing=true. Set that, or remove the local_checkpoint_* keys."


def _order_problems(config: Config) -> Iterator[str]:
    data = config.data
    ramps = config.batch.enable_rampup_batch_size
    if data.grain_packing_type == "concat_then_split" and (data.is_chat or config.distill.offline_data_dir):
        yield "concat_then_split cuts anywhere, which conversations and stored logits do not allow. Use best_fit."
    if not data.hf_path and (given := [name for name in ("hf_name", "hf_data_dir") if getattr(data, name)]):
        yield f"{given[0]} needs hf_path. Add that, or remove it."
    if not ramps and (given := [name for name in RAMP_KEYS if name in config.batch.model_dump(exclude_defaults=True)]):
        yield f"{given[0]} needs enable_rampup_batch_size=true. Add that, or remove it."
    asked = {"A mixture": data.is_mixture, "max_bad_rows": data.max_bad_rows, "enable_rampup_batch_size": ramps}
    asked["max_rollbacks"] = config.recovery.max_rollbacks
    if config.rl.use_rl and (given := [name for name, is_asked in asked.items() if is_asked]):
        yield f"{given[0]} does not go with `maxdeck rl`. Remove it."


def _media_problems(config: Config) -> Iterator[str]:
    jobs = {"DPO": config.data.use_dpo, "RL": config.rl.use_rl, "Distillation": config.distill.is_on}
    if config.model.has_towers and (job := next(filter(jobs.get, jobs), None)):
        yield f"{job} is not built for a model with towers. use_multimodal=false trains its text half."
    unfrozen = {"freeze_vision_encoder_params", "freeze_audio_encoder_params"}
    given = config.data.model_dump(include={*MEDIA_KEYS, "eval_image_column"}, exclude_defaults=True)
    given |= config.optimizer.model_dump(include=unfrozen, exclude_defaults=True)
    if given and config.model.architecture and not config.trains_on_media:
        yield f"{next(iter(given))} is for `maxdeck sft` with use_multimodal=true. Run that, or remove it."


def _pattern_problems(name: str, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            yield f"In {name}, {pattern} is no regular expression ({error}). For any text, write .*"


def _lora_problems(config: Config) -> Iterator[str]:
    lora = config.lora
    is_packed = bool(config.compute.weight_quantization)
    yield from _pattern_problems("lora_module_path", lora.lora_module_path)
    if not lora.enable_lora:
        if given := [*lora.model_dump(exclude_defaults=True)]:  # Going on would train all the weights instead.
            yield f"{given[0]} needs enable_lora=true. Add that, or remove it."
        if is_packed:
            yield "weight_quantization trains only with enable_lora=true. For 8-bit matmuls, set quantization=int8."
        return
    if config.losses.use_qk_clip:
        yield "use_qk_clip changes weights that LoRA freezes. Remove it."
    needs_base = "weight_quantization" if is_packed else "lora_restore_path" * bool(lora.lora_restore_path)
    if needs_base and not (config.model.load_parameters_path or config.checkpoint.load_full_state_path):
        yield f"{needs_base} needs a base. Set load_parameters_path."


def _objective_problems(config: Config) -> Iterator[str]:
    data = config.data
    distill = config.distill
    if data.use_dpo and (data.use_sft or distill.is_on):
        yield f"use_dpo does not go with {'use_sft' if data.use_sft else 'a teacher'}. Make two runs of them."
    if data.use_dpo and any(len(x) == 1 and x != ("text",) for x in (data.train_data_columns, data.eval_data_columns)):
        yield "DPO reads two or three columns: perhaps the prompt's, then the chosen answer's and the rejected one's."
    if not distill.is_on:
        if given := [*distill.model_dump(exclude_defaults=True)]:
            yield f"{given[0]} needs a teacher. Set teacher_overrides.load_parameters_path, or remove it."
        return
    if distill.teacher_overrides and not distill.teacher_overrides.get("load_parameters_path"):
        yield "The teacher has no weights. Set teacher_overrides.load_parameters_path."
    if distill.offline_data_dir and distill.compares_hidden:
        yield "distill_beta needs the teacher's hidden states, which offline_data_dir does not hold. Remove one."
    clashes = ("offline_data_dir", "load_parameters_path", "enable_lora", "use_qk_clip")
    if distill.learn_to_init_mode and (given := [name for name in clashes if config.flat()[name]]):
        yield f"learn_to_init_mode makes the student's weights from the teacher's, at each step. Remove {given[0]}."
    if "://" in distill.offline_data_dir:
        yield "offline_data_dir is read in place. Name a local folder."
    for name in ("distill_alpha", "distill_temperature", "distill_beta"):
        if (getattr(distill, f"{name}_end") is None) != (getattr(distill, f"{name}_schedule") == "constant"):
            yield f"{name}_end and a {name}_schedule of linear or cosine go together. Set both, or neither."


def _rl_problems(config: Config) -> Iterator[str]:
    rl = config.rl
    decode = config.decode
    rows = config.batch.global_batch_size
    if not rl.use_rl:
        if given := [*rl.model_dump(exclude_defaults=True)]:
            instead = "Set global_batch_size" if given[0] == "batch_size" else "Remove it"
            yield f"{given[0]} is a key of `maxdeck rl`. {instead}, or run that."
        return
    if config.data.is_chat or config.distill.is_on or config.data.dataset_type == "synthetic":
        yield "use_rl does not go with use_sft, use_dpo, a teacher or synthetic data. Remove one."
    if rows and rows != (rl.batch_size or rows // rl.num_generations) * rl.num_generations:
        yield f"global_batch_size={rows} must be batch_size times num_generations={rl.num_generations}. Remove it."
    if not 0 < decode.max_prefill_predict_length < (config.data.max_target_length or 2048):
        yield "max_prefill_predict_length must leave room for completions. Lower it, or raise max_target_length."
    if decode.decode_sampling_temperature == 0:
        yield "At decode_sampling_temperature=0 a prompt's completions are all the same. Raise it."
    if config.compute.dropout_rate and config.compute.enable_dropout:
        yield "With dropout, the model that is trained is not the one that sampled. Remove dropout_rate."
    if decode.draft_model_path or decode.num_speculative_tokens:
        yield "Rollouts take no drafts. Remove draft_model_path and num_speculative_tokens."
