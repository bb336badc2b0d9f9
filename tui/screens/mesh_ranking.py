"""Defines the screen that ranks a job's meshes, and shows the selected one's memory, step time and layout."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.screen import Screen
from textual.widgets import DataTable

from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.hardware import find_slice, sizes_of
from maxdeck.engine.plan.ranking import Plan, Ranking
from maxdeck.engine.text import duration, one_line
from maxdeck.tui.mesh_client import PlanInputs
from maxdeck.tui.render import meshes
from maxdeck.tui.render.table import shortened_string
from maxdeck.tui.screens.dialogs import Help
from maxdeck.tui.widgets.drawing import Drawing
from maxdeck.tui.widgets.key_hints import KeyHints

_MAX_SIZE = 2**24  # The limit for both the batch size and the sequence length.
_DROPPED_FIRST = ("tokens/s", "bound", "step", "micro", "remat")  # The columns that a narrow screen does without.
_WIDE = 130
_TABLE_MARGIN = 3  # The border and the scroll bar.
Ranker = Callable[[PlanInputs], Awaitable[tuple[Ranking, list[str]]]]  # It also returns the planner's notes.


class MeshRanking(Screen[PlanInputs]):
    """Ranks candidates again as the batch, length and hardware change. Esc closes it with the latest inputs.

    On Enter it calls `choose` with the inputs, the ranking and the selected candidate's index.
    """

    DEFAULT_CSS = """
    MeshRanking #verdict { height: 2; padding: 0 1; }
    MeshRanking #plan { height: 13; }
    MeshRanking #estimates, MeshRanking #mesh { padding: 0 1; }
    MeshRanking #estimates { height: auto; max-height: 5; }
    MeshRanking #mesh { height: 1fr; }
    MeshRanking.tall #plan { height: 19; }
    MeshRanking.wide #plan { layout: horizontal; }
    MeshRanking.wide #estimates { width: 72; height: 1fr; max-height: 100%; }
    MeshRanking.wide #mesh { width: 1fr; }
    """
    BINDINGS = [
        Binding("enter", "choose", "choose", priority=True, tooltip="Take this candidate"),
        Binding("escape", "back", "back", tooltip="Back to the questions"),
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
        inputs: PlanInputs,
        ranking: Ranking,
        rank: Ranker,
        choose: Callable[[PlanInputs, Ranking, int], object],
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.ranking = ranking
        self._rank = rank
        self._choose = choose
        self._wanted: PlanInputs | None = None  # The inputs that are being ranked. A further key builds on them.
        self._asked_at = 0.0

    def compose(self) -> ComposeResult:
        """Yields the table of candidates, the verdict, and the panels for the selected candidate."""
        yield DataTable(cursor_type="row", cursor_foreground_priority="css")
        yield Drawing(id="verdict")
        yield Container(Drawing(id="estimates", classes="panel"), Drawing(id="mesh", classes="panel"), id="plan")
        yield KeyHints()

    def on_mount(self) -> None:
        """Shows the first ranking."""
        self._ticker = self.set_interval(0.5, self._draw_verdict, pause=True)
        self._draw()

    def on_resize(self) -> None:
        """Fits the table's columns to the new width."""
        self._draw()

    def on_data_table_row_highlighted(self) -> None:
        """Draws the selected candidate's memory, step time and mesh."""
        plan = self.plan
        estimates = self.query_one("#estimates", Drawing)
        estimates.border_title = meshes.memory_title(self.ranking, plan)
        estimates.show(partial(meshes.estimates, self.ranking, plan))
        mesh = self.query_one("#mesh", Drawing)
        mesh.border_title = f"The mesh of {self.ranking.devices:,} device(s)"
        mesh.show(partial(meshes.mesh_picture, self.ranking, plan))

    @property
    def plan(self) -> Plan:
        """Returns the candidate under the cursor."""
        return self.ranking.candidates[self.query_one(DataTable).cursor_row]

    def _draw(self) -> None:
        ranking = self.ranking
        table = self.query_one(DataTable)
        width = self.app.size.width
        job = f" on {ranking.hardware}: {ranking.global_batch_size:,} rows of {ranking.max_target_length:,} tokens"
        table.border_title = Text(shortened_string(one_line(ranking.model), max(width - len(job) - 6, 8)) + job)
        table.border_subtitle = Text(f"Estimates. {ranking.basis()}")
        # Those that fit come first. A narrow screen has no room for the longer cells of the others.
        fitting = [plan for plan in ranking.candidates if plan.fits]
        plans = fitting if fitting and width < _WIDE else ranking.candidates
        columns = ranking.model_copy(update={"candidates": plans}).table()
        widths = _column_widths(columns, width - _TABLE_MARGIN)
        cursor = table.cursor_row
        table.clear(columns=True)
        for title, cells in widths.items():
            table.add_column(title, width=cells)
        for index, plan in enumerate(plans):
            row = (shortened_string(columns[title][index], cells) for title, cells in widths.items())
            table.add_row(*(Text(cell, "" if plan.fits else "dim") for cell in row))
        table.move_cursor(row=min(cursor, len(plans) - 1))
        self._draw_verdict()
        self.on_data_table_row_highlighted()

    def _draw_verdict(self) -> None:
        text = Text(self.ranking.verdict(), "bold")
        if wanted := self._wanted:
            sizes = f"{wanted.rows} rows of {wanted.length} tokens on {one_line(wanted.hardware)}"
            text = Text(f"Ranking {sizes}... {duration(time.monotonic() - self._asked_at)}", "yellow")
        self.query_one("#verdict", Drawing).show(lambda *_: text, text)

    def _latest_inputs(self) -> PlanInputs:
        """Returns the inputs that are being ranked, or else the shown ones with their defaults filled in."""
        ranking = self.ranking
        hardware = "host" if self.inputs.hardware == "host" else ranking.hardware
        sizes = {"rows": str(ranking.global_batch_size), "length": str(ranking.max_target_length)}
        return self._wanted or replace(self.inputs, hardware=hardware, **sizes)

    def _ask(self, inputs: PlanInputs) -> None:
        self._wanted = inputs
        self._asked_at = time.monotonic()
        self._ticker.resume()
        self._draw_verdict()
        self.run_worker(self._rank_again(inputs), exclusive=True)

    async def _rank_again(self, inputs: PlanInputs) -> None:
        """Shows the ranking for new inputs. If they are refused, it warns and keeps the old ranking."""
        try:
            self.ranking, _ = await self._rank(inputs)
            self.inputs = inputs
            self.query_one(DataTable).move_cursor(row=0)
        except InputError as error:
            self.notify(one_line(error), severity="warning", markup=False)
        self._wanted = None
        self._ticker.pause()
        self._draw()

    def action_scale(self, name: str, factor: float) -> None:
        """Multiplies "rows" or "length" by `factor`, and ranks again."""
        inputs = self._latest_inputs()
        change: dict[str, Any] = {name: str(min(max(int(int(getattr(inputs, name)) * factor), 1), _MAX_SIZE))}
        self._ask(replace(inputs, **change))

    def action_resize_slice(self, direction: int) -> None:
        """Moves to the next larger (1) or smaller (-1) slice, and ranks again."""
        inputs = self._latest_inputs()
        with suppress(InputError):  # A CPU has no other sizes.
            now = find_slice(self.ranking.hardware if inputs.hardware == "host" else inputs.hardware)
            sizes = sizes_of(now.chip)[::direction]
            if other := next((each for each in sizes if direction * (each.chips - now.chips) > 0), None):
                self._ask(replace(inputs, hardware=str(replace(other, slices=now.slices))))

    def action_choose(self) -> None:
        """Reports the selected candidate, unless the ranking is about to be replaced."""
        if not self._wanted:
            self._choose(self.inputs, self.ranking, self.query_one(DataTable).cursor_row)

    def action_back(self) -> None:
        """Returns to the screen below."""
        self.dismiss(self.inputs)

    def action_help(self) -> None:
        """Shows the list of keys."""
        self.app.push_screen(Help({"Mesh": [*self.BINDINGS, *self.app.BINDINGS]}, "docs/planning.md has the method."))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers going back only if there is a screen below."""
        return action != "back" or self in self.app.screen_stack[2:]


def _column_widths(columns: dict[str, list[str]], width: int) -> dict[str, int]:
    """Returns the width of each column to show. Minor columns give way first, and then the middle of long meshes."""
    widths = {title: max(map(cell_len, [title, *cells])) for title, cells in columns.items()}

    def spare() -> int:
        return width - sum(widths.values()) - 2 * len(widths)

    for title in _DROPPED_FIRST:
        if spare() < 0:
            del widths[title]
    widths["mesh"] = max(widths["mesh"] + min(spare(), 0), 8)
    extra = max(spare(), 0) // len(widths)
    return {title: cells + extra for title, cells in widths.items()}
