"""Defines the Rollouts tab, which shows the groups of completions that an RL run has stored."""

from functools import partial

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.rollouts import ORDERS, StoredGroup, read_batch
from maxdeck.engine.text import printable
from maxdeck.tui.background import in_background
from maxdeck.tui.dashboard_state import FollowedRun
from maxdeck.tui.render.rollouts import group_page
from maxdeck.tui.widgets.pages import PagePane
from maxdeck.tui.widgets.pane import FILTER_KEYS, Filter


class Rollouts(PagePane):
    """Shows the groups of one batch at a time. It follows the newest batch until the user leaves that."""

    TITLE = "Rollouts"
    SHORT_TITLE = "Roll"
    KEY = "G"
    needs = "rollouts"
    BINDINGS = [
        Binding("left", "move(-1)", "older", priority=True, tooltip="Show the previous batch"),
        Binding("right", "move(1)", "newer", priority=True, tooltip="Show the next batch"),
        Binding("home", "move(-1000000000)", show=False, priority=True, tooltip="Show the first batch"),
        Binding("end", "move(1000000000)", show=False, priority=True, tooltip="Follow the newest batch"),
        Binding("s", "sort", "sort", tooltip="Sort the groups by another key"),
        Binding("w", "whole", "whole", tooltip="Show long texts whole, or shortened"),
        *FILTER_KEYS,
    ]

    _chosen_step: int | None = None
    _order = "step"
    _shows_whole = False
    _wanted: tuple[RunFolder, int] | None = None
    _loaded: tuple[RunFolder, int] | None = None
    _groups: list[StoredGroup] | str = []  # Or why they cannot be read.

    @property
    def _step(self) -> int | None:
        steps = self.state.current.rollouts
        return self._chosen_step if self._chosen_step in steps else max(steps, default=None)

    def compose(self) -> ComposeResult:
        """Yields the filter and the page."""
        yield Filter("text in a prompt or a completion")
        yield from super().compose()

    def key(self) -> object:
        """Returns the batch and how it is shown."""
        return self._loaded, self._wanted, self.state.current.rollouts, self._order, self._shows_whole, self.query_text

    def draw(self) -> None:
        """Starts to read the chosen batch if it is another one, and redraws the page."""
        wanted = None if self._step is None else (self.state.current.watch.run, self._step)
        if wanted and wanted != self._wanted:
            self.run_worker(self._load(wanted), exclusive=True)
        self._wanted = wanted
        super().draw()

    async def _load(self, wanted: tuple[RunFolder, int]) -> None:
        try:
            self._groups = await in_background(partial(read_batch, *wanted))
        except InputError as error:
            self._groups = printable(error)
        self._loaded = wanted
        self.draw()

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the batch's groups that match the filter."""
        if not self._wanted:
            return Text("This run has stored no rollouts. A run of `maxdeck rl` stores each batch.", "dim")
        if not self._loaded or self._loaded[0] != self._wanted[0]:
            return Text("Reading the rollouts...", "dim")
        if isinstance(self._groups, str):
            return Text(self._groups, "red")
        query = self.query_text
        groups = sorted((group for group in self._groups if group.mentions(query)), key=ORDERS[self._order])
        order = "" if self._order == "step" else f", by {self._order}"
        title = f"Step {self._loaded[1]}: {len(groups)} of {len(self._groups)} groups{order}."
        most = None if self._shows_whole else 600
        pages = (Group(Text(), group_page(group, width, query=query, most=most)) for group in groups)
        return Group(Text(f"{title} {len(run.rollouts):,} batches are stored.", "dim"), *pages)

    def action_move(self, distance: int) -> None:
        """Shows an older or a newer batch."""
        steps = self.state.current.rollouts
        if self._step is not None:
            index = max(steps.index(self._step) + distance, 0)
            self._chosen_step = steps[index] if index < len(steps) - 1 else None
            self.draw()

    def action_sort(self) -> None:
        """Sorts the groups by the next key."""
        names = [*ORDERS]
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self.draw()

    def action_whole(self) -> None:
        """Switches between whole and shortened texts."""
        self._shows_whole = not self._shows_whole
        self.draw()
