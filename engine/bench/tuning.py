"""Searches for the settings that make a job's step fastest, for `maxdeck bench --tune`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from maxdeck.engine.bench.timing import Bench
from maxdeck.engine.jobs import tuned
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.memory_check import out_of_memory_explained
from maxdeck.engine.jobs.resolve import REMAT_LADDER
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.plan.remat import OFFLOADED_UNDER

Settings = dict[str, Any]
_MAX_TIME_RATIO = 0.97  # A change must beat this fraction of the best time, or it counts as noise.


def tune(bench: Bench) -> list[dict[str, Any]]:
    """Tunes one change at a time by the step's time, and caches the best values. Returns every trial of the step."""
    job = bench.job()
    given = bench.config.flat()
    best = {name: job.config.flat()[name] for name in tuned.TUNED_KEYS if given[name] is None}
    bench.on_phase("timing the step as it is")
    with out_of_memory_explained(job):
        best_seconds = bench.step_seconds(job)
    tried: list[dict[str, Any]] = [{"change": {}, "seconds": best_seconds, "kept": True}]
    for change in _changes(bench, job, best):
        bench.on_phase("trying " + " ".join(f"{name}={value}" for name, value in change.items()))
        seconds = _if_it_fits(partial(_step_seconds, bench, best | change))
        is_kept = seconds < _MAX_TIME_RATIO * best_seconds
        if is_kept:
            best.update(change)
            best_seconds = seconds
        tried.append({"change": change, "seconds": seconds if seconds < math.inf else None, "kept": is_kept})
    tuned.remember(job.tuning_key, best)
    return tried


def _step_seconds(bench: Bench, settings: Settings) -> float:
    return bench.step_seconds(bench.job(**settings))


def _if_it_fits(timing: Callable[[], float]) -> float:
    """Returns a time, or infinity if the program does not fit in the device's memory or in its VMEM."""
    try:
        return timing()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf


def _changes(bench: Bench, job: Job, best: Settings) -> Iterator[Settings]:
    """Yields the changes to try. The caller keeps `best` current, and it holds only the keys that may change."""
    for name, values in _alternatives(job).items():
        yield from [{name: value} for value in values if name in best and value != best[name]]
    for kernel, alternatives in _block_alternatives(job).items():
        free = {name: values for name, values in alternatives.items() if name in best}
        if change := _fastest_blocks(bench, bench.job(**best), kernel, free):
            yield change


def _alternatives(job: Job) -> dict[str, Sequence[Any]]:
    """Returns the values to try for each key. A CPU gives no out-of-memory error, so it tries nothing much larger."""
    build = job.trainer.model.build
    length = job.config.data.max_target_length
    tokens = job.config.batch.per_device_batch_size * length
    is_cpu = job.layout.platform == "cpu"
    ladder: Sequence[str] = (*REMAT_LADDER, *OFFLOADED_UNDER)
    if is_cpu:
        ladder = REMAT_LADDER[REMAT_LADDER.index(build.remat_policy) :] if build.remat_policy in REMAT_LADDER else ()
    blocks = {"splash": (256, 512, 1024, 2048), "xla": (128, 256, 512, 1024)}.get(build.attention, ())
    tiles = {
        "megablox": (128, 256, 512, 1024),
        "tiles": (32, 64, 128) if is_cpu else (128, 256, 512),
    }
    return {
        "remat_policy": ladder,
        "scan_layers": (False, True),
        "attention_block": [n for n in blocks if min(length / 32, 512) <= n <= length],
        "expert_tile": tiles.get(kernels_of(job.trainer.model).get("experts", ""), ()),
        "loss_chunk_tokens": [n for n in ((256, 1024) if is_cpu else (1024, 2048, 8192)) if n < tokens],
    }


def _block_alternatives(job: Job) -> dict[str, dict[str, Sequence[Any]]]:
    """Returns the values to try for MaxText's block-size keys, by the name of the kernel's trial."""
    names = [name for name, _ in job.config.kernels]
    found = dict[str, dict[str, Sequence[Any]]]()
    if job.trainer.model.build.attention == "splash":
        blocks = [n for n in (512, 1024, 2048) if n <= job.config.data.max_target_length]
        found["attention"] = {"sa_use_fused_bwd_kernel": (False, True)}
        found["attention"] |= {name: blocks for name in names if name.startswith("sa_block")}
    if kernels_of(job.trainer.model).get("experts") == "megablox":
        sides, rows = (512, 1024, 2048), (256, 512, 1024)
        found["experts"] = {name: rows if name.endswith("seq") else sides for name in names if "_tile_" in name}
    return found


def _fastest_blocks(bench: Bench, job: Job, kernel: str, alternatives: dict[str, Sequence[Any]]) -> Settings:
    """Tunes a kernel's keys by the time of that kernel alone, which compiles far faster than the step."""
    build = job.trainer.model.build

    def seconds(settings: Settings) -> float:
        model = job.model_spec.build(replace(build, kernels=build.kernels.model_copy(update=settings)))
        trials = [(trial, calls) for trial, calls in bench.trials(job, model) if trial.name.startswith(kernel)]
        return _if_it_fits(lambda: sum(calls * bench.trial_seconds(trial) for trial, calls in trials))

    best: Settings = {}
    best_seconds = seconds(best)
    for name, values in alternatives.items():
        for value in values:
            bench.on_phase(f"timing {kernel} with {name}={value}")
            if (taken := seconds(best | {name: value})) < _MAX_TIME_RATIO * best_seconds:
                best[name] = value
                best_seconds = taken
    return best
