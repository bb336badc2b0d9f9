"""Defines the scalars that the compiled step takes as inputs, and the learning-rate schedule that they describe.

They are not constants of the program, so a live run can change them and jobs that differ only in them share one
compiled step. They come from the config at every start, and no checkpoint stores them.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.config.optimizer import OptimizerConfig

_DECAYS = ("cosine", "linear", "constant", "inverse_sqrt")
_TIMESCALE_WITHOUT_WARMUP = 10_000  # As in transformers.


class Hyperparameters(NamedTuple):
    """Holds the run's length and the optimizer's scalars. A field with the name of a config key has its value."""

    steps: Any
    schedule_steps: Any
    warmup_steps: Any
    decay_start: Any
    decay_steps: Any
    decay: Any  # An index into `_DECAYS`.
    cooldown_steps: Any
    learning_rate: Any
    learning_rate_final_fraction: Any
    cooldown_final_fraction: Any
    gradient_clipping_threshold: Any
    adam_b1: Any
    adam_b2: Any
    adam_eps: Any
    adam_eps_root: Any
    adam_weight_decay: Any
    muon_beta: Any
    muon_weight_decay: Any

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> Self:
        """Returns the values for a run of `steps`, as NumPy scalars."""
        length, warmup = config.schedule_steps(steps)
        is_wsd = config.lr_schedule_type == "wsd"
        decay_start = length - int(length * config.wsd_decay_steps_fraction) if is_wsd else warmup
        given = config.model_dump(include=set(cls._fields) - {"cooldown_steps", "warmup_steps"})
        return cls(
            steps=np.int32(steps),
            schedule_steps=np.int32(length),
            warmup_steps=np.int32(warmup),
            decay_start=np.int32(decay_start),
            decay_steps=np.int32(max(length - decay_start - (not config.follows_transformers), 1)),
            decay=np.int32(_DECAYS.index(config.wsd_decay_style if is_wsd else config.lr_schedule_type)),
            cooldown_steps=np.int32(min(config.cooldown_steps, steps)),
            **{name: np.float32(value) for name, value in given.items()},
        )

    def rate_at(self, step: Array) -> Array:
        """Returns a step's learning rate: the schedule's, until a cooldown holds that and decays it linearly."""
        cooldown_start = self.steps - self.cooldown_steps
        progress = jnp.clip((step - cooldown_start) / jnp.maximum(self.cooldown_steps, 1), 0, 1)
        left = 1 - progress * (1 - self.cooldown_final_fraction)
        # A cooldown that follows the schedule's end starts from its last rate, and not from 0.
        held = jnp.minimum(cooldown_start, self.schedule_steps - 1)
        return left * self._scheduled(jnp.where(step < cooldown_start, step, held))

    def _scheduled(self, step: Array) -> Array:
        """Returns the rate in the schedule: a linear warm-up, a decay, and 0 after the schedule's end."""
        progress = jnp.clip((step - self.decay_start) / self.decay_steps, 0, 1)
        timescale = jnp.where(self.warmup_steps > 0, self.warmup_steps, _TIMESCALE_WITHOUT_WARMUP)

        def to_final_fraction(left: Array) -> Array:
            return left + (1 - left) * self.learning_rate_final_fraction

        by_name: dict[str, Any] = {
            "cosine": to_final_fraction((1 + jnp.cos(jnp.pi * progress)) / 2),
            "linear": to_final_fraction(1 - progress),
            "constant": 1.0,
            "inverse_sqrt": (1 + jnp.maximum(step - self.warmup_steps, 0) / timescale) ** -0.5,
        }
        decayed = jnp.select([self.decay == number for number in range(len(_DECAYS))], [by_name[x] for x in _DECAYS])
        decayed = jnp.where(step < self.schedule_steps, decayed, 0)
        warming = step / jnp.maximum(self.warmup_steps, 1)
        return self.learning_rate * jnp.where(step < self.warmup_steps, warming, decayed)
