"""Finds the checkpoints of a run that are still to be evaluated, and the run that a checkpoint's scores belong to."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from maxdeck.engine.formats.native import saved_steps
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.scores import read_scores
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.buckets import in_bucket

DISK_SECONDS = 1
BUCKET_SECONDS = 15


def run_of(checkpoint: Path) -> RunFolder | None:
    """Returns the run that a checkpoint folder belongs to, or None if it is not inside a run."""
    run = RunFolder(checkpoint.parent.parent)
    return run if checkpoint.name.isdecimal() and checkpoint.parent == run.checkpoints and run.events.is_dir() else None


def unscored(run: RunFolder, asked: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the checkpoints without scores for the request `asked`, oldest first, until the run has ended."""
    watch = Watch(run)
    done = {event["step"] - 1 for event in read_scores(run).values() if event and event.get("asked") == asked}
    while True:
        watch.catch_up()  # Before the listing, so that a run's last checkpoint is not missed.
        has_ended = not watch.is_live and watch.state not in ("reading", "unreachable")
        if waiting := [folder for folder in saved_steps(run.checkpoints) if int(folder.name) not in done]:
            done.add(int(waiting[-1].name))
            yield waiting[-1]
        elif has_ended:
            return
        else:
            time.sleep(BUCKET_SECONDS if in_bucket(run.path) else DISK_SECONDS)
