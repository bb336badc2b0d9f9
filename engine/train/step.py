"""Defines the training step and the evaluation step, as pure functions of the state and a batch."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.data.loader.batches import rows_and_known
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, ArraySpec, array_specs, arrays_of, bind, quantized_struct
from maxdeck.engine.objectives.objective import NeedsWholeBatch, Objective, Stats, SumOverBatch, Terms
from maxdeck.engine.parallel.allocator import keep_freed_memory
from maxdeck.engine.parallel.compilation_cache import with_scopes_in_cache_key
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.parallel.statistics import added
from maxdeck.engine.train import spike_guard
from maxdeck.engine.train.optimizers.base import Optimizer, Slots
from maxdeck.engine.train.optimizers.hyperparameters import Hyperparameters

# libtpu then starts a scanned layer's all-gathers one trip early, in the forward and the backward loop.
_GATHERING_AHEAD = {"xla_tpu_enable_ici_ag_pipelining": True, "xla_tpu_enable_ag_backward_pipelining": True}
# With XLA's Triton matmuls, an FP8 job takes minutes to start. cuBLAS has kernels for 8 bits that need no compiling.
_CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False}
# Inside a CUDA graph, a trace does not say which operation a kernel of cuBLAS or cuDNN belongs to.
_NO_GRAPHS_IN_TRACES = {"xla_enable_command_buffers_during_profiling": False}


class TrainState(NamedTuple):
    """Holds all that a step reads and changes on the devices."""

    step: Any  # The updates done, which is also the number of the next step.
    key: Any  # Raw PRNG key data. Each step folds its number in.
    weights: Arrays  # The trained weights.
    buffers: Arrays  # Buffers and frozen weights.
    slots: Slots  # The optimizer state, by slot (such as "mu") and then by weight.
    hyperparameters: Hyperparameters  # From the config. Checkpoints do not store them.
    history: spike_guard.History | None = None  # It is None unless steps may be skipped.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Metrics:
    """Holds a step's scalars as one array, so that the host fetches them in one transfer."""

    values: Array
    names: tuple[str, ...] = field(metadata={"static": True})

    def fetch(self) -> dict[str, float]:
        """Copies the metrics to the host."""
        return dict(zip(self.names, np.asarray(self.values).tolist(), strict=True))


class Update(NamedTuple):
    """Holds the result of the gradient computation and the optimizer's update."""

    weights: Arrays
    slots: Slots
    logged: Arrays
    stats: Stats
    gradients: Arrays  # Before clipping. The training step does not return them.


def _key_of(state: TrainState) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)


def _signature(frozen: Any, batch: Any) -> object:
    arrays, structure = jax.tree.flatten((frozen, batch))
    return structure, *((x.shape, x.dtype, getattr(x, "sharding", None)) for x in arrays)


def _compile(lowered: jax.stages.Lowered, started: float) -> tuple[jax.stages.Compiled, float]:
    """Returns the compiled program, and the seconds since `started`."""
    compiled = lowered.compile()
    return compiled, time.perf_counter() - started


