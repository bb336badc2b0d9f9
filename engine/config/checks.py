"""Problems that involve more than one key. Each check yields sentences, so that all are reported at once."""

import math
from collections.abc import Iterator

from maxdeck.engine.config.schema import Config, HardwareConfig

ICI_KEYS = ("ici_data_parallelism", "ici_fsdp_parallelism", "ici_tensor_parallelism")


def requested_mesh(hardware: HardwareConfig) -> dict[str, int]:
    sizes = {name: getattr(hardware, name) for name in ICI_KEYS}
    automatic = 1 if -1 in sizes.values() else -1
    return {name: size or automatic for name, size in sizes.items()}


def mesh_problems(hardware: HardwareConfig, devices: int | None) -> Iterator[str]:
    sizes = requested_mesh(hardware)
    filled = [name for name, size in sizes.items() if size == -1]
    fixed = math.prod(size for size in sizes.values() if size > 0)
    if len(filled) > 1:
        yield f"Only one axis can fill the devices, but {' and '.join(filled)} are each -1."
    elif devices and (devices % fixed or (not filled and fixed != devices)):
        asked = " ".join(f"{name}={size}" for name, size in sizes.items() if size != 1)
        yield (
            f"The mesh ({asked or 'every axis 1'}) does not fit {devices} device(s): the sizes must multiply to that. "
            "Set one axis to -1 to fill, or try the mesh with simulate_devices=N."
        )


def shared_problems(config: Config) -> Iterator[str]:
    model, hardware = config.model, config.hardware
    heads, kv_heads = model.base_num_query_heads, model.base_num_kv_heads
    if heads and kv_heads and heads % kv_heads:
        yield f"base_num_query_heads={heads} must be a multiple of base_num_kv_heads={kv_heads}."
    if hardware.simulate_devices and hardware.hardware in ("tpu", "gpu"):
        yield f"simulate_devices runs on the CPU, but hardware={hardware.hardware}. Set hardware=cpu."
    yield from mesh_problems(hardware, hardware.simulate_devices)


def training_problems(config: Config) -> Iterator[str]:
    data, batch, optimizer = config.data, config.batch, config.optimizer
    if data.dataset_type != "synthetic" and not data.dataset_path:
        yield "There is no data. Set dataset_path to a file, folder or glob, or dataset_type=synthetic."
    for name in ("train_data_columns", "eval_data_columns"):
        if len(getattr(data, name)) > 1:
            yield f"{name} names {len(getattr(data, name))} fields, and training on text reads one."
    if not data.train_data_columns:
        yield "train_data_columns is empty. Name the field that holds the text."
    positions = config.model.trainable_position_size
    if positions and data.max_target_length and data.max_target_length > positions > 0:
        yield f"max_target_length={data.max_target_length} exceeds the model's {positions} learned positions. Lower it."
    if batch.global_batch_size and batch.gradient_accumulation_steps > batch.global_batch_size:
        yield f"gradient_accumulation_steps exceeds global_batch_size={batch.global_batch_size}. Lower it."
    if optimizer.lr_schedule_type == "wsd" and optimizer.warmup_steps_fraction + optimizer.wsd_decay_steps_fraction > 1:
        yield "warmup_steps_fraction and wsd_decay_steps_fraction add up to more than the whole schedule. Lower one."
    if config.model.load_parameters_path and config.checkpoint.load_full_state_path:
        yield "Set load_parameters_path (weights only) or load_full_state_path (optimizer too), not both."
