"""Turns each step's metrics into an event, one step late, so that the host never keeps the devices waiting."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from maxdeck.engine.config.schema import RunConfig
from maxdeck.engine.errors import JobError
from maxdeck.engine.runs.log import EventLog


class Meter:
    def __init__(
        self, log: EventLog, config: RunConfig, flops_per_token: float, devices: int, peak_tflops: float | None
    ) -> None:
        self._log, self._config, self._peak_tflops = log, config, peak_tflops
        self._tflops_per_token_and_device = flops_per_token / devices / 1e12
        self._pending: tuple[int, Mapping[str, Array], dict[str, Any], float] | None = None
        self._clock = time.perf_counter()

    def restart_clock(self) -> None:
        """After compiling, evaluating or saving, which are no part of a step's time."""
        self._clock = time.perf_counter()

    def record(self, step: int, metrics: Mapping[str, Array], **extras: Any) -> None:
        """Call right after dispatching `step`. Waits for the step before it."""
        host_seconds = time.perf_counter() - self._clock  # Everything since the last wait for the devices.
        self.flush()
        self._pending = (step, metrics, extras, host_seconds)

    def flush(self) -> None:
        if self._pending is None:
            return
        (step, metrics, extras, host_seconds), self._pending = self._pending, None
        metrics["loss"].block_until_ready()
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        values = {name: np.asarray(value).item() for name, value in metrics.items()}
        rate = values["tokens"] / seconds
        tflops = rate * self._tflops_per_token_and_device
        speed = {"step_seconds": seconds, "tokens_per_second": rate, "tflops_per_device": tflops}
        mfu = tflops / self._peak_tflops if self._peak_tflops else None
        self._log.emit("step", step=step, **values, **speed, mfu=mfu, host_seconds=host_seconds, **extras)
        for name in ("loss", "grad_norm"):
            is_nan, is_infinite = math.isnan(values[name]), math.isinf(values[name])
            if (is_nan and self._config.abort_on_nan_loss) or (is_infinite and self._config.abort_on_inf_loss):
                raise JobError(
                    f"{name} is {values[name]} at step {step}, so the run stopped without saving. "
                    "Try a lower learning_rate, a longer warm-up, or dtype=float32."
                )
