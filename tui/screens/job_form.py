"""Defines the new-job screen's form: the questions that `init` asks, a launcher's options, and any other keys."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from textual.screen import Screen

from maxdeck.engine.config.architecture import SHAPE_KEYS
from maxdeck.engine.config.data import DATA_KEYS
from maxdeck.engine.config.load import choices
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import is_hub_id
from maxdeck.engine.jobs.job_draft import OUTPUT_KEY, JobDraft
from maxdeck.engine.jobs.questions import (
    JOBS,
    TRAINING_QUESTIONS,
    Question,
    check_training_answer,
    config_text,
    default_text,
    is_preset,
    questions,
)
from maxdeck.engine.launch.launchers import LAUNCHERS, SWITCH_ON, launch_arguments, launchers_for
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.plan.hardware import Slice
from maxdeck.tui.app import app_of
from maxdeck.tui.screens import job_pickers
from maxdeck.tui.widgets.form import Field, Form, FormHelp, errors_of

ADD_KEY = "add-key"
_KEY = "key:"  # Prefixes keep the fields of config keys and of launchers' flags apart from the questions.
_FLAG = "flag:"
_UNSET = "default"
_PLACEHOLDERS = {"data": "Enter to browse", "column": "found by name"}
_HARDWARE_HELP = "This host (auto, tpu, gpu or cpu), or a slice elsewhere, such as v6e-8 or h100-16."
_NAME_HELP = "The run's name, and its config's. It never replaces a file or a run."


class JobForm(Form):
    """Shows the fields that apply to the answers so far, and reads them as a `JobDraft`."""

    def __init__(
        self, answers: Mapping[str, str], keys: Mapping[str, str], name: str, help_line: FormHelp, *, is_clone: bool
    ) -> None:
        self._first = JobDraft(answers, keys, name, is_clone)
        self._key_names = [*keys]
        # A cloned run's stored shape would override that of any other model, so it goes when the model is changed.
        self._stored_shape = {"architecture", *SHAPE_KEYS} if "architecture" in keys else set()
        self._is_strict = False  # Whether an answer that is missing counts as an error yet.
        super().__init__([*self._fields(self._first, "")], help_line)

    @property
    def draft(self) -> JobDraft:
        """Returns the job as the form has it now."""
        values = self.values
        answers = {name: value for name, value in values.items() if ":" not in name}
        keys = {name.removeprefix(_KEY): value for name, value in values.items() if name.startswith(_KEY)}
        keys = {key: "" if value == _UNSET and _options(key) else value for key, value in keys.items()}
        return replace(self._first, answers=answers, keys=keys, given_name=values["name"])

    @property
    def has_preset(self) -> bool:
        """Returns whether the model is a preset, and no folder or run of the same name."""
        model = self.values["model"]
        return is_preset(model) and not any(map(os.path.exists, (model, f"{app_of(self).directory}/{model}")))

    @property
    def is_naming_remote(self) -> bool:
        """Returns whether the user is in the middle of a URL or a hub id. Its prefixes must not be looked up."""
        name = self.focused_name
        text = self.values.get(name, "")
        is_on_the_hub = name != "data" and is_hub_id(text) and not os.path.lexists(text)
        return self.is_typing(name) and ("://" in text or is_on_the_hub)

    # The fields.

    async def update_fields(self) -> None:
        """Shows the fields, and the defaults, that follow from the answers."""
        if _remote(self.draft) and OUTPUT_KEY not in self._key_names:
            self._key_names.insert(0, OUTPUT_KEY)
        await self.set_fields([*self._fields(self.draft, self.values.get("launcher", ""))])

    async def add_key(self, key: str) -> None:
        """Moves the focus to the field that sets a config key, which is added if there is none."""
        owners = {each: name for name, question in questions(self.draft.answers).items() for each in question.keys}
        owners["run_name"] = "name"
        owners.pop("reward_functions", None)  # Beside a file of rewards, it picks among them.
        if key not in owners and key not in self._key_names:
            self._key_names.append(key)
        self._stored_shape.discard(key)
        await self.update_fields()
        self.call_after_refresh(self.focus_field, owners.get(key, _KEY + key))

    def _fields(self, draft: JobDraft, launcher: str) -> Iterator[Field]:
        for question in questions(draft.answers).values():
            yield self._question_field(question, draft)
            if question.name == "hardware" and (remote := _remote(draft)):
                yield from _launcher_fields(remote, launcher)
        yield Field("name", "name", _NAME_HELP, self._first.given_name, replace(draft, given_name="").name)
        has_first_model = draft.answers.get("model", "") == self._first.answers.get("model", "")
        for key in self._key_names:
            if has_first_model or key not in self._stored_shape:
                yield _key_field(key, self._first.keys.get(key, ""))
        yield Field(ADD_KEY, "Add any key", "Search every config key by its name or its help.", is_button=True)
        yield Field("start", "Start", "Write the config, and run the command below.", is_button=True)

    def _question_field(self, question: Question, draft: JobDraft) -> Field:
        name = question.name
        first = self._first.answers.get(name, "")
        placeholder = draft.default(name) or _PLACEHOLDERS.get(name, "")
        field = Field(name, question.label, question.text, first, placeholder, picker=self._picker(name))
        if name == "hardware":
            return replace(field, help=_HARDWARE_HELP)
        offered = questions(self._first.answers).get(name, question).choices  # A clone's own rank stays on offer.
        return replace(field, choices=offered)

    def _picker(self, name: str) -> Callable[[str], Screen[Any]] | None:
        def pick_model(current: str) -> Screen[Any]:
            is_from_scratch = JOBS[self.values["job"]].is_from_scratch
            sources = ("preset", "hub", "run") if is_from_scratch else ("hub", "run", "preset")
            return job_pickers.model_picker(current, app_of(self).directory, sources)

        return {
            "model": pick_model,
            "tokenizer": lambda current: job_pickers.model_picker(current, app_of(self).directory),
            "data": job_pickers.data_picker,
            "hardware": job_pickers.hardware_picker,
            "rewards": job_pickers.rewards_picker,
        }.get(name)

    # What the answers come to.

    def config_or_nothing(self, *, has_comments: bool) -> str:
        """Returns the config's text, or nothing while an answer is too wrong to write."""
        with suppress(InputError):
            return config_text(self.draft.settings(), has_comments=has_comments)
        return ""

    def arguments(self) -> list[str]:
        """Returns the arguments of the command that starts the job."""
        draft = self.draft
        values = self.values
        remote = _remote(draft)
        if not remote or "launcher" not in values:
            return ["train", draft.file, "--detach"]
        flags = {name.removeprefix(_FLAG): value for name, value in values.items() if name.startswith(_FLAG)}
        return launch_arguments(draft.file, values["launcher"], remote, flags)

    def preview_request(self) -> dict[str, str] | None:
        """Returns what the preview's process is asked, or None if there is nothing to preview yet."""
        draft = self.draft
        has_begun = draft.is_clone or draft.answers["model"] or draft.answers["data"]
        config = self.config_or_nothing(has_comments=False)
        if not has_begun or not config or self.is_naming_remote:
            return None
        return {"config": config, "hardware": str(draft.remote_hardware or "")}

    # Errors.

    def show_problems(self, problems: Sequence[str]) -> None:
        """Shows the form's own errors, and each of `problems` that is about the value of an added key."""
        errors = self._errors()
        for problem in problems:
            if (found := re.match(r"([\w.]+)=\S* (should|must) ", problem)) and found[1] in self._key_names:
                errors.setdefault(_KEY + found[1], problem)
        self.set_errors({name: text for name, text in errors.items() if self._is_strict or not self.is_typing(name)})

    @property
    def has_bad_answer(self) -> bool:
        """Returns whether an answer is wrong, or only half typed, so that a preview could only repeat that."""
        return bool(self._errors().keys() & {"hardware", *TRAINING_QUESTIONS})

    def validate(self) -> bool:
        """Returns whether the job can be written. If not, it shows the errors and moves to the first."""
        self._is_strict = True
        errors = self._errors()
        self.set_errors(errors)
        if errors:
            self.focus_field(next(name for name in self.values if name in errors))
        return not errors

    def _errors(self) -> dict[str, str]:
        draft = self.draft
        checks: dict[str, Callable[[], object]] = {"hardware": lambda: draft.remote_hardware, "name": draft.check_name}
        for name, question in questions(draft.answers).items():
            if name in TRAINING_QUESTIONS and name in draft.answers:
                checks[name] = partial(check_training_answer, question, draft.answers[name])
        errors = errors_of(checks)
        for name, value in self.values.items():
            if without_tokens(value) != value:
                errors[name] = "This holds an access token, which is never written to a config. Set HF_TOKEN instead."
            elif self._is_strict and not value and name in self._required(draft):
                errors[name] = "The job needs this."
        return errors

    def _required(self, draft: JobDraft) -> list[str]:
        has_other_data = draft.is_clone or draft.keys.keys() & {*DATA_KEYS, "dataset_type"}
        launcher = LAUNCHERS.get(self.values.get("launcher", ""))
        flags = [_FLAG + option.flag for option in launcher.options if option.is_required] if launcher else []
        return flags if has_other_data else ["data", *flags]


