"""The size of a step."""

from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice


def with_batch(config: Config, platform: str, devices: int) -> Config:
    """Settles the row length and the global batch. The size for each device follows from those."""
    length = config.data.max_target_length or min(2048, context_length(config.model.architecture) or 2048)
    length = config.video.tokens(config.model.architecture) if config.is_video else length
    batch = config.batch
    steps = config.batch.gradient_accumulation_steps
    per_device = batch.per_device_batch_size or max(1, (2048 if platform == "cpu" else 8192) // length)
    rows = batch.global_batch_size or int(per_device * devices + 1e-6) * steps
    if config.rl.use_rl and not batch.global_batch_size:
        group = config.rl.num_generations
        rows = group * (config.rl.batch_size or (-(-rows // group) if batch.per_device_batch_size else 4))
    if rows and batch.per_device_batch_size and abs(per_device * devices * steps - rows) > 1e-3:
        notice(f"The global batch is {rows} row(s), which is not what per_device_batch_size={per_device:g} gives.")
    if rows == 0:
        raise InputError(f"per_device_batch_size={per_device} on {devices} device(s) is less than one row. Raise it.")
    if config.rl.use_rl and not batch.per_device_batch_size and not batch.has_microbatches:
        steps = _rollouts_microbatches(-(-rows // devices), -(-(512 if platform == "cpu" else 8192) // length))
        config = config.updated(gradient_accumulation_steps=steps)
    if batch.enable_rampup_batch_size:
        config = _with_ramp(config, rows, devices * steps)
    return config.updated(
        max_target_length=length, global_batch_size=rows, per_device_batch_size=rows / steps / devices
    )


def _with_ramp(config: Config, rows: int, scale: int) -> Config:
    batch = config.batch
    start = batch.global_batch_size_start or max(1, int(batch.per_device_batch_size_start * scale + 1e-6))
    increment = batch.global_batch_size_increment or max(1, int(batch.per_device_batch_size_increment * scale + 1e-6))
    if start >= rows:
        raise InputError(f"The ramp starts at {start} rows, and the batch has {rows}. Lower global_batch_size_start.")
    return config.updated(global_batch_size_start=start, global_batch_size_increment=increment)


def _rollouts_microbatches(rows: int, fewest: int) -> int:
    """Of a device's rows. As many as keep it busy, since the empty ones are skipped."""
    return max(steps for steps in range(1, max(1, rows // fewest) + 1) if rows % steps == 0)
