"""Compares a resumed run's inputs with those of its checkpoint, and refuses the ones that it could not honour."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config, keys_with
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel, is_hub_id
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs.inputs import (
    TOKENIZER,
    Input,
    Inputs,
    find_inputs,
    input_specs,
)
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage.digests import are_known_to_differ

# A resume may add these. It may name any other input only to say where that is now.
_ADDABLE_ROLES = ("data", "evaluation data", "frozen weights", "script")


@dataclass
class RunInputs:
    """Holds a job's inputs, and how they differ from those of its checkpoint."""

    inputs: Inputs  # As the run's checkpoints record them.
    changed: list[str] = field(default_factory=list)  # Those whose content differs from the checkpoint's.
    moved_keys: list[str] = field(default_factory=list)  # Keys that may have a new path for the same content.
    pinned_paths: dict[str, str] = field(default_factory=dict)  # For keys whose path now leads to newer weights.

    def to_json(self) -> dict[str, Any]:
        """Returns the inputs as a checkpoint's record stores them."""
        return {name: each._asdict() for name, each in self.inputs.items()}


def run_inputs(config: Config, run: RunFolder, own: MaxdeckModel | None) -> RunInputs:
    """Returns the job's inputs. `own` is the run's checkpoints, if it resumes."""
    current = find_inputs(config)
    return _Comparison(config, run, own, current).result() if own else RunInputs(current)


def _recorded_inputs(config: Config, record: Mapping[str, Any]) -> Inputs:
    """Returns a checkpoint's inputs. One without digests is assumed to have had what is now at its config's paths."""
    if "inputs" in record:
        return {name: Input(**fields) for name, fields in record["inputs"].items()}
    stored = record["config"]
    return find_inputs(config.updated(**{key: stored[key] for key in keys_with(Tag.INPUT) if key in stored}))


