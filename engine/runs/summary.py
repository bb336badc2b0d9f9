"""A run at a glance, in bounded space. It is a fold over the events, so it can always be rebuilt."""

import json
import socket
import time
from typing import Any

import psutil

from maxdeck.engine.runs.events import EVENT_FORMAT, Event, encode, read_events
from maxdeck.engine.runs.folder import RunFolder

HEARTBEAT_SECONDS = 10
FINAL_STATES = ("done", "stopped", "failed")
Summary = dict[str, Any]


def fold(summary: Summary, event: Event) -> None:
    summary["updated"] = event.get("time")
    match event["type"]:
        case "start":
            summary |= {name: event.get(name) for name in ("model", "steps", "process")}
            summary |= {"format": EVENT_FORMAT, "state": "starting", "steps_done": event["step"], "reason": None}
        case "state":
            summary |= {"state": event.get("state"), "reason": event.get("reason")}
        case "step":
            summary |= {"steps_done": event["step"] + 1, "loss": event.get("loss")}
            summary["tokens_per_second"] = event.get("tokens_per_second")
        case "eval":
            summary["eval_loss"] = event.get("loss")
        case "checkpoint":
            summary["checkpoint"] = event["step"]


def read_summary(run: RunFolder) -> Summary:
    try:
        summary = json.loads(run.summary.read_bytes())
        if summary["format"] == EVENT_FORMAT:
            return summary
    except (OSError, ValueError, KeyError, TypeError):
        pass
    summary = {}
    for event in read_events(run.events):
        fold(summary, event)
    return json.loads(encode(summary))


def this_process() -> dict[str, Any]:
    process = psutil.Process()
    return {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}


def true_state(summary: Summary) -> str:
    """A killed job cannot log its end: look for its process if that ran here, else for its heartbeat."""
    state, process = summary.get("state") or "starting", summary.get("process") or {}
    if state in FINAL_STATES:
        return state
    if process.get("host") != socket.gethostname():
        return state if time.time() - (summary.get("updated") or 0) < 6 * HEARTBEAT_SECONDS else "crashed"
    try:
        found = psutil.Process(process["pid"])
        is_alive = abs(found.create_time() - process["started"]) < 5 and found.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        is_alive = False
    return state if is_alive else "crashed"
