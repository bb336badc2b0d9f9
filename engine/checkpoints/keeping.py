"""Which of a run's checkpoints are kept: the newest, every nth, and the best."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import DamagedCheckpointError, InputError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.native import Checkpoint, read_record, saved_steps
from maxdeck.engine.storage.staging import discard


def _steps_to_keep(steps: Sequence[int], config: CheckpointConfig, metric: Callable[[int], float | None]) -> set[int]:
    """For a config that sets max_num_checkpoints_to_keep."""
    newest = sorted(steps)[-config.max_num_checkpoints_to_keep :]
    periodic = [step for step in steps if config.checkpoint_keep_period and step % config.checkpoint_keep_period == 0]
    measured = ((metric(step), step) for step in (steps if config.keep_best_checkpoints else ()))
    ranked = sorted((value, step) for value, step in measured if value is not None and math.isfinite(value))
    return {*newest, *periodic, *(step for _, step in ranked[: config.keep_best_checkpoints])}


class Keeper:
    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self._folder, self._config = folder, config
        self._metric = cache(self._read_metric)

    def prune(self) -> None:
        """Deletes nothing unless one of those that stay is seen to be whole."""
        if self._config.max_num_checkpoints_to_keep < 0:
            return
        try:
            folders = {int(folder.name): folder for folder in saved_steps(self._folder)}
            kept = _steps_to_keep(list(folders), self._config, self._metric)
            if kept != folders.keys() and any(is_whole(folders[step]) for step in sorted(kept, reverse=True)):
                for step in folders.keys() - kept:
                    discard(folders[step])
        except (OSError, InputError) as error:  # The next save tries again.
            notice(f"Could not delete old checkpoints in {self._folder}: {first_line(error)}")

    def _read_metric(self, step: int) -> float | None:
        with suppress(DamagedCheckpointError):
            return read_record(self._folder / str(step)).get("metrics", {}).get(self._config.best_checkpoint_metric)
        return None


def is_whole(folder: Path) -> bool:
    with suppress(DamagedCheckpointError):
        Checkpoint(folder)
        return True
    return False
