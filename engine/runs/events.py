"""Defines the event log's format: one JSON object per line, in events/<writer>/<attempt>-<sequence>.jsonl."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import file_sizes, read_range
from maxdeck.engine.text import with_finite_numbers

EVENT_FORMAT = 1
MAIN_WRITER = "host0"
MAX_LINE_BYTES = 2**20
Event = dict[str, Any]
_NOT_FINITE = ("nan", "inf", "-inf")
_SEGMENT = re.compile(r"([0-9]+)-([0-9]+)\.jsonl")


class Segment(NamedTuple):
    """Describes one file of the event log. Segments sort in the order in which they were written."""

    attempt: int
    sequence: int
    name: str
    size: int


def encode(event: Event) -> bytes:
    """Returns an event as one line. NaN and infinity become strings, and are only searched for if `json` fails."""
    try:
        text = json.dumps(event, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = json.dumps(with_finite_numbers(event, str), separators=(",", ":"))
    return text.encode() + b"\n"


def decode(line: bytes) -> Event | None:
    """Parses one line of the log. Returns None if it is half-written or corrupt."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        return None
    kind = event["type"]
    step = event.get("step")
    if kind == "start" and isinstance(event.get("format"), int) and event["format"] > EVENT_FORMAT:
        raise InputError("This run was written by a newer maxdeck. Upgrade maxdeck.")
    if kind in ("start", "step", "eval", "checkpoint") and not (type(step) is int and 0 <= step < 2**48):
        return None
    if kind in ("step", "eval") and (b'nan"' in line or b'inf"' in line):
        return {name: float(value) if value in _NOT_FINITE else value for name, value in event.items()}
    return event


def scalars(event: Event) -> dict[str, float]:
    """Returns the metrics that a step or an evaluation logged."""
    return {
        name: float(value)
        for name, value in event.items()
        if name not in ("step", "time") and (type(value) is float or (isinstance(value, int) and abs(value) < 2**63))
    }


def segment_name(attempt: int, sequence: int) -> str:
    """Returns the file name of one segment of an attempt's log."""
    return f"{attempt:04d}-{sequence:04d}.jsonl"


def as_segments(sizes: dict[str, int]) -> list[Segment]:
    """Returns the segments among a listing of file sizes, oldest first."""
    matches = filter(None, map(_SEGMENT.fullmatch, sizes))
    return sorted(Segment(int(match[1]), int(match[2]), match[0], sizes[match[0]]) for match in matches)


def segments(writer: Path) -> list[Segment]:
    """Lists the segments in a writer's folder, oldest first."""
    return as_segments(file_sizes(writer))


def read_events(events: Path) -> Iterator[Event]:
    """Yields the first host's events from all attempts, skipping damaged lines."""
    for segment in segments(events / MAIN_WRITER):
        lines = read_range(events / MAIN_WRITER / segment.name, 0, segment.size).splitlines()
        yield from filter(None, map(decode, lines))


def history(events: Path) -> tuple[list[Event], list[Event]]:
    """Returns the step and evaluation events, without those that a later resume from an earlier step discarded."""
    steps: list[Event] = []
    evaluations: list[Event] = []

    def drop_from(rows: list[Event], step: int) -> None:
        while rows and rows[-1]["step"] >= step:
            rows.pop()

    for event in read_events(events):
        kind = event.pop("type")
        if kind in ("start", "step"):
            drop_from(steps, event["step"])
            drop_from(evaluations, event["step"] + 1)
        if kind == "step":
            steps.append(event)
        elif kind == "eval":
            drop_from(evaluations, event["step"])
            evaluations.append(event)
    return steps, evaluations
