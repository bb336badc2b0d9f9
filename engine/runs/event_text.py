"""Formats events as lines of text, for the job's own output and the dashboard's log."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.headlines import headline_metrics
from maxdeck.engine.runs.records import Fork, Level
from maxdeck.engine.text import count, duration, one_line

# By the name of the jitted function, which is what a "compiled" event stores.
_PROGRAMS = {
    "train_step": "the training step",
    "probe_layers": "the probe for statistics by layer",
    "eval_step": "the evaluation step",
    "initialize_weights": "weight initialization",
    "quantize_weight": "weight quantization",
    "prefill_or_decode": "decoding",
    "embed_tokens": "decoding",
    "finish_hidden_states": "decoding",
    "sample_tokens": "token sampling",
    "score_tokens": "token scoring",
    "encode_media": "media encoding",
    "denoising_step": "the denoising step",
    "sampler_weights": "the weight transfer to the sampler",
}


def describe_program(name: object) -> str:
    """Returns a plain description of a compiled function, since its name means nothing to a user."""
    return _PROGRAMS.get(str(name), "a helper program")


def mesh_suffix(mesh: Mapping[str, int]) -> str:
    """Returns the mesh axes that are larger than 1, as in " (fsdp 4 x tensor 2)", or an empty string."""
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1)
    return f" ({axes})" if axes else ""


def describe_job(facts: Mapping[str, Any]) -> str:
    """Returns two lines on a start event's model, batch and set-up."""
    return (
        f"{facts['model']}: {count(facts['parameters'])} parameters, {facts['steps']:,} steps of "
        f"{facts['global_batch_size']} x {facts['max_target_length']} tokens\n{describe_setup(facts)}"
    )


def describe_setup(facts: Mapping[str, Any]) -> str:
    """Returns one line on a start event's devices, dtype, kernels and remat policy."""
    kernels = "".join(f"{name} {job}, " for job, name in dict(facts.get("kernels", ())).items())
    return (
        f"{facts['devices']} x {facts['device_kind']}{mesh_suffix(facts['mesh'])}, {facts['dtype']}, "
        f"{facts['attention']} attention, {kernels}remat {facts['remat_policy']}, "
        f"{'scanned' if facts['scan_layers'] else 'unrolled'} layers"
    )


def describe_evaluation(event: Event, named_metrics: Sequence[str]) -> str:
    """Returns one line on an evaluation: its loss, or its headline metric if the job is not judged by its loss."""
    headlines = headline_metrics(named_metrics, event)
    name = headlines[0] if "loss" not in headlines and headlines[0] in event else "loss"
    accuracy = event.get("accuracy")
    suffix = f", accuracy {accuracy:.1%}" if isinstance(accuracy, float) else ""
    return f"Evaluation {name} after {event['step']} steps: {event[name]:.4f}{suffix}"


def describe_event(event: Event, named_metrics: Sequence[str] = ()) -> tuple[Level, str] | None:
    """Returns an event's level and text, or None for an event that is not shown.

    `named_metrics` are the headline metrics in the run's start event.
    """
    match event:
        case {"type": "start", "step": step}:
            job = describe_job(event) if "mesh" in event else "Started."
            if event.get("xla_flags") and event.get("device_kind") != "cpu":
                job += f"\nXLA flags: {' '.join(event['xla_flags'])}"
            return "info", job + (f"\nResuming at step {step}." if step else "")
        case {"type": "state", "state": "failed"}:
            return "error", f"Failed: {event.get('reason')}"
        case {"type": "state", "state": "stopped" | "done" as state}:
            return "info", f"{state.capitalize()} ({event.get('reason')})."
        case {"type": "compiled", "seconds": seconds} if seconds >= 0.5:
            return "info", f"Compiled {describe_program(event.get('name', 'train_step'))} in {duration(seconds)}."
        case {"type": "eval", "loss": float()}:
            return "info", describe_evaluation(event, named_metrics)
        case {"type": "checkpoint", "step": step}:
            return "info", f"Saved checkpoint {step}."
        case {"type": "request", "action": action}:
            return "info", f"Asked to {action}."
        case {"type": "change", "step": step, "changes": changes} if changes or "request" in event:
            listed = ", ".join(f"{change['key']} {change['old']} -> {change['new']}" for change in changes)
            return "info", one_line(f"From step {step}: {listed or 'the run already has those values'}.")
        case {"type": "change_refused", "text": text}:
            return "warning", one_line(f"A change of settings was refused. {text}")
        case {"type": "fork"}:
            return "info", f"Forked from {Fork(**event).origin}."
        case {"type": "profile", "step": step, "steps": steps, "path": path}:
            return "info", f"Profiled {steps} step(s) from step {step}. Open the trace with: xprof {path}"
        case {"type": "alert", "level": level, "text": text, "advice": advice}:
            return level, f"{text} {advice} {event.get('command', '')}".rstrip()
        case {"type": "notice", "text": text}:
            return "info", text
        case {"type": "sample", "text": text}:
            return "info", f"Sample: {event.get('prompt', '')}{text}"
    return None