class _Comparison:
    def __init__(self, config: Config, run: RunFolder, own: MaxdeckModel, current: Inputs) -> None:
        self._config = config
        self._run = run
        self._record = own.record()
        self._current = current
        self._roles = {name: spec.role for name, spec in input_specs(config).items()}
        self._recorded = _recorded_inputs(config, self._record)
        self._found = RunInputs(self._recorded | {name: each for name, each in current.items() if each.digest})
        self._step = self._record["step"] + 1
        self._branch = f"To continue its state in a new run, set run_name and load_full_state_path={own.name}."

    def result(self) -> RunInputs:
        for name in self._recorded | self._current:
            old = self._recorded.get(name)
            new = self._current.get(name)
            role = self._roles.get(name)
            if old and new and new.digest and old.digest == new.digest:
                self._found.moved_keys.append("tokenizer_path" if name == TOKENIZER else name)
            elif role == "start weights":
                self._compare_weights(name, old, new)
            elif role == "tokenizer":
                self._compare_tokenizer(name, old, new)
            elif role == "model code" or (role == "frozen model code" and old and new):
                self._compare_model_file(name, old, new)
            else:
                self._compare_replaceable(name, old, new)
        return self._found

    def _compare_weights(self, key: str, old: Input | None, new: Input | None) -> None:
        """Refuses other starting weights, since a resumed run has its weights from its checkpoint."""
        if new is None:
            return
        if old is None:
            raise self._refusal(f"It did not begin with {key}={new.path}, and a resume does not load that. Remove it.")
        if not (old.digest and new.digest) and old.is_at(new.path):
            return
        if self._is_checked_as_base(key) and new.digest and not are_known_to_differ(old.digest, new.digest):
            return  # It may be a converted copy, which is checked when it is opened.
        if not (old.is_at(new.path) and _is_later_version(old, new)):
            fix = "Put those back, or move the new ones" if old.is_at(new.path) else f"Set {key}={old.path} again"
            raise self._refusal(
                f"{key}={new.path} does not have the weights that this run began with, which were at "
                f"{old.location or old.path}. {fix}."
            )
        notice(f"{new.path} has newer weights now. This run continues from those it began with, {old.location}.")
        self._found.inputs[key] = old
        self._found.pinned_paths[key] = old.location
        self._found.changed.append(key)

    def _is_checked_as_base(self, key: str) -> bool:
        """Returns whether the run needs these weights at every start, and they are no longer where it found them."""
        base = (self._record.get("adapter") or self._record.get("reference") or {}).get("base") or ""
        return key == "load_parameters_path" and bool(base) and find_model(base) is None

    def _compare_tokenizer(self, name: str, old: Input | None, new: Input | None) -> None:
        """Refuses an edited tokenizer or template. Another path is refused with the keys that change the data order."""
        if not (old and new and old.digest and new.digest and old.is_at(new.path)):
            return
        self._found.inputs[name] = old
        if any(self._current[key].path == new.path for key in self._found.pinned_paths):
            return
        if not self._is_on_hub(new.path):
            what = "tokenizer" if name == TOKENIZER else "chat template"
            raise self._refusal(f"The {what} in {new.path} has changed. Put the old one back.", self._branch)
        notice(f"The tokenizer of {new.path} has changed on the hub. This run keeps the one that it began with.")
        self._found.changed.append(name)

    def _is_on_hub(self, path: str) -> bool:
        try:
            model = stored_model(self._config, path)
        except InputError:
            return False
        return isinstance(model, HuggingFaceModel) and model.folder is None

    def _compare_model_file(self, key: str, old: Input | None, new: Input | None) -> None:
        if old and new and not (old.digest and new.digest):  # A file that is missing is reported when it is run.
            return
        before = f"the code that {old.path} had then" if old else "a built-in family"
        after = f"{key}={new.path}" if new else f"a job without {key}"
        raise self._refusal(f"It was trained with {before}, and {after} is another model. Undo that.", self._branch)

    def _compare_replaceable(self, name: str, old: Input | None, new: Input | None) -> None:
        """Handles data, rewards and a teacher. They are read at every start, so a run can continue with others."""
        role = self._roles.get(name)
        if new is None:
            if role in ("data", "script"):
                self._found.changed.append(name)
                del self._found.inputs[name]
            return
        is_in_place = bool(old and old.is_at(new.path))
        was_unreadable = is_in_place and old and not old.digest
        if not new.digest or was_unreadable or (not old and role not in _ADDABLE_ROLES):
            return
        if role == "script" and is_in_place and not self._is_fix_after_failure(name, new):
            raise self._refusal(
                f"{name}={new.path} has been edited. Put the old code back. To use the new code from step "
                f"{self._step} on, save it under another name and set {name} to that."
            )
        self._found.changed.append(name)
        if role == "frozen weights" and is_in_place and old:  # The recorded weights are opened, and checked then.
            self._found.inputs[name] = old
        elif role == "data" and not self._config.kind.tracks_data_changes:
            notice(f"{new.path} has changed since the checkpoint. Training continues at the same row number.")
        elif role not in ("data", "checked when opened"):  # Those are reported when they are opened.
            notice(f"From step {self._step} on, the run uses other content for {name}: {new.path}, as it is now.")

    def _is_fix_after_failure(self, name: str, new: Input) -> bool:
        """Returns whether bad input stopped the last attempt, or that attempt already had this content."""
        summary = read_summary(self._run)
        return summary.is_stopped_by_input or (summary.facts.inputs or {}).get(name) == new.digest

    def _refusal(self, cause: str, other_fix: str = "Or choose another run_name to start a new run.") -> InputError:
        return InputError(f"The run {self._run.path.name} cannot resume. {cause} {other_fix}")


def _is_later_version(old: Input, new: Input) -> bool:
    """Returns whether the weights are another checkpoint of the same run, or another commit of the same hub model."""
    if old.location == new.location:
        return False
    if is_hub_id(old.location) and "@" in old.location:
        return old.location.partition("@")[0] == new.location.partition("@")[0]
    before = PurePosixPath(old.location)
    now = PurePosixPath(new.location)
    return before.parent == now.parent and before.name.isdecimal()
