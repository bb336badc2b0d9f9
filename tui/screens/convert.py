"""Defines the wizard that converts a checkpoint, or exports a run, with `maxdeck convert`."""

import itertools
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.checkpoints.listing import Listing, list_model
from maxdeck.engine.config.sources import split_arguments
from maxdeck.engine.convert import choices
from maxdeck.engine.convert.destination import checked_destination
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import StoredModel, is_adapter
from maxdeck.engine.infer.model_config import found_model
from maxdeck.engine.launch.tasks import TaskStatus
from maxdeck.engine.program import path_argument
from maxdeck.tui.render import wizards
from maxdeck.tui.render.failures import failure_messages, problems
from maxdeck.tui.screens.wizard import MODEL, Panel, Wizard
from maxdeck.tui.widgets.form import Field, errors_of

_SOURCES = {
    "a run": "Its folder, for the last checkpoint, or RUN/checkpoints/STEP.",
    "Hugging Face": "An id such as Qwen/Qwen3-0.6B, or a folder of safetensors.",
    "MaxText": "A run, a step or its items folder, local or in a bucket.",
    "PEFT": "An adapter, which is merged into its base.",
}
_ABOUT_TARGETS = {
    "hf": "A folder of safetensors files, with config.json and the tokenizer. transformers and vLLM load it as it is.",
    "maxdeck": "maxdeck's own checkpoint, with checksums. It can hold the optimizer state, so training can continue.",
    "maxtext": "An Orbax checkpoint in MaxText's tree. The keys that MaxText needs for it are written to maxtext.yml.",
    "gguf": "One file, with the tokenizer, for llama.cpp. It needs the gguf extra, and cannot be verified here.",
    "peft": "Only the adapter of a LoRA run, which is small. PEFT loads it on top of the base model.",
}
_ONLY_WITH_FLAGS = {
    "Average a run's last checkpoints": "maxdeck convert RUN averaged --to hf --average-last 3",
    "Average two models": "maxdeck convert MODEL averaged --to hf --average OTHER",
    "Write smaller files": "maxdeck convert MODEL exported --to hf --max-shard-size 2GB",
    "Replace an earlier export": "maxdeck convert MODEL exported --to hf --force",
}
_VERIFY = {"no": "only write it", "yes": "keep the result only if its logits agree with the source's"}


class ConvertSource(NamedTuple):
    """Holds what the wizard has read of the model, so that no keystroke waits for a disk or a bucket."""

    stored: StoredModel
    listing: Listing
    is_adapter: bool
    targets: dict[str, str]
    shapes: dict[str, str]
    optimizer_choices: dict[str, dict[str, str]]  # By target.
    drawing: RenderableType


