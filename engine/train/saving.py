"""A training state to and from a checkpoint, and when to save one."""

import shutil
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from maxdeck.engine.checkpoints.opening import Opened
from maxdeck.engine.checkpoints.restore import read_arrays, restore_group
from maxdeck.engine.checkpoints.writer import CheckpointWriter
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.data.shared_feed import whole_position
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.state import Arrays, array_specs, initial_arrays
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.mirror import Mirror
from maxdeck.engine.storage.native import WEIGHTS, Checkpoint, slot_group
from maxdeck.engine.text import size, with_finite_numbers
from maxdeck.engine.train.optimizer import Slots
from maxdeck.engine.train.step import Trainer, TrainState


def _assemble(trainer: Trainer, step: int, key: list[int], arrays: Arrays, slots: Slots) -> TrainState:
    if array_specs(trainer.model).keys() - arrays.keys():
        raise InputError("That state has no layers for mtp_num_layers. Add them with load_parameters_path= instead.")
    counters = jax.device_put((np.int32(step), np.array(key, np.uint32)), trainer.model.build.layout.replicated)
    weights = {name: array for name, array in arrays.items() if name in trainer.optimizer.specs}
    buffers = {name: array for name, array in arrays.items() if name not in weights}
    return TrainState(counters[0], counters[1], weights, buffers, slots)


def first_state(trainer: Trainer, arrays: Arrays, seed: int) -> TrainState:
    slots = {slot: initial_arrays(specs, seed) for slot, specs in trainer.slot_specs().items()}
    return _assemble(trainer, 0, [0, seed], arrays, slots)


def restored_state(trainer: Trainer, checkpoint: Checkpoint, seed: int, base: Arrays) -> TrainState:
    """`base` has the weights that are not saved."""
    arrays, record = base | restore_group(checkpoint, trainer.saved_specs()), checkpoint.record
    slots = {slot: restore_group(checkpoint, specs, slot_group(slot)) for slot, specs in trainer.slot_specs().items()}
    return _assemble(trainer, record["step"] + 1, record.get("random_key", [0, seed]), arrays, slots)


def imported_state(trainer: Trainer, other: Opened, seed: int) -> TrainState:
    slots = {slot: read_arrays(other.slots[slot], specs) for slot, specs in trainer.slot_specs().items()}
    arrays = read_arrays(other.weights, array_specs(trainer.model))
    return _assemble(trainer, other.updates or 0, [0, seed], arrays, slots)


def _warn_if_no_room(run: RunFolder, trainer: Trainer) -> None:
    specs = jax.tree.leaves((trainer.saved_specs(), trainer.slot_specs()))
    needed = sum(spec.struct.size * spec.struct.dtype.itemsize for spec in specs)
    needed //= 1 if run == run.local else hosts.count()  # A spool holds one host's shards.
    if (free := shutil.disk_usage(run.local.path).free) < needed:
        fix = "Make room" if run == run.local else "It goes there on its way to the bucket: move XDG_CACHE_HOME"
        notice(
            f"A checkpoint takes up to {size(needed)}, and {run.local.path} has {size(free)} free. {fix} before a save."
        )


class Saver:
    """As in MaxText, the folder `7` holds the state after step 7, which is after eight updates."""

    def __init__(
        self,
        run: RunFolder,
        config: CheckpointConfig,
        trainer: Trainer,
        record: Mapping[str, Any],
        files: Mapping[str, bytes],
        log: EventLog,
        mirror: Mirror | None,
    ) -> None:
        def on_saved(step: int, seconds: float, written: int) -> None:
            log.emit("checkpoint", step=step, seconds=seconds, bytes=written)

        self._config, self._record, self._specs = config, record, trainer.saved_specs()
        self._saved_step: int | None = None
        self._writer = None
        if config.enable_checkpointing:
            _warn_if_no_room(run, trainer)
            self._writer = CheckpointWriter(run, config, self._specs, files, on_saved, mirror)

    @property
    def is_enabled(self) -> bool:
        return self._writer is not None

    @property
    def is_due_at_end(self) -> bool:
        return self._config.save_checkpoint_on_completion

    @property
    def ranks_by_evaluation(self) -> bool:
        return self._config.ranks_by_evaluation

    def is_due(self, step: int) -> bool:
        if self._writer is None:
            return False
        self._writer.raise_if_failed()
        return step % self._config.checkpoint_period == 0 and (step > 0 or self._config.save_checkpoint_on_start)

    def save(
        self, step: int, state: TrainState, data_position: Mapping[str, Any], metrics: dict[str, float | None]
    ) -> None:
        if self._writer is None or step == self._saved_step:
            return
        weights = {name: x for name, x in (state.weights | state.buffers).items() if name in self._specs}
        groups = {WEIGHTS: weights} | {slot_group(slot): x for slot, x in state.slots.items()}
        progress = {"random_key": state.key.tolist(), "data_position": whole_position(dict(data_position))}
        self._writer.save(
            step, groups, {**self._record, **progress, "metrics": with_finite_numbers(metrics, lambda _: None)}
        )
        self._saved_step = step
        if not self._config.async_checkpointing:
            self.wait()

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()
