"""Defines the wizard that adds a new architecture with `maxdeck bringup`, and follows its checks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.bringup import answers
from maxdeck.engine.bringup.report import Report, read_report
from maxdeck.engine.checkpoints.listing import list_model
from maxdeck.engine.config.architecture import preset_file_of, preset_files, text_shape
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.launch.tasks import TaskStatus
from maxdeck.engine.program import path_argument
from maxdeck.engine.storage.files import local_path, read_text
from maxdeck.engine.text import one_line, printable
from maxdeck.tui.render import wizards
from maxdeck.tui.render.failures import failure_messages, problems
from maxdeck.tui.screens.wizard import MODEL, Panel, Wizard
from maxdeck.tui.widgets.form import Field, errors_of

_MAX_ENTRY_WIDTH = 35
_ABOUT_STEPS = {
    "1. fit": "Builds a tiny transformers model from the config, and tries the options of maxdeck's blocks against its "
    "activations. It writes the family to model.py, with preset.yml and test_model.py beside it.",
    "2. table": "Maps every published tensor to a parameter, and says how the model differs from the nearest family.",
    "3. suite": "Checks the new file on a tiny model: logits, gradients, packing, cached decoding and export.",
    "4. verify": "Downloads the real weights, and compares them with transformers layer by layer, on the CPU.",
    "If a step fails": "It names the block that needs new code. Edit model.py, and press r. Your edits are kept, and "
    "the checks are repeated.",
}


class BringupSource(NamedTuple):
    """Holds what the wizard has read of the published model."""

    config: dict[str, Any]
    folder: str  # The default for the family's files.
    is_built_in: bool
    tensors: RenderableType


class BringupWizard(Wizard[BringupSource]):
    """Writes a family file for a Hugging Face model, and shows the checklist and each layer's match as they run."""

    NAME = "Bring up a model"
    VERB = "Bring up"
    MODEL_HELP = "Which model? A Hugging Face id or folder, of an architecture that transformers has."
    MODEL_SOURCES = ("hub",)

    def read_source(self, model: str) -> BringupSource:
        """Reads the model's config.json and its tensors' headers."""
        stored = answers.published_model(model, {})
        config = text_shape(stored.architecture())
        tensors = wizards.stored_model(list_model(stored))
        return BringupSource(config, answers.default_folder(stored), preset_file_of(config) is not None, tensors)

    def option_fields(self, source: BringupSource) -> Sequence[Field]:
        """Returns the fields for the folder and for the layers to verify."""
        folder = "Where to write model.py. The folder of an earlier bring-up is resumed, and edits to it are kept."
        layers = "How many layers of the real weights to compare: all, none or a number. The weights are downloaded."
        return [
            Field("out", "folder", folder, placeholder=source.folder),
            Field("layers", "layers", layers, placeholder="as many as fit in memory"),
        ]

    def option_errors(self, source: BringupSource) -> dict[str, str]:
        """Checks the folder and the number of layers."""
        checks: dict[str, Callable[[], object]] = {
            "out": lambda: answers.check_folder(self.answers["out"] or source.folder, force=False),
            "layers": lambda: answers.layer_count(self.answers["layers"] or "all"),
        }
        return errors_of(checks)

    def arguments(self, source: BringupSource) -> list[str]:
        """Returns the arguments of `maxdeck bringup`."""
        layers = ["--layers", self.answers["layers"]] if self.answers.get("layers") else []
        folder = self.answers.get("out") or source.folder
        return ["bringup", path_argument(self.model), "--out", path_argument(folder), *layers, "--yes"]

    def summary(self) -> Panel:
        """Returns what the steps are, and then how far they have come."""
        if self.status is None:
            return "What a bring-up does", wizards.paragraphs(_ABOUT_STEPS)
        report = read_report(self.status.stdout)
        parts = [wizards.checklist(report, is_running=self.is_task_running, is_brief=not self.is_roomy)]
        if not self.is_task_running:
            parts += [*([Text()] if self.is_roomy else []), self._ending(self.status, report)]
        if self.is_roomy:
            parts += [Text(), _survey(report), *self._family_file(report)]
        return "Checklist", Group(*parts)

    def _ending(self, status: TaskStatus, report: Report) -> RenderableType:
        if status.state == "done":
            return Text("\n".join(report.ending[:2]), "bold", overflow="fold")
        if not report.ending:
            return problems("It did not finish. Esc goes back to the options.", failure_messages(status))
        if self.answers["layers"] == "none" and report.passed.get("suite"):
            return Text("Not verified, as asked. Esc goes back to the options.", "bold")
        return Text(f"Not done. Fix {one_line(self._model_file())} as the step describes, and press r.", "bold")

    def _model_file(self) -> Path:
        assert self.source is not None
        return local_path(self.answers["out"] or self.source.folder) / answers.MODEL_FILE

    def _family_file(self, report: Report) -> list[RenderableType]:
        """Renders the file that is being checked, once it has been written."""
        with suppress(InputError):
            if report.passed:
                code = printable(read_text(self._model_file()))
                return [Text(), Text(one_line(self._model_file()), "bold"), Text(code, "dim", overflow="fold")]
        return []

    def details(self) -> Panel:
        """Returns the built-in families, then the model's config, and then its comparison with transformers."""
        if self.step == MODEL or self.source is None:
            return "These are built in, and need no bring-up", Group(self._families(), self.known_models())
        parts = [_config(self.source)]
        if self.status is None:
            return "The model", Group(*parts)
        report = read_report(self.status.stdout)
        if not self.is_roomy:
            parts = [_survey(report), Text(), *parts]
        if not report.layers:
            return "The model", Group(*parts)
        matched = sum(match.holds for match in report.layers)
        title = f"Layer by layer: {matched} of {report.layers[-1].total} match transformers"
        return title, Group(wizards.layer_matches(report.layers), Text(), *parts)

    def _families(self) -> RenderableType:
        sizes = {file.default["model_type"]: short_list(file.presets, 2) for file in preset_files()}
        if self.is_roomy:
            return wizards.described(dict(sorted(sizes.items())))
        return Columns([Text(name) for name in sorted(sizes)], padding=(0, 2), equal=True, column_first=True)


def _survey(report: Report) -> Text:
    return Text("\n".join(report.survey) or "Reading the config and the tensors' headers...")


def _config(source: BringupSource) -> RenderableType:
    state = "is built in already" if source.is_built_in else "is a new architecture"
    heading = Text(f"{one_line(source.config.get('model_type'))} {state}. Its config.json has:", "bold")
    entries = [Text.assemble((f"{one_line(key)} ", "dim"), one_line(x)) for key, x in source.config.items()]
    short = [entry for entry in entries if entry.cell_len <= _MAX_ENTRY_WIDTH]
    long = [entry for entry in entries if entry.cell_len > _MAX_ENTRY_WIDTH]
    return Group(heading, Columns(short, padding=(0, 3), column_first=True), *long, Text(), source.tensors)