class ConvertWizard(Wizard[ConvertSource]):
    """Converts a model to another format. Given a `source`, it starts at the options, whose defaults export it."""

    NAME = "Convert a model"
    VERB = "Convert"
    MODEL_HELP = "Which model? A Hugging Face id, a folder, a run or a checkpoint."
    MODEL_SOURCES = ("run", "hub")

    def __init__(self, source: str = "") -> None:
        super().__init__(source)

    def read_source(self, model: str) -> ConvertSource:
        """Lists the model's tensors, and finds what it can be written as."""
        stored = found_model(model, {})
        listing = list_model(stored)
        targets = choices.targets_for(listing, stored)
        if is_adapter(stored):
            targets = {
                name: text if name == "peft" else f"{text}, with the adapter merged in"
                for name, text in targets.items()
            }
        optimizer = {target: choices.optimizer_choices(listing, stored, target) for target in targets}
        shapes = choices.shape_choices(listing, stored)
        return ConvertSource(
            stored, listing, is_adapter(stored), targets, shapes, optimizer, wizards.stored_model(listing)
        )

    def _target(self, source: ConvertSource) -> str:
        answer = self.answers.get("to", "")
        return answer if answer in source.targets else next(iter(source.targets))

    def _merges(self, source: ConvertSource) -> bool:
        return source.is_adapter and self._target(source) != "peft"

    def _free_destination(self, source: ConvertSource) -> str:
        names = (choices.default_destination(self.model, self._target(source), n) for n in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))

    def _destination(self, source: ConvertSource) -> str:
        return self.answers.get("destination") or self._free_destination(source)

    def option_fields(self, source: ConvertSource) -> Iterator[Field]:
        """Yields the fields that apply to this model and to the chosen format."""
        target = self._target(source)
        if source.shapes:
            yield Field("shape", "run as", "It stores no config. Which model was it run as?", choices=source.shapes)
        yield Field("to", "format", "", choices=source.targets)
        dtypes = choices.dtypes_for(source.listing, is_computed=self._merges(source), target=target)
        yield Field("dtype", "dtype", "The dtype of the weights.", choices=dtypes)
        if source.optimizer_choices[target]:
            yield Field("optimizer", "optimizer", "Keep its state?", choices=source.optimizer_choices[target])
        if target != "gguf":
            yield Field("verify", "verify", "Compare the logits?", choices=_VERIFY)
        text = f"The {'file' if target == 'gguf' else 'folder'} to write: local, gs:// or s3://. It must be new."
        yield Field("destination", "write to", text, placeholder=self._free_destination(source))
        text = "Any key=value, with spaces between, such as model_name=llama3.1-8b or tokenizer_path=FOLDER."
        yield Field("keys", "other keys", text, placeholder="none")

    def _keys(self) -> list[str]:
        """Returns the key=value arguments that were typed, or raises an InputError."""
        try:
            words = shlex.split(self.answers.get("keys", ""))
        except ValueError as error:
            raise InputError(f"{error}. Close the quote.") from error
        if any(word.startswith("-") for word in words) or split_arguments(words)[0] is not None:
            raise InputError("Write key=value, with spaces between several and none around the =.")
        return words

    def option_errors(self, source: ConvertSource) -> dict[str, str]:
        """Checks the keys, and that the destination is new."""
        destination = self._destination(source)
        is_new = partial(checked_destination, destination, [source.stored], force=False, to=self._target(source))
        return errors_of({"destination": is_new, "keys": self._keys})

    def arguments(self, source: ConvertSource) -> list[str]:
        """Returns the arguments of `maxdeck convert`."""
        answers = self.answers
        words = ["convert", path_argument(self.model), path_argument(self._destination(source))]
        if answers.get("shape", choices.UNSURE) != choices.UNSURE:
            words.append(f"model_name={answers['shape']}")
        with suppress(InputError):  # They are half typed.
            words += self._keys()
        words += ["--to", self._target(source)]
        if answers.get("dtype", choices.AS_STORED) != choices.AS_STORED:
            words += ["--dtype", answers["dtype"]]
        switches = {
            "--merge-lora": self._merges(source),
            "--drop-optimizer": answers.get("optimizer") == "drop",
            "--verify": answers.get("verify") == "yes",
        }
        return [*words, *(flag for flag, is_on in switches.items() if is_on)]

    def summary(self) -> Panel:
        """Returns the formats, and then the conversion's progress or result."""
        if self.step == MODEL or self.source is None:
            more = Text("The command has more options:\n", "dim"), wizards.paragraphs(_ONLY_WITH_FLAGS)
            return "Formats that can be written", Group(wizards.paragraphs(_ABOUT_TARGETS), *more)
        offered = {target: _ABOUT_TARGETS[target] for target in self.source.targets}
        formats = wizards.paragraphs(offered, self._target(self.source))
        if self.status is None:
            return "Formats", formats
        return "Result", Group(_result(self.status), *([Text(), formats] if self.is_roomy else []))

    def details(self) -> Panel:
        """Returns the kinds of source, and then the chosen one's facts and tensors."""
        if self.step == MODEL or self.source is None:
            render = wizards.paragraphs if self.is_roomy else wizards.described
            return "What can be converted", Group(render(_SOURCES), self.known_models())
        return "Source", self.source.drawing


def _result(status: TaskStatus) -> RenderableType:
    notes = [Text(line, "dim") for line in status.stderr.splitlines() if line.startswith("note: ")]
    if status.state == "running":
        return Text(status.stderr.strip().rpartition("\n")[2] or "Converting...", "cyan")
    if status.state == "done":
        return Group(Text(status.stdout.strip(), "bold", overflow="fold"), *notes)
    return problems("The conversion did not finish. Esc goes back to the options.", failure_messages(status))
