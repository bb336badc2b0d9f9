"""Fills the spike guard's history when a job continues a checkpoint whose own record of recent steps is too short."""

import math

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import Checkpoint
from maxdeck.engine.runs.events import history
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.train.saved_state import with_history
from maxdeck.engine.train.step import Trainer, TrainState


def with_logged_history(trainer: Trainer, state: TrainState, checkpoint: Checkpoint) -> TrainState:
    """Takes the earlier losses and gradient norms from the event log of the run that holds the checkpoint."""
    stored = checkpoint.record.get("recent_steps", {})
    last_step = checkpoint.record["step"]
    wanted = min(trainer.recovery.skip_step_interval, last_step + 1)
    known = stored.get("values", [])
    if not trainer.recovery.skip_step_on_spikes or len(known) >= wanted:
        return state
    try:
        steps = history(RunFolder(checkpoint.folder.parent.parent).events)[0]
    except (OSError, InputError):
        return state
    earlier = [row for row in steps if last_step - wanted < row["step"] <= last_step - len(known)]
    pairs = [[float(row["loss"]), float(row["grad_norm"])] for row in earlier]
    values = [pair if all(map(math.isfinite, pair)) else None for pair in pairs]
    return with_history(trainer, state, stored | {"values": values + known})