def _remote(draft: JobDraft) -> Slice | None:
    """Returns the hardware if it is elsewhere. A name that is not a slice's yet counts as this host."""
    with suppress(InputError):
        return draft.remote_hardware
    return None


def _launcher_fields(hardware: Slice, chosen: str) -> Iterator[Field]:
    launchers = launchers_for(hardware)
    described = {name: launcher.description for name, launcher in launchers.items()}
    yield Field("launcher", "launcher", "How is the job submitted?", choices=described)
    for option in launchers.get(chosen, next(iter(launchers.values()))).options:
        name, label = _FLAG + option.flag, f"--{option.flag}"
        if option.is_switch:
            yield Field(name, label, option.help, choices={"no": "", SWITCH_ON: ""})
        else:
            yield Field(name, label, option.help, placeholder="required" if option.is_required else "optional")


def _options(key: str) -> tuple[str, ...]:
    """Returns the values that a key allows, or nothing if it takes free text."""
    if key not in FIELDS:
        return ()
    return ("true", "false") if FIELDS[key].annotation in (bool, bool | None) else choices(key)


def _key_field(key: str, value: str) -> Field:
    if key not in FIELDS:
        return Field(_KEY + key, key, "A setting of the run that is cloned. Leave it empty to drop it.", value)
    default = default_text(key)
    options = [_UNSET, *_options(key), *filter(None, [value])] if _options(key) else []
    described = dict.fromkeys(options, "") | ({_UNSET: default} if options else {})
    return Field(_KEY + key, key, FIELDS[key].description or "", value, default, described)