@dataclass(frozen=True)
class Trainer:
    """Combines a model, an objective and an optimizer into the steps that the loop runs."""

    model: Decoder  # It has the model's structure, and no values.
    objective: Objective
    optimizer: Optimizer
    microbatches: int = 1
    packing: str = ""  # The weight quantization of the frozen matrices, under QLoRA.
    saves_frozen: bool = True  # A LoRA run's checkpoints name their base model instead.
    skips_empty: bool = False  # Whether batches fill the first microbatches, so that the empty ones can be skipped.
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    passes_progress: bool = False  # Whether the objective takes the share of the run that is done as its step.

    @property
    def layout(self) -> Layout:
        """Returns the mesh with its sharding rules."""
        return self.model.build.layout

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        """Returns XLA's options for a program that computes gradients."""
        build = self.model.build
        if self.layout.platform == "gpu":
            return _NO_GRAPHS_IN_TRACES | (_CUBLAS_ONLY if build.quantization else {})
        return _GATHERING_AHEAD if build.parallel.gather_weights_ahead else None

    def train_step(self, state: TrainState, frozen: Any, batch: Any) -> tuple[TrainState, Metrics]:
        """Performs one optimizer update on a global batch. Returns the new state and the step's metrics."""
        state = self._on_devices(state)
        weights, slots, logged, stats, _ = self._update(state, frozen, batch, _key_of(state))

        # Layers now update their own state, such as router biases and QK-Clip. Frozen weights must stay as they are.
        model = bind(self.model, weights | state.buffers)
        layer_metrics = model.after_step(stats.layers)
        specs = array_specs(self.model)
        frozen_weights = [name for name, spec in specs.items() if spec.role != "buffer" and name not in weights]
        arrays = arrays_of(model) | {name: state.buffers[name] for name in frozen_weights}
        weights = {name: arrays[name] for name in weights}
        buffers = {name: arrays[name] for name in state.buffers}

        per_token = {name: total / jnp.maximum(stats.tokens, 1) for name, total in stats.per_token.items()}
        averaged = {name: total / jnp.maximum(count, 1) for name, (total, count) in stats.averaged.items()}
        logged = {**logged, "tokens": stats.tokens, **per_token, **averaged, **layer_metrics}
        changed = (weights, buffers, slots)
        history = state.history
        if history:
            skips, history = spike_guard.should_skip(self.recovery, history, logged["loss"], logged["grad_norm"])
            # A named step is no news: it counts neither toward the recent mean nor toward max_skipped_steps.
            is_named = spike_guard.is_named(self.recovery, state.step)
            history = spike_guard.keep_old_if_skipped(is_named, history, state.history)
            skips |= is_named
            changed = spike_guard.keep_old_if_skipped(skips, changed, (state.weights, state.buffers, state.slots))
            logged |= {"skipped": skips, "recently_skipped": history.skipped.sum()}
        packed = Metrics(jnp.array(list(logged.values()), jnp.float32), tuple(logged))
        return TrainState(state.step + 1, state.key, *changed, state.hyperparameters, history), packed

    def compute_update(self, state: TrainState, frozen: Any, batch: Any) -> Update:
        """Returns the update that `train_step` would make, with its gradients, for a program that only measures."""
        return self._update(self._on_devices(state), frozen, batch, _key_of(state))

    def _on_devices(self, state: TrainState) -> TrainState:
        if not self.optimizer.placement.optimizer_memory_host_offload:
            return state
        return state._replace(slots=jax.device_put(state.slots, jax.memory.Space.Device))

    def _update(self, state: TrainState, frozen: Any, batch: Any, step_key: Array) -> Update:
        """Accumulates gradients over the microbatches, and applies the optimizer.

        Each loss term is divided by its count over the global batch, so the gradient does not depend on the split.
        """
        counts = self.objective.weights(batch)
        objective = self._objective_for(state, frozen, batch, self._sum_over_microbatches)

        def microbatch_loss(weights: Arrays, microbatch: Any, key: Array) -> tuple[Array, Any]:
            model = bind(self.model, weights | state.buffers)
            sums, stats = objective.loss(model, frozen, microbatch, key, self._objective_step(state))
            return jnp.stack([total / jnp.maximum(counts[term], 1) for term, total in sums.items()]).sum(), stats

        def differentiate(microbatch: Any, index: Array) -> Any:
            key = jax.random.fold_in(step_key, index)
            outputs, gradients = jax.value_and_grad(microbatch_loss, has_aux=True)(state.weights, microbatch, key)
            return outputs, self.optimizer.cast_and_shard(gradients)

        (loss, stats), gradients = self._sum_over_microbatches(differentiate, batch)
        weights, slots, metrics = self._apply(state, frozen, gradients)
        return Update(weights, slots, {"loss": loss, **metrics}, stats, gradients)

    def _apply(self, state: TrainState, frozen: Any, gradients: Arrays) -> tuple[Arrays, Slots, Arrays]:
        return self.optimizer.update(state.weights, state.slots, gradients, state.step, state.hyperparameters)

    def _objective_for(self, state: TrainState, frozen: Any, batch: Any, summed: SumOverBatch) -> Objective:
        if not isinstance(self.objective, NeedsWholeBatch):
            return self.objective
        return self.objective.for_batch(bind(self.model, state.weights | state.buffers), frozen, batch, summed)

    def _objective_step(self, state: TrainState) -> Array:
        return state.step / jnp.maximum(state.hyperparameters.steps, 1) if self.passes_progress else state.step

    def eval_step(self, state: TrainState, frozen: Any, batch: Any) -> tuple[Terms, Terms, dict[str, Any]]:
        """Returns each loss term's sum and count, and the sums and counts of the objective's other averages."""
        model = bind(self.model, state.weights | state.buffers)
        objective = self._objective_for(state, frozen, batch, self._sum_over_batch)

        def of_part(part: Any, _: Array) -> tuple[Terms, dict[str, Any]]:
            sums, stats = objective.loss(model, frozen, part, None, self._objective_step(state))
            return sums, stats.averaged

        sums, averaged = self._sum_over_batch(of_part, batch)
        return sums, self.objective.weights(batch), averaged

    def slot_specs(self) -> dict[str, dict[str, ArraySpec]]:
        """Returns the specs of the optimizer state, by slot and then by weight."""
        return self.optimizer.slot_specs()

    def abstract_state(self) -> TrainState:
        """Returns the state's shapes, dtypes and shardings, without values."""
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.layout.replicated)
        key = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=self.layout.replicated)
        weights, slots = jax.tree.map(lambda spec: spec.struct, (dict(self.optimizer.specs), self.slot_specs()))
        others = {
            name: quantized_struct(x, self.packing)
            for name, x in array_specs(self.model).items()
            if name not in weights
        }
        replicated = (self.optimizer.hyperparameters(), self.history_from({}))
        scalars, history = jax.tree.map(lambda x: step.update(shape=x.shape, dtype=x.dtype), replicated)
        return TrainState(step, key, weights, others, slots, scalars, history)

    def history_from(self, stored: dict[str, Any]) -> spike_guard.History | None:
        """Returns the spike guard's history from its stored form, or None if the guard is off."""
        return spike_guard.from_stored(self.recovery, stored) if self.recovery.skips else None

    def saved_specs(self) -> dict[str, ArraySpec]:
        """Returns the specs of the model's arrays that a checkpoint holds."""
        specs = array_specs(self.model)
        trained = self.optimizer.specs
        return {name: x for name, x in specs.items() if self.saves_frozen or name in trained or x.role == "buffer"}

    def lower_train_step(self, frozen: Any, batch: Any) -> jax.stages.Lowered:
        """Lowers the step ahead of time, so that it cannot recompile, and returns the state sharded as it takes it."""
        state = self.abstract_state()
        shardings = (jax.tree.map(lambda struct: struct.sharding, state), self.layout.replicated)
        step = jax.jit(
            self.train_step, donate_argnums=0, out_shardings=shardings, compiler_options=self.compiler_options
        )
        return with_scopes_in_cache_key(step.lower(state, frozen, batch))

    def start_compiling(self, frozen: Any, batch: Any) -> None:
        """Traces the step for these abstract arrays, and compiles it in a thread that `compile_train_step` joins."""
        started = time.perf_counter()
        lowered = self.lower_train_step(frozen, batch)
        thread = ThreadPoolExecutor(1, "compile")
        self._compiling[_signature(frozen, batch)] = thread.submit(_compile, lowered, started)
        thread.shutdown(wait=False)

    def compile_train_step(self, frozen: Any, batch: Any) -> jax.stages.Compiled:
        """Compiles the step for batches like this one, unless it has already. The compiled step donates its state."""
        signature = _signature(frozen, batch)
        if signature in self._compiling:
            self._compiled_steps[signature] = self._compiling.pop(signature).result()
        if signature not in self._compiled_steps:
            started = time.perf_counter()
            self._compiled_steps[signature] = _compile(self.lower_train_step(frozen, batch), started)
        step, _ = self._compiled_steps[signature]
        if self.layout.platform == "cpu" and (memory := step.memory_analysis()):
            keep_freed_memory(memory.temp_size_in_bytes * self.layout.mesh.size)
        return step

    @cached_property
    def jitted_eval_step(self) -> Callable[..., Any]:
        """Returns `eval_step` under `jax.jit`, which keeps its programs for as long as this trainer lives."""
        return jax.jit(self.eval_step)

    @property
    def compile_seconds(self) -> float:
        """Returns how long tracing and compiling the training step took, or 0 if it has not been compiled."""
        return max((seconds for _, seconds in self._compiled_steps.values()), default=0)

    @cached_property
    def _compiled_steps(self) -> dict[object, tuple[jax.stages.Compiled, float]]:
        return {}

    @cached_property
    def _compiling(self) -> dict[object, Future[tuple[jax.stages.Compiled, float]]]:
        return {}

    def _sum_over_batch(self, function: Callable[[Any, Array], Any], batch: Any) -> Any:
        return self._sum_over_microbatches(function, batch)

    def _sum_over_microbatches(self, function: Callable[[Any, Array], Any], batch: Any) -> Any:
        if self.microbatches == 1:
            return function(batch, jnp.int32(0))

        def split(x: Array) -> Array:  # Every nth row, so that no row changes its device.
            parts = x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1)
            return self.model.build.layout.constrain(parts, None, "batch", *[None] * (x.ndim - 1))

        def add(total: Any, inputs: tuple[Any, Array]) -> tuple[Any, None]:
            return added(total, function(*inputs)), None

        inputs = (jax.tree.map(split, batch), jnp.arange(self.microbatches))
        shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], inputs))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        if not self.skips_empty:
            return jax.lax.scan(add, zeros, inputs)[0]
        used = rows_and_known(inputs[0])[0].segments.any((1, 2)).sum()
        return jax.lax.fori_loop(0, used, lambda n, total: add(total, jax.tree.map(lambda x: x[n], inputs))[0], zeros)
