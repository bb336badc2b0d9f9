"""Resolves a job's sequence length and batch sizes, and how context parallelism shards a row."""

from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

_USUAL_SEGMENTS = 32


def with_batch(config: Config, platform: str, devices: int) -> BatchedConfig:
    """Resolves the sequence length and the global batch size. The per-device batch size follows from those."""
    if not config.parallel.context_parallel_strategy:  # The planner and the layers must agree on how a row is sharded.
        config = config.updated(context_parallel_strategy="ulysses" if platform == "gpu" else "all_gather")
    kind = config.kind
    batch = config.batch
    length = kind.sequence_length() or min(2048, context_length(config.model.architecture) or 2048)
    microbatches = batch.gradient_accumulation_steps
    per_device = batch.per_device_batch_size or max(1, (2048 if platform == "cpu" else 8192) // length)
    rows = batch.global_batch_size or kind.default_batch_size(int(per_device * devices + 1e-6) * microbatches)
    if rows == 0:
        raise InputError(f"per_device_batch_size={per_device} on {devices} device(s) is less than one row. Raise it.")
    if batch.per_device_batch_size and abs(per_device * devices * microbatches - rows) > 1e-3:
        notice(f"The global batch is {rows} row(s), which is not what per_device_batch_size={per_device:g} gives.")
    config = config.updated(max_target_length=length, global_batch_size=rows)
    if kind.fills_microbatches and not batch.has_microbatches:
        microbatches = config.kind.default_microbatches(devices, platform)
        config = config.updated(gradient_accumulation_steps=microbatches)
    if batch.enable_rampup_batch_size:
        config = _with_ramp(config, rows, devices * microbatches)
    return BatchedConfig.of(config.updated(per_device_batch_size=rows / microbatches / devices))


def _with_ramp(config: Config, rows: int, scale: int) -> Config:
    batch = config.batch
    start = batch.global_batch_size_start or max(1, int(batch.per_device_batch_size_start * scale + 1e-6))
    increment = batch.global_batch_size_increment or max(1, int(batch.per_device_batch_size_increment * scale + 1e-6))
    if start >= rows:
        raise InputError(f"The ramp starts at {start} rows, and the batch has {rows}. Lower global_batch_size_start.")
    return config.updated(global_batch_size_start=start, global_batch_size_increment=increment)


def assumed_segments(config: Config) -> int:
    """Returns `max_segments_per_seq` for a plan that has no data. A run takes it from its documents' lengths."""
    data = config.data
    is_packed = data.packing and data.dataset_type != "synthetic" and config.kind.packs_documents
    return (data.max_segments_per_seq or _USUAL_SEGMENTS) if is_packed else 1
