"""AdamW with clipping, and its learning-rate schedule. State is kept by slot and name, as checkpoints store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxdeck.engine.config.schema import OptimizerConfig, ParallelConfig
from maxdeck.engine.layers.state import Arrays, ArraySpec
from maxdeck.engine.parallel.layout import also_over_data

Slots = dict[str, Arrays]


def learning_rate(config: OptimizerConfig, steps: int, step: Array) -> Array:
    """MaxText's schedules: up from 0, down to the final fraction at the schedule's last step, and 0 after it."""
    length, warmup = config.schedule_steps(steps)
    is_wsd = config.lr_schedule_type == "wsd"
    decay_start = length - int(length * config.wsd_decay_steps_fraction) if is_wsd else warmup
    progress = jnp.clip((step - decay_start) / max(length - decay_start - 1, 1), 0, 1)
    left = 1 - progress if is_wsd and config.wsd_decay_style == "linear" else (1 + jnp.cos(jnp.pi * progress)) / 2
    decayed = left + (1 - left) * config.learning_rate_final_fraction
    return config.learning_rate * jnp.where(step < warmup, step / max(warmup, 1), decayed * (step < length))


@dataclass(frozen=True)
class AdamW:
    config: OptimizerConfig
    steps: int
    specs: Mapping[str, ArraySpec]  # Of the trained weights.
    placement: ParallelConfig = field(default_factory=ParallelConfig)

    def slot_specs(self) -> dict[str, dict[str, ArraySpec]]:
        """Moments are float32 whatever the weights are, and start at zero."""

        def moment(spec: ArraySpec) -> ArraySpec:
            sharding = self._moment_sharding(spec)
            if self.placement.optimizer_memory_host_offload:
                sharding = sharding.with_memory_kind("pinned_host")
            return replace(
                spec, struct=spec.struct.update(dtype=jnp.float32, sharding=sharding), mean=0.0, std=0.0, draw=None
            )

        moments = {name: moment(spec) for name, spec in self.specs.items()}
        return {"mu": moments, "nu": moments}

    def as_moments(self, gradients: Arrays) -> Arrays:
        return {
            name: jax.lax.with_sharding_constraint(x.astype(jnp.float32), self._moment_sharding(self.specs[name]))
            for name, x in gradients.items()
        }

    def _moment_sharding(self, spec: ArraySpec) -> Any:
        if not self.placement.shard_optimizer_over_data:
            return spec.struct.sharding
        return also_over_data(spec.struct.sharding, spec.struct.shape, spec.is_stacked)

    def update(self, weights: Arrays, slots: Slots, gradients: Arrays, step: Array) -> tuple[Arrays, Slots, Arrays]:
        """The new weights and slots, and what to log."""
        config, rate = self.config, learning_rate(self.config, self.steps, step)
        norm = optax.tree.norm(gradients)
        if threshold := config.gradient_clipping_threshold:
            gradients = optax.tree.scale(threshold / jnp.maximum(norm, threshold), gradients)
        adam = optax.scale_by_adam(config.adam_b1, config.adam_b2, config.adam_eps, config.adam_eps_root)
        directions, moments = adam.update(gradients, optax.ScaleByAdamState(count=step, **slots))

        def moved(weight: Array, direction: Array, spec: ArraySpec) -> Array:
            decay = config.adam_weight_decay if spec.role in config.weight_decay_roles else 0.0
            exact = weight.astype(jnp.float32)
            return (exact - rate * (direction + decay * exact)).astype(weight.dtype)

        weights = jax.tree.map(moved, weights, directions, dict(self.specs))
        return weights, {"mu": moments.mu, "nu": moments.nu}, {"learning_rate": rate, "grad_norm": norm}
