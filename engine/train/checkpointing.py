"""Decides when a job saves, and to which tier. A failed save is retried with the state as it is by then."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import jax

from maxdeck.engine.checkpoints.manager.preflight import require_savable
from maxdeck.engine.checkpoints.manager.retention import pin
from maxdeck.engine.checkpoints.manager.tiers import LocalTier, RunTier
from maxdeck.engine.checkpoints.manager.writer import CheckpointWriter
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import JobError
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import BucketSync
from maxdeck.engine.runs.control import ControlRequest
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.resource_usage import host_memory
from maxdeck.engine.runs.summary import UNSAVED
from maxdeck.engine.storage.backoff import Backoff
from maxdeck.engine.text import duration, size
from maxdeck.engine.train.relocator import Relocator
from maxdeck.engine.train.saved_state import stored_form
from maxdeck.engine.train.step import Trainer, TrainState

MAX_SAVING_SHARE = 0.02  # Of the run's time.


class SaveTimer:
    """Makes a save due `interval_seconds` after the last, or later if saves would take over 2% of the run's time."""

    def __init__(self, interval_seconds: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.interval = interval_seconds
        self._clock = clock
        self._saved_at = clock()
        self._cost = 0.0
        self._has_saved = False

    @property
    def is_due(self) -> bool:
        """Returns whether it is time for a timed checkpoint."""
        wait = max(self.interval, self._cost / MAX_SAVING_SHARE)
        return self.interval > 0 and self._clock() - self._saved_at >= wait

    def postpone(self) -> None:
        """Restarts the interval without a save."""
        self._saved_at = self._clock()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measures the part of a save that blocks training, and restarts the interval."""
        started = self._clock()
        yield
        self._saved_at = self._clock()
        if self._has_saved:  # The first save also compiles, so it says little about the cost of the next.
            self._cost = self._saved_at - started
        self._has_saved = True


FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 120.0


class RetryPolicy:
    """Retries failed saves with exponential backoff, for up to `limit_seconds`.

    Every host has one. Their clocks differ, so only the first host's decides.
    """

    def __init__(self, limit_seconds: int, log: EventLog) -> None:
        self._limit = limit_seconds
        self._log = log
        self.is_save_pending = False
        self._since: float | None = None
        self._message = ""
        self._backoff = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._due_at = 0.0

    @property
    def pause_left(self) -> float:
        """Returns the seconds until the next retry is due."""
        return max(0.0, self._due_at - time.monotonic())

    def note_failure(self, step: int, cause: str) -> None:
        """Records a failed save, and doubles the pause before the next retry."""
        self._due_at = time.monotonic() + self._backoff.next_pause()
        self.note_delay(step, cause)

    def note_delay(self, step: int, cause: str) -> None:
        """Records that a save is pending. The first delay after a success raises an alert."""
        self._message = f"Could not save step {step} in {self._log.run.checkpoints}: {cause}."
        self.is_save_pending = True
        if self._since is None:
            self._since = time.monotonic()
            advice = f"Free some space or fix the bucket. Training continues, with retries for {duration(self._limit)}."
            if self._limit:
                self._log.emit("alert", rule=UNSAVED, level="error", text=self._message, advice=advice, step=step)

    def note_success(self) -> None:
        """Records a successful save, which resets the backoff."""
        self._since = None
        self._backoff.reset()

    def raise_if_timed_out(self) -> None:
        """Fails the job if its saves have been failing for longer than the limit."""
        if (since := self._since) is not None and time.monotonic() - since >= self._limit:
            raise JobError(
                f"{self._message} checkpoint_retry_seconds={self._limit} has passed. No earlier checkpoint was "
                "harmed. Remove that cause, then run the same command again."
            )


Occasion = Literal["local", "timed", "best", "midway", "last"]


def _saved_structs(trainer: Trainer) -> list[jax.ShapeDtypeStruct]:
    return [spec.struct for spec in jax.tree.leaves((trainer.saved_specs(), trainer.slot_specs()))]


def _checkpoint_bytes(trainer: Trainer) -> int:
    return sum(struct.size * struct.dtype.itemsize for struct in _saved_structs(trainer))


def _host_bytes(struct: Any) -> int:
    """Returns the size of the distinct shards of an array that this host's devices hold."""
    shards = {str(index) for index in struct.sharding.addressable_devices_indices_map(struct.shape).values()}
    return len(shards) * math.prod(struct.sharding.shard_shape(struct.shape)) * struct.dtype.itemsize


def require_saving_works(config: CheckpointConfig, trainer: Trainer, run: RunFolder) -> None:
    """Raises an InputError on every host if the job could not save. Every host must call it."""
    if config.enable_checkpointing:
        require_savable(run, config, _checkpoint_bytes(trainer), sum(map(_host_bytes, _saved_structs(trainer))))


def _memory_bytes(config: CheckpointConfig) -> int:
    gigabytes = config.checkpoint_memory_gb
    return host_memory()["memory_total"] // 4 if gigabytes is None else int(gigabytes * 1e9)


class Saver:
    """Saves a running job's checkpoints, in the run's folder and on each host's own disk.

    As in MaxText, the folder `7` holds the state after step 7, which is after eight updates.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        trainer: Trainer,
        record: Mapping[str, Any],
        files: Mapping[str, bytes],
        log: EventLog,
        mirror: BucketSync | None,
        relocator: Relocator,
    ) -> None:
        run = log.run
        self.config = config
        self._record = record
        self._specs = trainer.saved_specs()
        self._log = log
        self._mirror = mirror
        self.relocator = relocator
        self._files = files
        self._newer_files: Mapping[str, bytes] = {}
        self._memory = _memory_bytes(config)
        self._size = _checkpoint_bytes(trainer)
        self._retries = RetryPolicy(config.checkpoint_retry_seconds, log)
        self._timer = SaveTimer(config.checkpoint_interval_seconds)
        self._is_timed = False  # Whether the latest save to the run's folder, which a retry repeats, is a timed one.
        self._started_step: int | None = None
        self._writers: dict[str, CheckpointWriter] = {}
        if config.enable_checkpointing:
            self._open_run_tier(run)
            log.move_listeners.append(self._open_run_tier)
        if config.local_checkpoint_period:
            self._local_tier = LocalTier(run, config)
            self._is_local_failing = False
            self._local_mark = {"token": hosts.from_first(uuid.uuid4().hex), "hosts": hosts.count()}
            outcomes = self._on_saved_locally, self._on_failed_locally
            self._writers["local"] = CheckpointWriter(self._local_tier, self._specs, files, self._memory, *outcomes)

    def update(self, config: CheckpointConfig, record: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Takes new intervals, and the record and the changed files for the checkpoints from now on."""
        self.config = config
        self._timer.interval = config.checkpoint_interval_seconds
        self._record = record
        self._newer_files = files

    def is_due(self, step: int) -> bool:
        """Returns whether checkpoint_period asks for a save after this step."""
        is_periodic = step % self.config.checkpoint_period == 0 and (step > 0 or self.config.save_checkpoint_on_start)
        return self.config.enable_checkpointing and is_periodic

    def is_due_locally(self, step: int) -> bool:
        """Returns whether local_checkpoint_period asks for a save after this step."""
        period = self.config.local_checkpoint_period
        return period > 0 and step > 0 and step % period == 0

    def is_due_at_end(self) -> bool:
        """Returns whether to save after the last step, as a pending retry also requires."""
        if self.config.save_checkpoint_on_completion:
            return True
        self.wait()
        return hosts.from_first(self._retries.is_save_pending)

    def automatic_request(self) -> ControlRequest | None:
        """Returns a request to retry a failed save, or to save by wall time. Only the first host's clock counts."""
        idle = [name for name, writer in self._writers.items() if writer.is_idle()]
        if "run" not in idle or not hosts.is_first():
            return None
        if not self._retries.is_save_pending:
            is_due = self._timer.is_due and self._has_room_for_timed()
            return ControlRequest("save", is_automatic=True, is_timed=True) if is_due else None
        self._retries.raise_if_timed_out()
        if self._retries.pause_left or self._is_bucket_silent():
            return None
        return ControlRequest("save", is_automatic=True, is_timed=self._is_timed)

    def save(
        self,
        step: int,
        state: TrainState,
        data_position: Mapping[str, Any],
        measured: Mapping[str, Any],
        recent_values: list[list[float] | None],
        occasion: Occasion,
    ) -> None:
        """Starts a save. For the occasion "last" it also waits, with retries, until the save has succeeded."""
        groups, record, files = stored_form(self._specs, state, data_position)
        record |= {**self._record, **measured}
        files |= self._newer_files
        record["timed"] = occasion == "timed"
        if occasion == "best":
            record["saved_as_best"] = True
        record.setdefault("recent_steps", {"values": recent_values})  # For a later job that turns the spike guard on.
        if occasion == "local":
            self._writers["local"].save(step, groups, record | {"local": self._local_mark}, files)
        elif occasion == "last":
            self._save_with_retries(step, partial(self._start, step, groups, record, files))
        elif hosts.from_first(hosts.is_first() and self._may_start(step)):
            self._start(step, groups, record, files)
        elif occasion != "timed":  # It was put off, and its retry must be kept like it.
            self._is_timed = False
        if not self.config.async_checkpointing:
            self.wait()

    def follow_folder(self) -> None:
        """Switches to the run's new folder, if it has been moved or deleted. Every host must call this."""
        if self.relocator.is_needed():
            self.wait()  # A save that is under way must fail first, since part of it has gone with the folder.
            self.relocator.relocate()

    def wait(self) -> None:
        """Waits for the saves that are in progress."""
        for writer in self._writers.values():
            writer.wait()

    def _open_run_tier(self, run: RunFolder) -> None:
        tier = RunTier(run, self.config, self._mirror, self._log.is_in_place)
        self._keeper = tier.retention
        self._writers["run"] = CheckpointWriter(
            tier, self._specs, self._files, self._memory, self._on_saved, self._retries.note_failure
        )

    def _start(self, step: int, groups: Mapping[str, Arrays], record: dict[str, Any], files: dict[str, bytes]) -> None:
        self._writers["run"].wait()
        self._started_step = step
        self._is_timed = record["timed"]
        self._retries.is_save_pending = False
        with self._timer.measuring():
            self._writers["run"].save(step, groups, record, files)
            if not self.config.async_checkpointing:
                self.wait()

    def _has_room_for_timed(self) -> bool:
        if self._keeper.has_room_for_timed(self._size):
            return True
        self._timer.postpone()
        notice(
            f"A timed checkpoint was skipped, since it would leave {self._log.run.path} no room for the last one "
            f"({size(self._size)}). Free some space."
        )
        return False

    def _is_bucket_silent(self) -> bool:
        return self._mirror is not None and self._mirror.is_silent

    def _may_start(self, step: int) -> bool:
        """Waits for the previous save, and returns whether to start another. It never waits for a silent bucket."""
        while not self._is_bucket_silent():
            if self._writers["run"].is_idle(within_seconds=0.1):
                return not self._retries.pause_left
        self._retries.note_delay(step, "the bucket does not answer")
        return False

    def _save_with_retries(self, step: int, start: Callable[[], None]) -> None:
        def pause_if_failed() -> bool:
            self.wait()
            if is_failed := hosts.is_first() and self._retries.is_save_pending:
                self._retries.raise_if_timed_out()
                time.sleep(self._retries.pause_left)
            return is_failed or (hosts.is_first() and not self._log.is_in_place())

        if step != self._started_step:
            start()
        while hosts.from_first(pause_if_failed()):
            self.follow_folder()
            if hosts.from_first(hosts.is_first() and self._is_unsaved(step)):
                start()
        if self._is_timed and hosts.is_first():  # The job ended at the very step of a timed save.
            pin(self._log.run.checkpoints / str(step))
        if "local" in self._writers:
            self._local_tier.clear()

    def _is_unsaved(self, step: int) -> bool:
        return self._retries.is_save_pending or not (self._log.run.checkpoints / str(step)).exists()

    def _on_saved(self, step: int, seconds: float, written: int) -> None:
        self._retries.note_success()
        self._log.emit("checkpoint", step=step, seconds=seconds, bytes=written)

    def _on_saved_locally(self, step: int, seconds: float, written: int) -> None:
        self._is_local_failing = False
        self._log.emit("local_checkpoint", step=step, seconds=seconds, bytes=written, token=self._local_mark["token"])

    def _on_failed_locally(self, step: int, cause: str) -> None:
        if not self._is_local_failing:
            text = f"Could not save step {step} in {self._local_tier.folder}: {cause}."
            advice = "It needs room for two of this host's shares. Training continues, and the save will be retried."
            self._log.emit("alert", rule="unsaved locally", level="warning", text=text, advice=advice, step=step)
        self._is_local_failing = True
