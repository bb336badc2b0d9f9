"""Holds a job while it is being set up, and writes its config without replacing a file or a run. It needs no JAX."""

import itertools
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from maxdeck.engine.config.values import folder_name
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.questions import HARDWARE, NEW_JOB_SETTINGS, Answers, config_text, questions, settings_of
from maxdeck.engine.plan.hardware import Slice, find_slice
from maxdeck.engine.program import path_argument
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage.buckets import any_path, failures_as_bad_input

OUTPUT_KEY = "base_output_directory"


@dataclass(frozen=True)
class JobDraft:
    """Holds the answers to the job's questions, and any other keys.

    The hardware may also be a slice elsewhere, such as v6e-8. In a clone, a model or data that is left empty stays
    unset, since other keys may give it.
    """

    answers: Answers
    keys: Mapping[str, str]
    given_name: str = ""
    is_clone: bool = False

    @property
    def remote_hardware(self) -> Slice | None:
        """Returns the hardware if it is elsewhere, or None for this host. It raises for an unknown name."""
        hardware = self.answers.get("hardware") or "auto"
        return None if hardware in HARDWARE else find_slice(hardware)

    @property
    def directory(self) -> Path:
        """Returns the folder in which the run's folder will be."""
        return any_path(self.keys.get(OUTPUT_KEY) or "runs")

    @property
    def name(self) -> str:
        """Returns the given run name, or else a free one that says what the job trains on."""
        if self.given_name:
            return self.given_name
        data = os.path.basename(self.answers.get("data", "").rstrip("/")).partition(".")[0]  # noqa: PTH119 (any text)
        words = re.findall(r"[^\W_]+", f"{self.answers['job']} {data[:40]}")
        return free_name("-".join(words), self._is_taken_here)

    @property
    def file(self) -> str:
        """Returns the config's path, as an argument."""
        return path_argument(f"{self.name}.yml")

    @property
    def run(self) -> RunFolder:
        """Returns the folder that the run will have."""
        return RunFolder(self.directory / self.name)

    def with_fixed_name(self) -> "JobDraft":
        """Returns the draft with its name as given, since a derived name changes once its config is written."""
        return replace(self, given_name=self.name)

    def default(self, name: str) -> str:
        """Returns what an empty answer to a question means."""
        if name == "data" or (self.is_clone and name in ("model", "tokenizer", "rewards")):
            return ""
        return questions(self.answers)[name].default

    def settings(self) -> dict[str, str]:
        """Returns the keys of the job's config."""
        answers = {name: self.answers.get(name) or self.default(name) for name in questions(self.answers)}
        if remote := self.remote_hardware:
            answers["hardware"] = remote.chip.platform
        others = {key: value for key, value in self.keys.items() if value}
        return settings_of(answers) | ({} if self.is_clone else NEW_JOB_SETTINGS) | others | {"run_name": self.name}

    def _is_taken_here(self, name: str) -> bool:
        is_local = "://" not in self.keys.get(OUTPUT_KEY, "")  # A bucket is too slow to ask at every keystroke.
        is_a_run = is_local and os.path.lexists(self.directory / name)
        return is_a_run or os.path.lexists(f"{name}.yml")

    def check_name(self) -> None:
        """Raises an InputError if the name is not a folder's, or if a local file or run has it."""
        try:
            folder_name(self.name)
        except ValueError as error:
            raise InputError(f"The name {error}.") from error
        if self._is_taken_here(self.name):
            raise self._taken(self.file if os.path.lexists(self.file) else self.run.path)

    def _taken(self, path: object) -> InputError:
        return InputError(f"{path} exists. Choose another name, such as {free_name(self.name, self._is_taken_here)}.")

    def write(self) -> None:
        """Writes the config to a new file. It raises an InputError if the file or the run exists."""
        self.check_name()
        text = config_text(self.settings())
        with failures_as_bad_input(self.run.path):
            if self.run.path.exists():  # In a bucket, which `check_name` does not ask.
                raise InputError(f"{self.run.path} exists. Choose another name.")
        try:
            with Path(self.file).open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"Cannot write {self.file}: {error.strerror}. Start maxdeck in another folder.") from error

    def remove_if_unstarted(self) -> None:
        """Removes the config that `write` wrote, unless the job got as far as making its run."""
        with suppress(OSError):
            if not self.run.events.exists():
                Path(self.file).unlink()


def free_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    """Returns the wanted name, or else the first of NAME-2, NAME-3 and so on that is not taken."""
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if not is_taken(name))
