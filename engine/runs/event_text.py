"""An event as a line for people, in the job's own output and in the dashboard's log."""

from collections.abc import Mapping
from typing import Any

from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.records import Level
from maxdeck.engine.text import count, duration


def mesh_suffix(mesh: Mapping[str, int]) -> str:
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1)
    return f" ({axes})" if axes else ""


def describe_job(facts: Mapping[str, Any]) -> str:
    return (
        f"{facts['model']}: {count(facts['parameters'])} parameters, {facts['steps']:,} steps of "
        f"{facts['global_batch_size']} x {facts['max_target_length']} tokens\n{describe_setup(facts)}"
    )


def describe_setup(facts: Mapping[str, Any]) -> str:
    kernels = "".join(f"{name} {job}, " for job, name in dict(facts.get("kernels", ())).items())
    return (
        f"{facts['devices']} x {facts['device_kind']}{mesh_suffix(facts['mesh'])}, {facts['dtype']}, "
        f"{facts['attention']} attention, {kernels}remat {facts['remat_policy']}, "
        f"{'scanned' if facts['scan_layers'] else 'unrolled'} layers"
    )


def tell(event: Event) -> tuple[Level, str] | None:
    """None for an event that is not worth a line."""
    match event:
        case {"type": "start", "step": step}:
            job = describe_job(event) if "mesh" in event else "Started."
            return "info", job + (f"\nResuming at step {step}." if step else "")
        case {"type": "state", "state": "failed"}:
            return "error", f"Failed: {event.get('reason')}"
        case {"type": "state", "state": "stopped" | "done" as state}:
            return "info", f"{state.capitalize()} ({event.get('reason')})."
        case {"type": "compiled", "seconds": seconds} if seconds >= 0.5:
            return "info", f"Compiled {event.get('name', 'the step')} in {duration(seconds)}."
        case {"type": "eval", "step": step, "loss": float(loss)}:
            right = f", accuracy {share:.1%}" if isinstance(share := event.get("accuracy"), float) else ""
            return "info", f"Held-out loss after {step} steps: {loss:.4f}{right}"
        case {"type": "checkpoint", "step": step}:
            return "info", f"Saved checkpoint {step}."
        case {"type": "request", "action": action}:
            return "info", f"Asked to {action}."
        case {"type": "profile", "step": step, "steps": steps, "path": path}:
            return "info", f"Profiled {steps} step(s) from step {step}. Open the trace with: xprof {path}"
        case {"type": "alert", "level": level, "text": text, "advice": advice}:
            return level, f"{text} {advice}"
        case {"type": "notice", "text": text}:
            return "info", text
        case {"type": "sample", "text": text}:
            return "info", f"Sample: {event.get('prompt', '')}{text}"
    return None
