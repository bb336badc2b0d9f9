"""Stores the scores of a run's checkpoints in its event log, each in a file of its own, which needs no lock."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from maxdeck.engine.runs.events import MAX_LINE_BYTES, Event, decode, encode, scalars, segment_name, segments
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage import buckets

WRITER = "scores"


def write_scores(run: RunFolder, checkpoint: int, asked: Mapping[str, Any], scores: Mapping[str, float]) -> None:
    """Logs a checkpoint's scores. As in any evaluation event, the step counts the updates done."""
    line = encode({"type": "eval", "step": checkpoint + 1, **scores, "asked": asked, "time": time.time()})
    buckets.write_whole(run.events / WRITER / segment_name(time.time_ns(), os.getpid()), line)


def read_scores(run: RunFolder, known: Collection[str] = ()) -> dict[str, Event | None]:
    """Returns the score events by file name, oldest first, except those in `known`. A damaged one is None."""
    found = {}
    for file in (file for file in segments(run.events / WRITER) if file.name not in known):
        with suppress(FileNotFoundError):
            event = decode(buckets.read_range(run.events / WRITER / file.name, 0, min(file.size, MAX_LINE_BYTES)))
            found[file.name] = event if event and event["type"] == "eval" else None
    return found


def by_step(events: Iterable[Event | None]) -> dict[int, dict[str, float]]:
    """Merges score events by step, in ascending order. Of two scores with one name, the later wins."""
    merged: dict[int, dict[str, float]] = {}
    for event in sorted(filter(None, events), key=lambda event: event["step"]):
        merged.setdefault(event["step"], {}).update(scalars(event))
    return merged
