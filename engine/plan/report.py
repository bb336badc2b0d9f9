"""A candidate of the planner, as a row for people and as data for programs."""

from typing import Any

from maxdeck.engine.config.schema import Config
from maxdeck.engine.plan.ranking import Candidate
from maxdeck.engine.plan.slices import Slice
from maxdeck.engine.text import count, size

COLUMNS = ("mesh", "remat", "micro", "memory", "step", "tokens/s", "bound", "days")


def overrides(candidate: Candidate, given: Config) -> list[str]:
    return [f"{name}={str(value).lower()}" for name, value in candidate.settings(given).items()]


def days(candidate: Candidate, tokens: float) -> float:
    return tokens / candidate.tokens_per_second / 86400


def time_line(candidate: Candidate) -> str:
    causes = sorted(candidate.timing.traffic.items(), key=lambda entry: -entry[1])
    traffic = ", ".join(f"{cause} {seconds:.2g}s" for cause, seconds in causes) or "none"
    return f"Compute {candidate.timing.compute:.3g}s. Traffic, partly hidden: {traffic}."


def as_row(candidate: Candidate, tokens: float) -> tuple[str, ...]:
    config = candidate.config
    (ici, dcn) = candidate.shape
    axes = [f"{prefix}{axis} {n}" for prefix, sizes in (("dcn ", dcn), ("", ici)) for axis, n in sizes.items() if n > 1]
    remat = {"custom": "offload", "save_dot_with_context_except_mlp": "mlp", "minimal_with_context": "minimal"}
    policy = str(config.compute.remat_policy)
    return (
        ", ".join(axes).replace("tensor_sequence", "tensor+seq") or "one device",
        remat.get(policy, policy) + "+opt" * config.parallel.optimizer_memory_host_offload,
        str(config.batch.gradient_accumulation_steps),
        size(candidate.memory.total) + " over" * (not candidate.fits),
        f"{candidate.timing.seconds:.3g}s",
        count(candidate.tokens_per_second),
        candidate.timing.bound,
        f"{days(candidate, tokens):,.1f}",
    )


def as_data(candidate: Candidate, given: Config, hardware: Slice, tokens: float) -> dict[str, Any]:
    config = candidate.config
    timing = candidate.timing
    return {
        "axes": candidate.shape.sizes,
        "overrides": overrides(candidate, given),
        "fits": candidate.fits,
        "bytes_per_device": round(candidate.memory.total),
        "memory": {name: round(x) for name, x in candidate.memory._asdict().items()},
        "step_seconds": timing.seconds,
        "compute_seconds": timing.compute,
        "communication_seconds": timing.communication,
        "bound": timing.bound,
        "tokens_per_second_per_chip": candidate.tokens_per_second / hardware.chips / hardware.slices,
        "days": days(candidate, tokens),
        "remat_policy": config.compute.remat_policy,
        "gradient_accumulation_steps": config.batch.gradient_accumulation_steps,
    }
