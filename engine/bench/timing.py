"""Times a job's step and kernels on synthetic tokens against a plain matmul."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from maxdeck.engine.bench.kernels import KernelTrial, trials
from maxdeck.engine.config.data import DATA_KEYS
from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.schema import Config, keys_with
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.jobs.build import build_job, training_mesh
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.memory_check import out_of_memory_explained
from maxdeck.engine.jobs.resolve import KEYS_THAT_NEED_EVALUATION
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import array_specs, initial_arrays, quantized_array
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.train.saved_state import first_state

_MIN_TIMING_SECONDS = 0.02  # Faster calls are queued together, which hides their dispatch time.


def median_seconds(call: Callable[[], Any], repeats: int, *, may_queue: bool = True) -> float:
    """Returns the median time of a call, after a warm-up. With `may_queue`, fast calls are timed in batches."""

    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / calls

    timed(1)  # It may compile.
    seconds = timed(1)
    calls = 1 + int(_MIN_TIMING_SECONDS / seconds) if may_queue else 1
    return statistics.median(timed(calls) for _ in range(repeats))


def _microbatch_rows(job: Job) -> int:
    microbatches = job.trainer.microbatches
    return job.layout.plan.padded_rows(job.config.batch.global_batch_size, microbatches) // microbatches


@dataclass(frozen=True)
class Bench:
    """Times a job on some devices. `on_phase` is told what is being timed."""

    config: Config  # As it was given.
    devices: Sequence[jax.Device]
    repeats: int
    on_phase: Callable[[str], None]

    def job(self, **settings: Any) -> Job:
        """Plans the job as `maxdeck train` would for a new run, but with synthetic data and random weights."""
        config = self.config.reset(
            [
                *DATA_KEYS,
                *keys_with(Tag.EVALUATION_DATA),
                "enable_rampup_batch_size",
                "load_parameters_path",
                "load_full_state_path",
            ]
        )
        config = config.reset(["tokenizer_path", "lora_restore_path", "eval_interval", "keep_best_checkpoints"])
        config = config.reset(KEYS_THAT_NEED_EVALUATION)
        config = config.updated(dataset_type="synthetic", steps=1000, **settings)
        with tempfile.TemporaryDirectory() as folder:
            return build_job(config, RunFolder(Path(folder, "bench")), training_mesh(config, self.devices))

    def seconds(self, call: Callable[[], Any]) -> float:
        """Returns a call's median time. CPU calls are not queued, since queued collectives can deadlock there."""
        return median_seconds(call, self.repeats, may_queue=self.devices[0].platform != "cpu")

    def step_seconds(self, job: Job) -> float:
        """Compiles the job's training step, and returns its median time."""
        rows = job.config.kind.dummy_batch(job.trainer, next(iter(job.dataset.batches())))
        batch = to_devices(rows, job.layout, job.trainer.microbatches)
        theirs, packing = job.kind.frozen_specs(job.trainer)
        frozen = {name: quantized_array(x, theirs[name], packing) for name, x in initial_arrays(theirs, 0).items()}
        step = job.trainer.compile_train_step(frozen, batch)
        specs = array_specs(job.trainer.model)
        trained = job.trainer.optimizer.specs
        form = job.trainer.packing
        arrays = {
            n: x if n in trained else quantized_array(x, specs[n], form) for n, x in initial_arrays(specs, 0).items()
        }
        state = first_state(job.trainer, arrays, 0)

        def call() -> Any:
            nonlocal state
            state, metrics = step(state, frozen, batch)
            return metrics

        return self.seconds(call)

    def ceiling(self, dtype: str) -> float:
        """Returns one device's TFLOP/s on a large matmul."""
        side = 2048 if self.devices[0].platform == "cpu" else 8192
        x = jax.device_put(jax.random.normal(jax.random.key(0), (side, side), dtype), self.devices[0])
        return 2 * side**3 / self.seconds(partial(jax.jit(jnp.matmul), x, x)) / 1e12

    def trials(self, job: Job, model: Decoder) -> Iterator[tuple[KernelTrial, int]]:
        """Yields the trial of each of the model's kernels for one microbatch, and its number of calls."""
        rows = _microbatch_rows(job) * model.build.layout.ways("batch") // job.layout.ways("batch")
        return trials(model, rows, job.config.data.max_target_length)

    def trial_seconds(self, trial: KernelTrial) -> float:
        """Returns the median time of a kernel's forward and backward passes together."""

        def forward_and_backward(inputs: Any, cotangent: jax.Array) -> Any:
            value, pull_back = jax.vjp(trial.function, *inputs)
            return value, pull_back(cotangent)

        return self.seconds(
            partial(jax.jit(forward_and_backward), trial.inputs, jax.jit(trial.function)(*trial.inputs))
        )

    def report(self, job: Job) -> dict[str, Any]:
        """Times the matmul, the step and each kernel, and returns the results as `--json` prints them."""
        config = job.config
        model = job.trainer.model
        size = job.layout.mesh.size
        rows = config.batch.global_batch_size
        length = config.data.max_target_length
        self.on_phase("timing a matmul")
        ceiling = self.ceiling(model.build.dtype)

        def speed(seconds: float, flops: float) -> dict[str, float]:
            tflops = flops / seconds / size / 1e12
            return {"seconds": seconds, "tflops_per_device": tflops, "share_of_ceiling": tflops / ceiling}

        self.on_phase("timing the step")
        with out_of_memory_explained(job):
            seconds = self.step_seconds(job)
        step = speed(seconds, rows * length * job.flops_per_token)
        timed = []
        for trial, count in self.trials(job, model):
            self.on_phase(f"timing {trial.name}")
            found = speed(self.trial_seconds(trial), 3 * trial.flops * _microbatch_rows(job) * length)
            timed.append({"name": trial.name, "calls": count * job.trainer.microbatches, **found})
        step["tokens_per_second"] = rows * length / seconds
        return {"job": job.facts(), "ceiling_tflops": ceiling, "step": step, "kernels": timed}
