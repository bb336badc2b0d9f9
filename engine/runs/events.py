"""The event log's format: one JSON object a line, in events/<writer>/<attempt>-<sequence>.jsonl."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError

EVENT_FORMAT = 1
MAIN_WRITER = "host0"
Event = dict[str, Any]
_NOT_FINITE = ("nan", "inf", "-inf")


def encode(event: Event) -> bytes:
    """Strict JSON has no NaN or infinity, so those travel as strings."""
    plain = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in event.items()}
    return json.dumps(plain, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event | None:
    """None for a line that is half-written or corrupt."""
    try:
        event = json.loads(line)
    except ValueError:
        return None
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        return None
    if event["type"] in ("start", "step", "eval", "checkpoint") and not isinstance(event.get("step"), int):
        return None
    if event["type"] in ("step", "eval"):
        return {name: float(value) if value in _NOT_FINITE else value for name, value in event.items()}
    return event


def segment_name(attempt: int, sequence: int) -> str:
    return f"{attempt:04d}-{sequence:04d}.jsonl"


def segments(events: Path) -> list[tuple[int, int, Path]]:
    """(attempt, sequence, file), oldest first."""
    matches = ((re.fullmatch(r"(\d+)-(\d+)\.jsonl", path.name), path) for path in (events / MAIN_WRITER).glob("*"))
    return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)


def read_events(events: Path) -> Iterator[Event]:
    for _, _, path in segments(events):
        with path.open("rb") as file:
            for event in filter(None, map(decode, file)):
                if event["type"] == "start" and event.get("format", 0) > EVENT_FORMAT:
                    raise InputError(f"{path} was written by a newer maxdeck. Upgrade maxdeck.")
                yield event


def history(events: Path) -> tuple[list[Event], list[Event]]:
    """The steps and the evaluations that stand: a resume discards what earlier attempts did after its step."""
    records: dict[str, dict[int, Event]] = {"step": {}, "eval": {}}
    for event in read_events(events):
        kind = event.pop("type")
        if kind == "start":
            records["step"] = {step: row for step, row in records["step"].items() if step < event["step"]}
            records["eval"] = {step: row for step, row in records["eval"].items() if step <= event["step"]}
        elif kind in records:
            records[kind][event["step"]] = event
    return list(records["step"].values()), list(records["eval"].values())
