"""Decides which of a run's checkpoints are kept, and deletes the others."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import DamagedCheckpointError, InputError, first_line
from maxdeck.engine.formats.native import Checkpoint, read_record, saved_steps
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import entries, in_bucket, write_whole
from maxdeck.engine.storage.files import nearest_existing
from maxdeck.engine.storage.staging import discard

TIMED_CHECKPOINTS_KEPT = 2
_PINS = "pinned"  # A folder beside `checkpoints`, with an empty file for each step.


class _Facts(NamedTuple):
    metric: float | None = None
    is_timed: bool = False
    size: int = 0
    eval_loss: float | None = None
    is_saved_as_best: bool = False  # It was saved only for its evaluation loss, and goes when another is better.


class RetentionPolicy:
    """Applies a run's retention keys to its folder of checkpoints."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self._folder = folder
        self._config = config
        self._facts = cache(self._read_facts)

    def prune(self) -> None:
        """Deletes the checkpoints that are not kept, but only if one of the kept ones is intact."""
        try:
            folders = {int(folder.name): folder for folder in saved_steps(self._folder)}
            kept = self._steps_to_keep(sorted(folders))
            if kept != folders.keys() and any(is_intact(folders[step]) for step in sorted(kept, reverse=True)):
                for step in folders.keys() - kept:
                    discard(folders[step])
        except (OSError, InputError) as error:  # The next save tries again.
            notice(f"Could not delete old checkpoints in {self._folder}: {first_line(error)}")

    def has_room_for_timed(self, size: int) -> bool:
        """Returns whether a timed checkpoint of this size would still leave disk space for the run's last one."""
        if self._has_space(2 * size):
            return True
        pins = entries(self._folder.parent / _PINS)
        steps = (int(folder.name) for folder in saved_steps(self._folder) if folder.name not in pins)
        return self._has_space(size) and any(self._facts(step).is_timed for step in steps)  # It replaces that one.

    def _has_space(self, size: int) -> bool:
        return in_bucket(self._folder) or shutil.disk_usage(nearest_existing(self._folder)[0]).free >= size

    def _steps_to_keep(self, steps: Sequence[int]) -> set[int]:
        config = self._config
        timed = [step for step in steps if self._facts(step).is_timed]
        regular = [step for step in steps if not (self._facts(step).is_timed or self._facts(step).is_saved_as_best)]
        pins = entries(self._folder.parent / _PINS) if timed else {}
        kept = {step for step in timed if str(step) in pins}
        evaluated = [(loss, step) for step in steps if (loss := self._facts(step).eval_loss) is not None]
        if config.load_best_checkpoint and evaluated:
            kept.add(min(evaluated)[1])
        kept.update([step for step in steps if self._facts(step).is_saved_as_best][-1:])
        if config.checkpoint_keep_period:
            kept |= {step for step in steps if step % config.checkpoint_keep_period == 0}
        newest_timed = timed[-TIMED_CHECKPOINTS_KEPT:]
        if timed and not self._has_space(self._facts(timed[-1]).size):  # The next save needs the older one's space.
            newest_timed = timed[-1:]
        limit = config.max_num_checkpoints_to_keep
        if limit < 0:
            return kept | {*regular, *newest_timed}
        # A timed checkpoint displaces no other, and goes once `limit` newer ones exist.
        kept |= {*regular[-limit:]} | ({*newest_timed} & {*steps[-limit:]})
        measured = ((self._facts(step).metric, step) for step in regular)
        ranked = sorted((value, step) for value, step in measured if value is not None and math.isfinite(value))
        return kept | {step for _, step in ranked[: config.keep_best_checkpoints]}

    def _read_facts(self, step: int) -> _Facts:
        with suppress(DamagedCheckpointError):
            record = read_record(self._folder / str(step))
            metrics = record.get("metrics", {})
            return _Facts(
                metric=metrics.get(self._config.best_checkpoint_metric),
                is_timed=record.get("timed", False),
                size=sum(size for size, _ in record["files"].values()),
                eval_loss=metrics.get("eval_loss"),
                is_saved_as_best=record.get("saved_as_best", False),
            )
        return _Facts()


def pin(checkpoint: Path) -> None:
    """Keeps a timed checkpoint from being deleted by its run, because something depends on it."""
    if checkpoint.parent.name != "checkpoints":
        return
    try:
        write_whole(checkpoint.parent.parent / _PINS / checkpoint.name, b"")
    except OSError as error:
        notice(f"{checkpoint} is a timed checkpoint that its run may delete ({first_line(error)}). Keep a copy of it.")


def is_intact(folder: Path) -> bool:
    """Returns whether a checkpoint's record and files pass their checks."""
    with suppress(DamagedCheckpointError):
        Checkpoint(folder)
        return True
    return False
