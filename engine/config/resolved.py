"""Defines the types of a config whose automatic keys have been chosen.

`plan.batch.with_batch` gives a `BatchedConfig`, and `jobs.resolve.resolve_config` gives a `ResolvedConfig`. Code that
takes one of them reads these keys without a test for None. A key that is not narrowed here has no single value for the
job: a kernel chooses its own block size, for example, and a video job has no data streams.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

from maxdeck.engine.config.data import BatchConfig, DataConfig
from maxdeck.engine.config.fields import Dtype
from maxdeck.engine.config.model import AttentionKernel, ComputeConfig, RematPolicy
from maxdeck.engine.config.schema import SECTIONS, Config, RunConfig


class BatchedDataConfig(DataConfig):
    """Holds the data keys once the sequence length is known."""

    max_target_length: int


class ResolvedBatchConfig(BatchConfig):
    """Holds the batch keys once both batch sizes are known."""

    global_batch_size: int
    per_device_batch_size: float


class ResolvedDataConfig(BatchedDataConfig):
    """Holds the data keys once the number of epochs is known too."""

    num_epoch: int


class ResolvedRunConfig(RunConfig):
    """Holds the run keys once the length of the run is known."""

    steps: int
    eval_interval: int


class ResolvedComputeConfig(ComputeConfig):
    """Holds the compute keys once they have been chosen for the model and the devices."""

    dtype: Dtype
    weight_dtype: Dtype
    attention: AttentionKernel
    scan_layers: bool
    remat_policy: RematPolicy


@dataclass(frozen=True)
class BatchedConfig(Config):
    """Holds a job's settings with the shape of its batch, which is what the planner and the data loader need."""

    data: BatchedDataConfig
    batch: ResolvedBatchConfig

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the same settings under this type. It is a bug to call it while a narrowed key is None."""
        sections: dict[str, Any] = config.sections
        for field in fields(cls):
            narrowed: Any = field.type
            if field.name not in SECTIONS or narrowed is SECTIONS[field.name]:
                continue
            values = dict(sections[field.name])
            required = (name for name, declared in narrowed.model_fields.items() if declared.is_required())
            unresolved = [name for name in required if values[name] is None]
            assert not unresolved, f"These keys have not been resolved: {unresolved}"
            sections[field.name] = narrowed.model_construct(sections[field.name].model_fields_set, **values)
        return cls.from_sections(sections)


@dataclass(frozen=True)
class ResolvedConfig(BatchedConfig):
    """Holds a job's settings as it runs with them, and as its run folder and checkpoints store them."""

    run: ResolvedRunConfig
    compute: ResolvedComputeConfig
    data: ResolvedDataConfig
