"""The size of a step."""

from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.shape import context_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice


def with_batch(config: Config, platform: str, devices: int) -> Config:
    """Settles the row length and the global batch. The size for each device follows from those."""
    length = config.data.max_target_length or min(2048, context_length(config.model.architecture) or 2048)
    batch, steps = config.batch, config.batch.gradient_accumulation_steps
    per_device = batch.per_device_batch_size or max(1, (2048 if platform == "cpu" else 8192) // length)
    rows = batch.global_batch_size or int(per_device * devices + 1e-6) * steps
    if config.rl.use_rl and not batch.global_batch_size:
        group = config.rl.num_generations
        rows = group * (config.rl.batch_size or (-(-rows // group) if batch.per_device_batch_size else 4))
    if rows and batch.per_device_batch_size and abs(per_device * devices * steps - rows) > 1e-3:
        notice(f"The global batch is {rows} row(s), which is not what per_device_batch_size={per_device:g} gives.")
    if rows == 0:
        raise InputError(f"per_device_batch_size={per_device} on {devices} device(s) is less than one row. Raise it.")
    return config.updated(
        max_target_length=length, global_batch_size=rows, per_device_batch_size=rows / steps / devices
    )
