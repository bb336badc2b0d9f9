"""When to save, and to which tier. A save that fails is made again, from the state as it is by then."""

import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import jax

from maxdeck.engine.checkpoints.tiers import LocalTier, RunTier
from maxdeck.engine.checkpoints.writer import CheckpointWriter
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.mirror import Mirror
from maxdeck.engine.text import size, with_finite_numbers
from maxdeck.engine.train.saving import stored_form
from maxdeck.engine.train.setbacks import Setbacks
from maxdeck.engine.train.step import Trainer, TrainState

Occasion = Literal["local", "midway", "last"]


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
        self.config, self._record, self._specs = config, record, trainer.saved_specs()
        self._log, self._mirror = log, mirror
        self._setbacks = Setbacks(run.checkpoints, config.checkpoint_retry_seconds, log)
        self._started_step: int | None = None
        self._writers: dict[str, CheckpointWriter] = {}
        if config.enable_checkpointing:
            _warn_if_no_room(run, trainer)
            outcomes = self._on_saved, self._setbacks.note_failure
            self._writers["run"] = CheckpointWriter(RunTier(run, config, mirror), self._specs, files, *outcomes)
        if config.local_checkpoint_period:
            self._local_tier, self._is_local_failing = LocalTier(run, config), False
            self._local_mark = {"token": hosts.from_first(uuid.uuid4().hex), "hosts": hosts.count()}
            outcomes = self._on_saved_locally, self._on_failed_locally
            self._writers["local"] = CheckpointWriter(self._local_tier, self._specs, files, *outcomes)

    def is_due(self, step: int) -> bool:
        is_periodic = step % self.config.checkpoint_period == 0 and (step > 0 or self.config.save_checkpoint_on_start)
        return self.config.enable_checkpointing and is_periodic

    def is_due_locally(self, step: int) -> bool:
        period = self.config.local_checkpoint_period
        return period > 0 and step > 0 and step % period == 0

    def is_due_at_end(self) -> bool:
        if self.config.save_checkpoint_on_completion:
            return True
        self.wait()
        return hosts.from_first(self._setbacks.is_save_owed)

    def wants_another_try(self) -> bool:
        """Only ever on the first host, which tells the others."""
        idle = [name for name, writer in self._writers.items() if writer.is_idle()]
        if "run" not in idle or not self._setbacks.is_save_owed or not hosts.is_first():
            return False
        self._setbacks.raise_if_hopeless()
        return not self._setbacks.pause_left and not self._is_bucket_silent()

    def save(
        self,
        step: int,
        state: TrainState,
        data_position: Mapping[str, Any],
        metrics: dict[str, float | None],
        occasion: Occasion,
    ) -> None:
        groups, record, files = stored_form(self._specs, state, data_position)
        record |= {**self._record, "metrics": with_finite_numbers(metrics, lambda _: None)}
        if occasion == "local":
            self._writers["local"].save(step, groups, record | {"local": self._local_mark}, files)
        elif occasion == "last":
            self._save_for_certain(step, partial(self._start, step, groups, record, files))
        elif hosts.from_first(hosts.is_first() and self._is_way_clear(step)):
            self._start(step, groups, record, files)
        if not self.config.async_checkpointing:
            self.wait()

    def wait(self) -> None:
        for writer in self._writers.values():
            writer.wait()

    def _start(self, step: int, *content: Any) -> None:
        self._writers["run"].wait()
        self._started_step, self._setbacks.is_save_owed = step, False
        self._writers["run"].save(step, *content)

    def _is_bucket_silent(self) -> bool:
        return self._mirror is not None and self._mirror.is_silent

    def _is_way_clear(self, step: int) -> bool:
        """Training waits for the save before this one, but never for a bucket that has gone."""
        while not self._is_bucket_silent():
            if self._writers["run"].is_idle(within_seconds=0.1):
                return not self._setbacks.pause_left
        self._setbacks.note_delay(step, "the bucket does not answer")
        return False

    def _save_for_certain(self, step: int, start: Callable[[], None]) -> None:
        def pause_if_failed() -> bool:
            self.wait()
            if is_failed := hosts.is_first() and self._setbacks.is_save_owed:
                self._setbacks.raise_if_hopeless()
                time.sleep(self._setbacks.pause_left)
            return is_failed

        if step != self._started_step:
            start()
        while hosts.from_first(pause_if_failed()):
            start()
        if "local" in self._writers:
            self._local_tier.clear()

    def _on_saved(self, step: int, seconds: float, written: int) -> None:
        self._setbacks.note_success()
        self._log.emit("checkpoint", step=step, seconds=seconds, bytes=written)

    def _on_saved_locally(self, step: int, seconds: float, written: int) -> None:
        self._is_local_failing = False
        self._log.emit("local_checkpoint", step=step, seconds=seconds, bytes=written, token=self._local_mark["token"])

    def _on_failed_locally(self, step: int, cause: str) -> None:
        if not self._is_local_failing:
            text = f"Could not save step {step} in {self._local_tier.folder}: {cause}."
            advice = "It needs room for two of this host's shares. The job goes on, and so do tries."
            self._log.emit("alert", rule="unsaved locally", level="warning", text=text, advice=advice, step=step)
        self._is_local_failing = True
