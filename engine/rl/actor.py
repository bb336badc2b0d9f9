"""Holds the sampler's copy of the model that is being trained, with its weights sharded for decoding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from maxdeck.engine.checkpoints.base_adapter import add_base_adapters, store_in_float32
from maxdeck.engine.config.axes import AXES
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import scheduler_for
from maxdeck.engine.infer.loading import LoadedModel
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.linear import dora_projections, transpose_kernels, with_fixed_gains
from maxdeck.engine.layers.lora import BASE_A, BASE_GAINS
from maxdeck.engine.layers.state import Arrays, array_specs, bind, canonical_shapes, quantized_struct
from maxdeck.engine.parallel.devices import opened_devices
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.sampler_plan import SamplerMesh, by_host, sampler_mesh, sampler_slots, split_devices
from maxdeck.engine.train.step import TrainState

if TYPE_CHECKING:
    from maxdeck.engine.jobs.job import Job


class Actor:
    """Holds this host's sampler. `build_model` builds the job's model with other options.

    Each host has a sampler of its own, so that hosts decode and call tools without waiting for each other. Only a model
    that is sharded across hosts has one sampler, which all hosts drive in step.
    """

    def __init__(self, job: "Job", build_model: Callable[[Build], Decoder]) -> None:
        self._config = job.config
        self._settings = job.config.section(RlConfig)
        training_devices = [*job.layout.mesh.devices.flat]
        devices: Sequence[jax.Device] = training_devices
        if self._settings.splits_devices:
            _, devices = split_devices(job.config, opened_devices(job.config.hardware, job.layout.platform))
        hosts = by_host(devices)
        self._shape = sampler_mesh(job.config, len(devices), len(hosts))
        self.spans_hosts = self._shape.samplers < len(hosts)
        if self.spans_hosts and (self._settings.environment_path or self._settings.off_policy_steps):
            raise InputError(
                "A sampler that is sharded across hosts supports neither environment_path nor off_policy_steps. Remove "
                "rollout_tensor_parallelism and rollout_data_parallelism, so that each host has its own."
            )
        self.local_devices = next(own for own in hosts if own[0].process_index == jax.process_index())
        self._layout = Layout(_mesh(hosts if self.spans_hosts else [self.local_devices], self._shape))
        self._staging = _staging_mesh(training_devices, self._shape) if self._shape.samplers > 1 else None

        build = job.trainer.model.build
        stages = job.layout.mesh.shape["pipeline"]
        build = replace(build, layout=self._layout, weight_dtype=build.dtype, remat_policy="none", stages=stages)
        self._model = build_model(build)
        specs = array_specs(job.trainer.model)
        shapes = canonical_shapes(specs)
        add_base_adapters(
            self._model,
            lambda kernel: shapes.get(kernel.removesuffix(".kernel") + BASE_A, (0,))[-1],
            lambda kernel: kernel.removesuffix(".kernel") + BASE_GAINS in shapes,
        )
        store_in_float32(self._model, (name for name, spec in specs.items() if spec.struct.dtype == "float32"))
        self._trained_model = job.trainer.model
        for module in dora_projections(self._model).values():
            assert module.lora is not None
            module.add_gains(module.lora)
        quantization = job.trainer.packing
        self._structs = {
            name: quantized_struct(spec, "" if name in job.trainer.optimizer.specs else quantization)
            for name, spec in array_specs(self._model).items()
        }
        self._transposes = (self._layout.platform, self._layout.mesh.size) == ("cpu", 1) and not quantization
        self._sampler_weights = jax.jit(self.sampler_weights)
        self._scheduler: Scheduler | None = None
        self.weights_step: int | None = None  # The updates that the sampler's weights have had.

    @property
    def scheduler(self) -> Scheduler:
        """Returns the sampler's scheduler, once it has weights."""
        assert self._scheduler is not None
        return self._scheduler

    def sampler_weights(self, arrays: Arrays) -> dict[str, Any]:
        """Casts the training weights to the sampler's dtypes, and on one CPU device transposes its kernels."""
        arrays = with_fixed_gains(bind(self._trained_model, arrays), arrays)
        cast = jax.tree.map(lambda x, struct: x.astype(struct.dtype), arrays, self._structs)
        if self._transposes:
            transpose_kernels(self._model, cast)
        return cast

    def load(self, state: TrainState, step: int) -> None:
        """Starts to copy the weights, which have had `step` updates, to the sampler. Every host must call it."""
        arrays = self._sampler_weights(state.weights | state.buffers)
        if self._transposes:
            shardings = jax.tree.map(lambda _: self._layout.replicated, arrays)
        else:
            shardings = jax.tree.map(lambda struct: struct.sharding, self._structs)
        if self._staging is not None:
            arrays = _on_this_host(arrays, shardings, self._staging)
        # This is outside the compiled function, since two meshes may have other devices, or another order of them.
        arrays = jax.device_put(arrays, shardings)
        if self._scheduler is None:
            self._scheduler = scheduler_for(
                self._config,
                [LoadedModel(self._model, arrays, [])],
                None,
                sampler_slots(self._config, self._shape.samplers),
                self._config.data.max_target_length,
                keeps_routes=self._settings.router_replay,
            )
        self._scheduler.use_weights(arrays)
        self.weights_step = step


def _mesh(hosts: Sequence[Sequence[jax.Device]], shape: SamplerMesh) -> Mesh:
    """Returns the sampler's mesh. Tensor parallelism is innermost, and so stays within a host where it can."""
    sizes = {"data": shape.replicas, "fsdp": shape.fsdp, "tensor": shape.tensor}
    return Mesh(np.reshape(hosts, [sizes.get(axis, 1) for axis in AXES]), AXES)


def _staging_mesh(training_devices: Sequence[jax.Device], sampler: SamplerMesh) -> Mesh:
    """Returns a mesh of the trainer's devices, whose part on each host has the sampler's shape as far as it can."""
    hosts = by_host(training_devices)
    local = len(hosts[0])
    tensor = math.gcd(sampler.tensor, local)
    fsdp = math.gcd(sampler.fsdp, local // tensor)
    shape = SamplerMesh(len(hosts), local // (tensor * fsdp), fsdp, tensor)
    return Mesh(np.stack([_mesh([own], shape).devices for own in hosts]), ("host", *AXES))


def _on_this_host(arrays: Any, shardings: Any, staging: Mesh) -> Any:
    """Gathers a whole copy of the arrays on each host, and returns this host's as arrays of its own devices."""

    def local(array: jax.Array, sharding: NamedSharding) -> jax.Array:
        own = NamedSharding(staging.local_mesh, sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, own, [x.data for x in array.addressable_shards])

    gathered = jax.device_put(arrays, jax.tree.map(lambda x: NamedSharding(staging, x.spec), shardings))
    return jax.tree.map(local, gathered, shardings)
