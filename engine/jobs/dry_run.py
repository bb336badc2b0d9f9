"""Implements `--dry-run`, which checks all that it can of a job without loading weights or writing anything."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from maxdeck.engine.checkpoints.opening import open_stored, open_weights
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.corpus import surveyed
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.loader.streams import shuffled
from maxdeck.engine.jobs.build import build_job_on_all_hosts, training_mesh
from maxdeck.engine.jobs.frozen import frozen_structs
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.lora import restored_adapter
from maxdeck.engine.jobs.samples import EvaluationSamples
from maxdeck.engine.jobs.steering import steered_command
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.folder import RunFolder

ROW_CHECK_SECONDS = 30


def dry_run(config: Config, run: RunFolder, devices: Sequence[jax.Device]) -> dict[str, Any]:
    """Checks the data, the rewards, the stored tensors' names and shapes, and that the step traces."""
    job = build_job_on_all_hosts(steered_command(config, run).config, run, training_mesh(config, devices))
    _check_stored(job)
    _check_rows(job)
    job.kind.check_job(job)
    EvaluationSamples(job)  # It checks the prompts.
    rows = job.kind.dummy_batch(job.trainer, next(iter(job.dataset.batches())))
    batch = to_devices(rows, job.layout, job.trainer.microbatches)
    job.trainer.lower_train_step(frozen_structs(job.config, job.trainer), batch)
    return job.facts()


def _check_rows(job: Job) -> None:
    """Reads the rows as the job would, in a shuffled order, so that a large data set is sampled evenly."""
    data_sets = [*(shards for shards, _ in job.dataset.mixture), *job.dataset.evaluated]
    for shards in data_sets:
        corpus = shards.first
        deadline = time.monotonic() + ROW_CHECK_SECONDS / len(data_sets)
        count = 0
        order = (shuffled(index, len(corpus), 0) for index in range(len(corpus)))
        for _ in surveyed(corpus.for_rows, order, job.config.data.max_bad_rows):
            count += 1
            if time.monotonic() > deadline:
                break
        if len(shards) > 1 or time.monotonic() > deadline:
            notice(f"Of {shards.name}, only {count:,} rows were checked. `maxdeck data stats --all` reads them all.")


def _check_stored(job: Job) -> None:
    config = job.config
    specs = array_specs(job.trainer.model)
    path = job.config.model.load_parameters_path
    source = job.own_checkpoints or (stored_model(config, path) if path else None)
    if job.full_state and not job.base:  # A base has been opened already.
        open_stored(job.full_state, job.model_spec, specs, with_slots=True)
    elif source and not job.base:
        open_weights(source, job.model_spec, specs, grows=bool(config.data.new_tokens))
    if config.lora.lora_restore_path and not job.own_checkpoints:
        restored_adapter(config, job.model_spec, specs)
