"""Starts compiling a job's step before its weights and its first batch exist, so that it compiles while they load."""

from typing import Any

import jax
import numpy as np

from maxdeck.engine.checkpoints.opening import open_weights
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.jobs.frozen import frozen_structs
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.notices import suppressed
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.train.step import Trainer

MIN_PARAMETERS = 50_000_000  # A smaller model's state is ready in a fraction of a second.


def abstract_batch(config: BatchedConfig, trainer: Trainer, layout: Layout) -> Any:
    """Returns the shapes, dtypes and shardings of a batch, to trace a step with."""
    rows = layout.plan.padded_rows(config.batch.global_batch_size, trainer.microbatches)
    ids = np.zeros((rows, *config.kind.example_shape, config.data.max_target_length), np.int32)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.by_example(x.shape)),
        config.kind.dummy_batch(trainer, Batch(ids, ids, ids, ids, np.zeros(ids.shape, np.float32))),
    )


def start_compiling(job: Job) -> None:
    """Compiles the step in a thread, if the job is large, has steps left, and has batches whose shapes are known.

    Several hosts do not, because XLA's autotuning then talks to the other hosts, as loading does.
    """
    config = job.config
    has_steps_left = job.saved_record.get("step", -1) + 1 < config.run.steps
    if job.manifest.parameters < MIN_PARAMETERS or not has_steps_left or hosts.count() > 1:
        return
    if job.kind.generates_batches or not config.is_language_model or config.model.has_towers:
        return
    path = config.model.load_parameters_path
    if path and not (job.own_checkpoints or job.full_state or job.base):
        # Compiling cannot be interrupted, so weights that do not fit the model are refused first.
        with suppressed():  # Loading opens them again.
            specs = array_specs(job.trainer.model)
            open_weights(stored_model(config, path), job.model_spec, specs, grows=bool(config.data.new_tokens))
    job.trainer.start_compiling(frozen_structs(config, job.trainer), abstract_batch(config, job.trainer, job.layout))
