"""Defines ODE solvers that follow a flow model's velocity from noise, at level 1, to a clean sample, at level 0."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.weight_maps.hf_config import HfConfig

Velocity = Callable[[Array, float], Array]  # It maps a sample and a timestep to the model's velocity.
Estimate = tuple[float, Array]  # A noise level, and the model's prediction of the clean sample at that level.
_SOLVERS = {"UniPCMultistepScheduler": "unipc", "FlowMatchEulerDiscreteScheduler": "euler"}
_UNSUPPORTED_KEYS = (
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "use_dynamic_shifting",
    "shift_terminal",
    "thresholding",
    "disable_corrector",
    "invert_sigmas",
    "stochastic_sampling",
)
_SUPPORTED_VALUES = {"solver_type": "bh2", "predict_x0": True, "lower_order_final": True, "final_sigmas_type": "zero"}


@dataclass(frozen=True)
class Flow:
    """Holds a flow model's noise schedule, and samples with the Euler or UniPC solver."""

    solver: str
    shift: float
    timesteps: int = 1000  # The model's timestep input is the noise level times this.
    order: int = 2

    @staticmethod
    def read(scheduler: Mapping[str, Any], video: VideoConfig) -> "Flow":
        """Reads a diffusers scheduler config. `flow_shift` and `video_sampler` override it."""
        hf = HfConfig(scheduler)
        name = hf.get("_class_name", "")
        solver = _SOLVERS.get(name)
        if solver is None:
            raise InputError(
                f"The pipeline's scheduler, {name!r}, is not supported. Use one of: {', '.join(_SOLVERS)}."
            )
        for key, built in (_SUPPORTED_VALUES | {"prediction_type": "flow_prediction", "use_flow_sigmas": True}).items():
            hf.require(key, built)
        if given := [key for key in _UNSUPPORTED_KEYS if scheduler.get(key)]:
            raise InputError(f"The pipeline's scheduler has {given[0]}, which is not supported. Remove it.")
        shift = video.flow_shift or hf.optional("flow_shift" if solver == "unipc" else "shift") or 1.0
        sizes = hf.optional("num_train_timesteps", int) or 1000, hf.optional("solver_order", int) or 2
        return Flow(video.video_sampler or solver, shift, *sizes)

    def shifted(self, level: Any) -> Any:
        """Returns shift * level / (1 + (shift - 1) * level). A shift above 1 moves levels towards noise."""
        return self.shift * level / (1 + (self.shift - 1) * level)

    def samples(self, velocity: Velocity, noise: Array, steps: int) -> Iterator[Array]:
        """Yields the sample after each step. Each solver spaces its noise levels as its diffusers counterpart does."""
        return (self._euler if self.solver == "euler" else self._unipc)(velocity, noise, steps)

    def _euler(self, velocity: Velocity, x: Array, steps: int) -> Iterator[Array]:
        levels = [*self.shifted(np.linspace(1, self.shifted(1 / self.timesteps), steps)).tolist(), 0.0]
        for step in range(steps):
            x = x + (levels[step + 1] - levels[step]) * velocity(x, levels[step] * self.timesteps)
            yield x

    def _unipc(self, velocity: Velocity, x: Array, steps: int) -> Iterator[Array]:
        """Runs UniPC (arXiv:2302.04867), in which each call of the model first corrects the step that led to it."""
        exact = np.minimum(self.shifted(np.linspace(1, 1 / self.timesteps, steps + 1)[:-1]), 1 - 1e-6)
        levels = [*exact.astype(np.float32).tolist(), 0.0]
        used = list[Estimate]()
        start = x
        for step in range(steps):
            level = levels[step]
            newest = (level, x - level * velocity(x, int(exact[step] * self.timesteps)))
            start = _unipc_update(start, [*used, newest], level) if used else x
            used = [newest, *used][: min(self.order, steps - step)]
            x = _unipc_update(start, used, levels[step + 1])
            yield x


def _log_signal_to_noise(level: float) -> float:
    return math.log((1 - level) / level) if level else math.inf


def _unipc_update(x: Array, estimates: Sequence[Estimate], to: float) -> Array:
    """Moves x from the first estimate's noise level to `to`. Each further estimate raises the order by one."""
    (level, clean), *others = estimates
    span = _log_signal_to_noise(to) - _log_signal_to_noise(level)
    ratios = [(_log_signal_to_noise(own) - _log_signal_to_noise(level)) / span for own, _ in others]
    target = clean
    for weight, ratio, (_, other) in zip(_weights(ratios, span), ratios, others, strict=True):
        target = target + weight / ratio * (other - clean)
    return to / level * x - (1 - to) * math.expm1(-span) * target


def _weights(ratios: Sequence[float], span: float) -> list[float]:
    if len(ratios) < 2:
        return [0.5] * len(ratios)
    moments = []
    remainder = math.expm1(-span) / -span
    for power in range(1, len(ratios) + 1):
        remainder -= 1 / math.factorial(power)
        moments.append(remainder * math.factorial(power) / math.expm1(-span))
        remainder /= -span
    return np.linalg.solve(np.vander(ratios, increasing=True).T, moments).tolist()
