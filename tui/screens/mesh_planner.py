"""Defines the screen of `maxdeck mesh`: the candidates, and the selected one's memory and mesh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import DataTable, Footer

from maxdeck.engine.errors import InputError
from maxdeck.engine.plan import search
from maxdeck.engine.plan.hardware import Slice, sizes_of
from maxdeck.engine.plan.search import Candidate
from maxdeck.engine.text import count, one_line
from maxdeck.tui.render import meshes
from maxdeck.tui.screens.dialogs import Help
from maxdeck.tui.widgets.drawing import Drawing

_MAX_SIZE = 2**24  # The limit for both the batch size and the sequence length.


def _mesh_last(row: tuple[str, ...]) -> tuple[str, ...]:
    """Moves the mesh to the last column. It may be long, and a narrow screen must not lose the numbers."""
    return *row[1:], row[0]


@dataclass(frozen=True)
class PlanInputs:
    """Holds what the candidates are ranked for: the hardware, global batch size and sequence length."""

    hardware: Slice
    rows: int
    length: int


class MeshPlanner(Screen[None]):
    """Ranks candidates as the batch, length and hardware change. On Enter it calls `choose` and exits."""

    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True, tooltip="Take this candidate"),
        Binding("B", "scale('rows', 2)", "batch", key_display="b/B", tooltip="Halve or double the global batch"),
        Binding("b", "scale('rows', 0.5)", show=False),
        Binding("L", "scale('length', 2)", "length", key_display="l/L", tooltip="Halve or double the sequence length"),
        Binding("l", "scale('length', 0.5)", show=False),
        Binding("C", "resize_slice(1)", "chips", key_display="c/C", tooltip="The next smaller or larger slice"),
        Binding("c", "resize_slice(-1)", show=False),
        Binding("question_mark", "help", "help"),
    ]

    def __init__(
        self,
        model: str,
        question: PlanInputs,
        tokens: float,
        rank: Callable[[PlanInputs], list[Candidate]],
        choose: Callable[[PlanInputs, Candidate], None],
    ) -> None:
        super().__init__()
        self.model = model
        self.question = question
        self.tokens = tokens
        self.rank = rank
        self.choose = choose
        self.candidates: list[Candidate] = []

    def compose(self) -> ComposeResult:
        """Yields the table of candidates and the panel for the selected one."""
        yield DataTable(cursor_type="row", cursor_foreground_priority="css")
        yield Drawing(id="candidate")
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        """Sets up the table and shows the first ranking."""
        table = self.query_one(DataTable)
        table.add_columns(*_mesh_last(search.COLUMNS))
        table.border_subtitle = f"estimates; days are for {count(self.tokens)} tokens"
        self.ask(self.question)

    def ask(self, question: PlanInputs) -> None:
        """Ranks the candidates for new inputs. If the inputs are invalid, it warns and keeps the old ranking."""
        try:
            self.candidates = self.rank(question)
            self.question = question
        except InputError as error:
            self.notify(one_line(error), severity="warning", markup=False)
            return
        table = self.query_one(DataTable)
        title = f"{one_line(self.model)} on {question.hardware}: {question.rows:,} rows of {question.length:,} tokens"
        table.border_title = Text(title)
        rows = (
            [Text(cell, "" if x.fits else "dim") for cell in _mesh_last(search.as_row(x, self.tokens))]
            for x in self.candidates
        )
        table.clear().add_rows(rows)
        self.on_data_table_row_highlighted()

    @property
    def candidate(self) -> Candidate:
        """Returns the candidate under the cursor."""
        return self.candidates[self.query_one(DataTable).cursor_row]

    def on_data_table_row_highlighted(self) -> None:
        """Draws the selected candidate's memory, step time and mesh."""
        candidate = self.candidate
        hardware = self.question.hardware

        def draw(width: int, height: int) -> Group:
            grid = meshes.chip_grid(hardware, candidate.shape.ici, width, height - 5)
            return Group(meshes.memory_bar(candidate, width), Text(search.time_line(candidate)), grid)

        self.query_one("#candidate", Drawing).show(draw)

    def action_scale(self, name: str, factor: float) -> None:
        """Multiplies "rows" or "length" by `factor`, and ranks again."""
        change: dict[str, Any] = {name: min(max(int(getattr(self.question, name) * factor), 1), _MAX_SIZE)}
        self.ask(replace(self.question, **change))

    def action_resize_slice(self, direction: int) -> None:
        """Moves to the next larger (1) or smaller (-1) slice, and ranks again."""
        now = self.question.hardware
        sizes = sizes_of(now.chip)[::direction] if now.chip.platform != "cpu" else []
        if other := next((each for each in sizes if direction * (each.chips - now.chips) > 0), None):
            self.ask(replace(self.question, hardware=replace(other, slices=now.slices)))

    def action_choose(self) -> None:
        """Reports the selected candidate and exits."""
        self.choose(self.question, self.candidate)
        self.app.exit()

    def action_help(self) -> None:
        """Shows the list of keys."""
        self.app.push_screen(Help({"Mesh": [*self.BINDINGS, *self.app.BINDINGS]}, "docs/planning.md has the method."))
