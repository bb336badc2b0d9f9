"""Samples completions from the model that is being trained, with its weights sharded for decoding."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from maxdeck.engine.checkpoints.base_adapter import add_base_adapters, store_in_float32
from maxdeck.engine.config.schema import Config, HardwareConfig
from maxdeck.engine.infer.decoding import scheduler_for
from maxdeck.engine.infer.loading import LoadedModel
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.linear import transpose_kernels
from maxdeck.engine.layers.lora import BASE_A
from maxdeck.engine.layers.state import Arrays, array_specs, canonical_shapes, quantized_struct
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.sampler_plan import MAX_CONCURRENT_ROLLOUTS, sampler_tensor_ways
from maxdeck.engine.train.step import TrainState

if TYPE_CHECKING:
    from maxdeck.engine.jobs.job import Job


def _layout(config: Config, training_layout: Layout) -> Layout:
    devices = sorted(training_layout.mesh.devices.flat, key=lambda x: x.id)
    replicas = config.section(RlConfig).rollout_data_parallelism
    ways = sampler_tensor_ways(config, len(devices))
    return Layout(make_mesh(HardwareConfig(ici_tensor_parallelism=ways, ici_data_parallelism=replicas), devices))


class Actor:
    """Holds the sampler's copy of the model. `build_model` builds the job's model with other options."""

    def __init__(self, job: "Job", build_model: Callable[[Build], Decoder]) -> None:
        build = job.trainer.model.build
        quantization = job.trainer.packing
        trained = job.trainer.optimizer.specs
        self._job = job
        layout = _layout(job.config, job.layout)
        stages = job.layout.mesh.shape["pipeline"]
        build = replace(build, layout=layout, weight_dtype=build.dtype, remat_policy="none", stages=stages)
        self._model = build_model(build)
        specs = array_specs(job.trainer.model)
        shapes = canonical_shapes(specs)
        add_base_adapters(self._model, lambda kernel: shapes.get(kernel.removesuffix(".kernel") + BASE_A, (0,))[-1])
        store_in_float32(self._model, (name for name, spec in specs.items() if spec.struct.dtype == "float32"))
        self._structs = {
            name: quantized_struct(spec, "" if name in trained else quantization)
            for name, spec in array_specs(self._model).items()
        }
        self._transposes = (layout.platform, layout.mesh.size) == ("cpu", 1) and not quantization
        self._sampler_weights = jax.jit(self.sampler_weights)
        self._scheduler: Scheduler | None = None

    def sampler_weights(self, arrays: Arrays) -> dict[str, Any]:
        """Casts the training weights to the sampler's dtypes, and on one CPU device transposes its kernels."""
        cast = jax.tree.map(lambda x, struct: x.astype(struct.dtype), arrays, self._structs)
        if self._transposes:
            transpose_kernels(self._model, cast)
        return cast

    def with_weights(self, state: TrainState) -> Scheduler:
        """Copies the current weights to the sampler, and returns its scheduler."""
        arrays = self._sampler_weights(state.weights | state.buffers)
        config = self._job.config
        if not self._transposes:  # Outside the compiled function, since two meshes may order the devices differently.
            arrays = jax.device_put(arrays, jax.tree.map(lambda x: x.sharding, self._structs))
        if self._scheduler is None:
            self._scheduler = scheduler_for(
                config,
                [LoadedModel(self._model, arrays, [])],
                None,
                min(config.batch.global_batch_size, MAX_CONCURRENT_ROLLOUTS),
                config.data.max_target_length,
                keeps_routes=config.section(RlConfig).router_replay,
            )
        self._scheduler.use_weights(arrays)
        return self._scheduler
