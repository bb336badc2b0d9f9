"""Lowers a job's step for an absent TPU or GPU, in this process and on its eight simulated devices."""

from typing import NamedTuple

from maxdeck.engine import notices
from maxdeck.engine.aot.compile import step_settings
from maxdeck.engine.aot.lowered_kernels import lowered_kernels
from maxdeck.engine.aot.lowering import lowered_step
from maxdeck.engine.aot.targets import simulated_layout
from maxdeck.engine.config.schema import Config
from maxdeck.engine.jobs.planning import planned_config
from maxdeck.engine.plan.hardware import find_slice


class LoweredStep(NamedTuple):
    text: str  # StableHLO.
    kernels: dict[str, int]  # Calls in one step, by name.
    config: Config  # With its automatic keys resolved.
    notices: list[str]


def lower(hardware, *arguments):
    """Does what `maxdeck compile --lower-only` does, as in `lower("h100-8", "model_name=qwen3-0.6b")`."""
    config = Config.from_flat(step_settings(planned_config(arguments)))
    heard = []
    with notices.listening(heard.append):
        config, lowered = lowered_step(config, simulated_layout(config, find_slice(hardware)))
    return LoweredStep(lowered.as_text(), lowered_kernels(lowered), config, heard)
