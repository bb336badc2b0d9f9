"""Defines the first screen of the mesh wizard, which asks what to plan. The ranking and the config follow it."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.screen import Screen

from maxdeck.engine.config.sources import split_arguments
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.model_catalog import CatalogModel, list_presets
from maxdeck.engine.plan import amounts
from maxdeck.engine.plan.hardware import chips, find_chip, find_slice, sizes_of
from maxdeck.engine.plan.ranking import Ranking
from maxdeck.engine.text import count, duration, one_line
from maxdeck.tui.app import app_of
from maxdeck.tui.background import in_background
from maxdeck.tui.mesh_client import PlanInputs, rank_in_child
from maxdeck.tui.render.status import table
from maxdeck.tui.screens.job_pickers import catalog_items
from maxdeck.tui.screens.mesh_config import MeshConfig
from maxdeck.tui.screens.mesh_ranking import MeshRanking
from maxdeck.tui.screens.pickers import FileBrowser, Item, ListPicker
from maxdeck.tui.widgets.drawing import Drawing, Page
from maxdeck.tui.widgets.form import Field, Form
from maxdeck.tui.widgets.key_hints import KeyHints

_THIS_HOST = "host"
_HARDWARE_FORMS = {
    "v5p-128": "One TPU slice, by its accelerator type",
    "2xv6e-256": "Several slices, joined by the data centre network",
    "h100-16": "GPUs, in hosts of eight",
    "v6e": "The chip's smallest slice on which the job fits",
    _THIS_HOST: "This host's own devices",
}


class MeshWizard(Screen[None]):
    """Asks for a job's model, hardware and sizes, and then opens the ranking of its meshes.

    `model` is a preset, a MODEL or a config file. `hardware` is a slice, a chip or "host".
    """

    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    MeshWizard #progress { height: auto; max-height: 4; padding: 0 1; }
    MeshWizard #references { height: 1fr; layout: horizontal; }
    MeshWizard #chips { width: 1fr; }
    MeshWizard #presets { display: none; width: 1fr; }
    MeshWizard.wide #chips { width: 72; }
    MeshWizard.wide #presets { display: block; }
    """
    BINDINGS = [
        Binding("ctrl+s", "rank", "rank", priority=True),
        Binding("pagedown", "page(1)", "more chips", key_display="PgDn", priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("escape", "back", "back"),
    ]

    def __init__(self, model: str = "", hardware: str = "") -> None:
        super().__init__()
        self._model = model
        self._hardware = hardware
        self._asked_at: float | None = None  # When the ranking that is under way began.

    def compose(self) -> ComposeResult:
        """Yields the form, the line of progress, and the tables of chips and presets."""
        self.form = Form(self._fields(), classes="panel")
        self.form.border_title = "Plan a job: find the mesh that fits and is fastest"
        yield self.form
        yield Drawing(id="progress")
        pages = [Page(id="chips", classes="panel"), Page(id="presets", classes="panel")]
        for page, title in zip(pages, ("Chips", "Presets"), strict=True):
            page.can_focus = False
            page.border_title = title
        yield Container(*pages, id="references")
        yield KeyHints()

    def _fields(self) -> list[Field]:
        model_help = "A preset, a Hugging Face id, a model's folder or a config file. No weights are read."
        hardware_help = "A slice such as v5p-128 or h100-16, host, or a chip for its smallest slice that fits."
        keys_help = "More keys, which stay fixed, such as enable_lora=true or ici_tensor_parallelism=4."
        return [
            Field("model", "Model", model_help, self._model, picker=partial(_model_picker, app_of(self).directory)),
            Field("hardware", "Hardware", hardware_help, self._hardware, _THIS_HOST, picker=_hardware_picker),
            Field("rows", "Global batch", "The rows in one step, over all devices.", placeholder="auto"),
            Field("length", "Length", "The tokens in one row.", placeholder="auto"),
            Field("tokens", "Tokens", "The tokens to train on, such as 300B or 2T.", placeholder="20 per parameter"),
            Field("price", "Price", "What you pay for one chip for an hour, in any currency.", placeholder="none"),
            Field("keys", "Other keys", keys_help, placeholder="none"),
            Field("rank", "Rank the meshes", "It needs no accelerator, and writes nothing yet.", is_button=True),
        ]

    def on_mount(self) -> None:
        """Puts the focus on the first field that needs an answer, and fills the tables."""
        self._ticker = self.set_interval(0.5, self._draw_progress, pause=True)
        self.form.focus_field("model" if not self._model else "rows" if self._hardware else "hardware")
        self.query_one("#chips", Page).show(lambda *_: _chip_table())
        self.run_worker(self._list_presets(), group="presets")

    async def _list_presets(self) -> None:
        presets = await in_background(list_presets)
        self.query_one("#presets", Page).show(lambda *_: _preset_list(presets))

    def on_form_changed(self) -> None:
        """Drops any ranking that is under way, since it is for other answers."""
        self._stop_ranking()
        self.form.set_errors({})

    async def action_rank(self) -> None:
        """Presses the form's button."""
        await self.form.action_submit()

    def on_form_pressed(self) -> None:
        """Checks the answers, and starts the ranking if they are good."""
        answers = self.form.values
        inputs = PlanInputs(**answers | {"hardware": answers["hardware"] or _THIS_HOST})
        errors = _errors(inputs)
        self.form.set_errors(errors)
        if errors:
            self.form.focus_field(next(iter(errors)))
            return
        self._asked_at = time.monotonic()
        self._ticker.resume()
        self._draw_progress()
        self.run_worker(self._rank(inputs), exclusive=True)

    async def _rank(self, inputs: PlanInputs) -> None:
        try:
            ranking, notes = await rank_in_child(inputs)
        except InputError as error:
            self._end_progress(Text(f"! {one_line(error)}", "bold red"))
            return
        self._end_progress(Text())
        self.app.push_screen(MeshRanking(inputs, ranking, rank_in_child, self._show_config), self._take_back)
        for note in notes:
            self.notify(one_line(note), markup=False)

    def _show_config(self, inputs: PlanInputs, ranking: Ranking, index: int) -> None:
        self.app.push_screen(MeshConfig(inputs, ranking, index))

    def _take_back(self, inputs: PlanInputs | None) -> None:
        """Shows the sizes and the hardware that the user changed on the ranking's screen."""
        for name, value in asdict(inputs).items() if inputs else ():
            self.form.set_value(name, value)

    def _draw_progress(self) -> None:
        if self._asked_at is not None:
            text = Text(f"Ranking... {duration(time.monotonic() - self._asked_at)}. Esc cancels.", "yellow")
            self.query_one("#progress", Drawing).show(lambda *_: text)

    def _end_progress(self, outcome: Text) -> None:
        self._asked_at = None
        self._ticker.pause()
        self.query_one("#progress", Drawing).show(lambda *_: outcome)

    def _stop_ranking(self) -> None:
        self.workers.cancel_group(self, "default")
        self._end_progress(Text())

    def action_page(self, direction: int) -> None:
        """Scrolls the tables down (1) or up (-1)."""
        for page in self.query(Page):
            page.scroll_relative(y=direction * page.size.height, animate=False)

    def action_back(self) -> None:
        """Cancels the ranking that is under way, or else returns to the screen below."""
        if self._asked_at is not None:
            self._stop_ranking()
        elif self in self.app.screen_stack[2:]:
            self.dismiss()


def _errors(inputs: PlanInputs) -> dict[str, str]:
    """Returns what is wrong with each answer, as far as that is known without reading the model."""
    checks: dict[str, Callable[[str], object]] = {
        "hardware": lambda name: name == _THIS_HOST or (find_slice if "-" in name else find_chip)(name),
        "rows": amounts.whole_number,
        "length": amounts.whole_number,
        "tokens": amounts.token_count,
        "price": amounts.price,
        "keys": lambda _: split_arguments(inputs.job_arguments()),
    }
    errors = {} if inputs.model else {"model": "Name a model. Enter lists them."}
    for name, check in checks.items():
        try:
            if answer := getattr(inputs, name):
                check(answer)
        except InputError as error:
            errors[name] = one_line(error)
    return errors


def _model_picker(runs_directory: Path, current: str) -> FileBrowser:
    def describe(path: Path) -> str | None:
        if path.is_dir():
            return "model" if (path / "config.json").is_file() else None
        return "config" if path.suffix in (".yml", ".yaml") else None

    known = partial(catalog_items, runs_directory, ("preset", "hub", "run"))
    return FileBrowser("Pick a model or a config, or type a Hugging Face id", current, known=known, describe=describe)


def _hardware_picker(_current: str) -> ListPicker:
    known = [chip for chip in chips() if chip.memory]
    items = [Item(_THIS_HOST, "this host's devices"), *(Item(x.name, "its smallest slice that fits") for x in known)]
    for chip in known:
        items += [Item(x.name, f"{x.chips:,} x {chip.memory * chip.devices:g} GiB") for x in sizes_of(chip)]
    return ListPicker("Pick the hardware, or type a slice such as 2xv5p-128", items, takes_typed=True)


def _chip_table() -> RenderableType:
    rows = []
    for chip in chips():
        if chip.memory:
            sizes = sizes_of(chip)
            figures = (chip.memory, chip.tflops or 0, chip.bandwidth)
            rows.append((chip.name, *(f"{x * chip.devices:,.0f}" for x in figures), f"{sizes[0]} to {sizes[-1]}"))
    listed = table(("chip", "usable GiB", "TFLOP/s", "GB/s", "slices"), rows, right=(1, 2, 3))
    return Group(listed, Text(), table(("hardware", "means"), [*_HARDWARE_FORMS.items()]))


def _preset_list(presets: list[CatalogModel]) -> RenderableType:
    entries = [Text.assemble(model.name, (f" {count(model.parameters or 0)}", "dim")) for model in presets]
    return Columns(entries, (0, 2), column_first=True)
