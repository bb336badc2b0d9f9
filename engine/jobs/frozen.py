"""Loads a job's reference or teacher: to keep beside the model, or to work out ahead what it says of the data."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.restore import load_weights
from maxdeck.engine.config.load import teacher_config
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.precomputed import LOGPROBS_FILE, Answered, KnownLogprobs, KnownTopK
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import from_newest_whole
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.lora import without_adapters
from maxdeck.engine.jobs.objectives import encoders_of, frozen_specs, reference_specs
from maxdeck.engine.jobs.teacher import teacher_model
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import Arrays, ArraySpec, array_specs, bind, initial_arrays, packed_array
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.preference import answer_logprobs
from maxdeck.engine.parallel import hosts
from maxdeck.engine.storage.buckets import read_whole
from maxdeck.engine.storage.digests import are_known_to_differ
from maxdeck.engine.storage.files import local_path

_NEWS_SECONDS = 30


def frozen_arrays(job: Job) -> Arrays:
    """For the objective."""
    if job.config.is_video:
        model = encoders_of(job.trainer)
        return job.encoders.load(model) if job.encoders else initial_arrays(array_specs(model), 0)
    specs, form = frozen_specs(job.config, job.trainer)
    return _loaded(job, specs, form) if specs else {}


def _loaded(job: Job, wanted: dict[str, ArraySpec], form: str) -> Arrays:
    seed = job.config.run.init_weights_seed
    arrays = {}
    origin = job.frozen_origin
    model_spec = job.model_spec
    model = job.trainer.model
    if job.config.distill.is_on:
        model_spec, model = teacher_model(job.config, model.build)
    if origin and origin.model and without_adapters(wanted):
        specs = without_adapters(array_specs(model) | wanted)
        arrays = load_weights(origin.model, model_spec, specs, seed, partial(packed_array, form=form), only=wanted)
    return arrays | initial_arrays({name: spec for name, spec in wanted.items() if name not in arrays}, seed)


def with_known(job: Job) -> Job:
    """Its batches then come with the reference's log-probabilities, or the teacher's likeliest tokens."""
    if job.config.knows_reference:
        return replace(job, dataset=replace(job.dataset, known=_reference_logprobs(job)))
    if job.config.distill.offline_data_dir:
        return replace(job, dataset=replace(job.dataset, known=_teachers_top_k(job)))
    return job


def _reference_logprobs(job: Job) -> KnownLogprobs:
    identity = job.dataset.identity()
    model = job.trainer.model
    if job.own_checkpoints:
        saved = from_newest_whole(job.own_checkpoints.checkpoints, lambda checkpoint: checkpoint)
        if LOGPROBS_FILE in saved.record["files"] and saved.record["known_data"] == identity:
            return KnownLogprobs(read_whole(saved.folder / LOGPROBS_FILE))
    arrays = _loaded(job, array_specs(model) | reference_specs(job.trainer), job.trainer.packing)
    answers = _over_the_data(job, lambda arrays, sides: answer_logprobs(bind(model, arrays), sides)[0], arrays)
    return KnownLogprobs.of_batches(answers)


def _teachers_top_k(job: Job) -> KnownTopK:
    config = job.config
    folder = local_path(job.config.distill.offline_data_dir)
    if not KnownTopK.is_in(folder):
        if hosts.count() > 1 or not job.frozen_origin:
            raise InputError(
                f"{folder} has no teacher's logits. Run once on one host, with teacher_overrides, to write them."
            )
        teacher = teacher_model(config, job.trainer.model.build)[1]
        ids = min(
            teacher.shape.vocabulary, job.model_spec.shape.vocabulary, job.tokenizer.size if job.tokenizer else 2**31
        )

        def likeliest(arrays: Arrays, rows: Batch) -> tuple[Array, Array]:
            def of_chunk(hidden: Array) -> tuple[Array, Array]:
                logits, tokens = jax.lax.top_k(
                    bound.head.logits(hidden)[..., :ids], min(config.distill.distill_top_k, ids)
                )
                return tokens, (logits - logits[..., :1]).astype(jnp.float16)  # Finest where they are likeliest.

            bound = bind(teacher, arrays)
            hidden = bound(Context(rows.tokens, rows.positions, rows.segments)).hidden
            return bound.head.by_chunks(of_chunk, None, hidden)

        arrays = _loaded(job, array_specs(teacher), teacher_config(config).compute.weight_quantization)
        KnownTopK.write(
            folder, _over_the_data(job, likeliest, arrays), job.frozen_origin.fingerprint, job.frozen_origin.digest
        )
    known = KnownTopK(folder)
    if known.top_k != config.distill.distill_top_k:
        notice(f"{folder} has {known.top_k} tokens for each place, whatever distill_top_k says.")
    origin = job.frozen_origin
    if origin and (origin.fingerprint != known.teacher or are_known_to_differ(origin.digest, known.teacher_digest)):
        raise InputError(f"{folder} has another teacher's logits. Set another offline_data_dir.")
    return known


def _over_the_data(job: Job, answer: Callable[[Arrays, Batch], Any], arrays: Arrays) -> Iterator[Answered]:
    """A microbatch at a time, so that it needs no more memory than a step does."""
    compiled = jax.jit(answer)
    told = time.monotonic()
    notice(f"Reading the data once with the {'teacher' if job.config.distill.is_on else 'reference'}.")
    for done, rows in enumerate(job.dataset.every_document(with_held_out=not job.config.distill.is_on), 1):
        for part in (Batch(*(x[n :: job.trainer.microbatches] for x in rows)) for n in range(job.trainer.microbatches)):
            found = jax.tree.map(hosts.to_host, compiled(arrays, to_devices(part, job.layout, 1)))
            yield part, jax.tree.map(np.asarray, found)
        if time.monotonic() - told > _NEWS_SECONDS:
            told = time.monotonic()
            notice(f"{done:,} batches are read.")
