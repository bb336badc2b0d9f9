"""Changes the settings of a job that is training, and repeats those changes at the same steps after a resume.

The event log is the only record of them. The run's config.yml has the latest values, and each checkpoint has those
with which it was trained.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from maxdeck.engine.config.live import LENGTH_KEYS, LIVE_KEYS, checked_request, with_values
from maxdeck.engine.config.schema import FIELDS, Config
from maxdeck.engine.config.show import changes_since, differences
from maxdeck.engine.data.dataset import asked_length
from maxdeck.engine.data.loader.prefetch import BatchSource
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.native import read_record
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.resume import INCIDENTAL_KEYS
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.changes import new_values, old_values, read_lineage, standing_changes
from maxdeck.engine.runs.control import ControlRequest
from maxdeck.engine.runs.folder import RunFolder, read_settings
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.records import Cause, SettingChange
from maxdeck.engine.train.loop import Loop
from maxdeck.engine.train.saved_state import with_hyperparameters
from maxdeck.engine.train.step import TrainState

_FOLLOW_LENGTH = ("steps", "num_epoch", "eval_interval")  # The automatic keys that depend on `LENGTH_KEYS`.


def apply_settings(
    job: Job, state: TrainState, source: BatchSource, settings: Mapping[str, Any]
) -> tuple[Job, TrainState, BatchSource]:
    """Returns the job, the state and the source with which the next step uses new values of some `LIVE_KEYS`.

    The step that was compiled for the old job takes the new state. If the source is replaced, the old one is closed.
    Every host must call this, before the next step's batch is taken.
    """
    assert settings.keys() <= set(LIVE_KEYS), "Only a new job can take other keys."
    config = with_values(job.config, settings)
    optimizer = replace(job.trainer.optimizer, config=config.optimizer, steps=config.run.steps)
    trainer = replace(job.trainer, optimizer=optimizer)
    changed = replace(job, config=config, trainer=trainer, dataset=replace(job.dataset, config=config))
    state = with_hyperparameters(trainer, state, optimizer.hyperparameters())
    return changed, state, job.kind.update_source(changed, source)


class SteeredCommand(NamedTuple):
    """Holds a command's config with the run's earlier steering applied."""

    config: Config
    history: list[SettingChange]  # All that the log has.
    standing: list[SettingChange]  # Those that the command leaves in force.


def steered_command(config: Config, run: RunFolder) -> SteeredCommand:
    """Applies the latest values of the keys that were steered and that the command does not set anew."""
    logged = [change.model_dump() for change in read_lineage(run).changes] if hosts.is_first() else None
    history = [SettingChange(**fields) for fields in hosts.from_first(logged, topic="changes")]
    given = config.flat()
    settings, standing = standing_changes(history, given)
    if overruled := [f"{name}={value}" for name, value in settings.items() if value != given[name]]:
        notice(
            f"The run keeps {short_list(overruled)} from `maxdeck runs set`, each from the step at which it was set. "
            "A new value in this command would replace it."
        )
    if LENGTH_KEYS & settings.keys():
        stored = hosts.from_first(read_settings(run) if hosts.is_first() else None, topic="stored settings")
        automatic = [name for name in _FOLLOW_LENGTH if given[name] is None and stored.get(name, "auto") != "auto"]
        settings = {name: stored[name] for name in automatic} | settings
    return SteeredCommand(with_values(config, settings), history, standing)


@dataclass
class Steering:
    """Holds a job and its source as the latest change left them, and the changes that are still to be repeated."""

    command: SteeredCommand
    job: Job
    source: BatchSource
    _pending: list[SettingChange] = field(default_factory=list)

    def rewind(self, state: TrainState) -> TrainState:
        """Undoes the changes that came after the restored state, since the job was built with the latest values."""
        step = int(state.step)
        self._pending = [change for change in self.command.standing if change.step > step]
        if self._pending:
            self.job, state, self.source = apply_settings(self.job, state, self.source, old_values(self._pending))
        return state

    def log_resume(self, log: EventLog, step: int) -> None:
        """Logs how the settings differ from the checkpoint's, and which logged changes no longer happen."""
        history = self.command.history
        at_step = [change for change in history if change.step == step and change.cause == "set"]
        found = []
        for folder in self.job.own_checkpoints.checkpoints if self.job.own_checkpoints else ():
            if folder.name == str(step - 1):
                before = read_record(folder)["config"] | new_values(at_step)
                found = _as_changes(changes_since(before, self.job.config), step, "resume")
        kept = [*at_step, *self._pending]
        cancelled = [change for change in history if change.step >= step and change not in kept]
        if found != cancelled:
            self._log(log, step, found, cancelled=_dumped(cancelled))

    def steer(self, loop: Loop, state: TrainState, done: int) -> TrainState:
        """Applies the changes that are due after `done` steps, and then the new requests. Every host calls it."""
        due = [change for change in self._pending if change.step == done]
        requests = loop.requests.take_changes()
        if not (due or requests):
            return state
        loop.meter.flush()
        if due:
            self._pending = [change for change in self._pending if change.step > done]
            state = self._apply(loop, state, new_values(due))
            self._log(loop.log, done, due, is_repeated=True)
        for request in requests:
            state = self._answer(loop, state, done, request)
        loop.meter.restart_clock()
        return state

    def close(self) -> None:
        """Closes the source that is in use."""
        self.source.close()

    def _answer(self, loop: Loop, state: TrainState, done: int, request: ControlRequest) -> TrainState:
        try:
            settings = self._checked(request.settings or {}, done, loop.position.get("batches", done))
        except InputError as error:
            loop.log.emit("change_refused", step=done, request=request.name, text=" ".join(error.problems))
            return state
        before = self.job.config.flat()
        state = self._apply(loop, state, settings)
        self.command = self.command._replace(config=with_values(self.command.config, settings))
        others = [change for change in self._pending if change.key not in settings]
        end = new_values(others).get("steps", loop.steps)
        cancelled = [change for change in self._pending if change not in others or change.step >= end]
        self._pending = [change for change in self._pending if change not in cancelled]
        found = _as_changes(differences(before, self.job.config.flat()), done, "set")
        with suppress(OSError):  # A resume takes the change from the log, which reports a full disk.
            loop.saver.relocator.store_config(with_values(self.job.config, new_values(self._pending)))
        self._log(loop.log, done, found, cancelled=_dumped(cancelled), request=request.name)
        return state

    def _checked(self, asked: Mapping[str, Any], done: int, batch: int) -> dict[str, Any]:
        """Returns a request's values, with those of the automatic keys that a resume would choose anew."""
        data_sets = len(self.job.dataset.mixture)
        settings = checked_request(self.job.config, asked, step=done, batch=batch, data_sets=data_sets)
        given = with_values(self.command.config, settings)
        if max(settings.get("steps", 0), settings.get("learning_rate_schedule_steps", 0)) > 0:
            resolved = dict(zip(("steps", "num_epoch"), asked_length(given), strict=True))
            settings |= {name: value for name, value in resolved.items() if value != given.flat()[name]}
        if settings.get("steps", self.job.config.run.steps) <= done:
            raise InputError(f"The run ends after its {done} steps. Resume it with larger steps.")
        return settings

    def _apply(self, loop: Loop, state: TrainState, settings: Mapping[str, Any]) -> TrainState:
        self.job, state, self.source = apply_settings(self.job, state, self.source, settings)
        config = self.job.config
        loop.steps = config.run.steps
        loop.source = self.source
        loop.evaluator.config = config.run
        loop.saver.update(config.checkpoint, self.job.checkpoint_record(), self.job.config_file())
        return state

    def _log(self, log: EventLog, step: int, changes: Sequence[SettingChange], **fields: Any) -> None:
        steps = new_values(self._pending).get("steps", self.job.config.run.steps)
        log.emit("change", step=step, changes=_dumped(changes), steps=steps, **fields)


def _as_changes(found: Mapping[str, tuple[Any, Any]], step: int, cause: Cause) -> list[SettingChange]:
    return [
        SettingChange(step=step, key=key, old=old, new=new, cause=cause)
        for key, (old, new) in found.items()
        if key in FIELDS and key not in INCIDENTAL_KEYS
    ]


def _dumped(changes: Sequence[SettingChange]) -> list[dict[str, Any]]:
    return [change.model_dump() for change in changes]
