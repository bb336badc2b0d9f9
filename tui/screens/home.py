"""Defines the screen of a bare `maxdeck`: the runs in a folder, this host's devices, and the wizards."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import DataTable, Footer, OptionList

from maxdeck.engine.errors import InputError
from maxdeck.engine.plan import hardware
from maxdeck.engine.runs import resource_usage
from maxdeck.engine.runs.folder import RunFolder, list_runs
from maxdeck.engine.runs.records import ChipSample, share
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.text import one_line, printable, size
from maxdeck.tui.dashboard_state import DashboardState, fetch_for_display, in_background
from maxdeck.tui.render import status
from maxdeck.tui.screens.dashboard import TABS, Dashboard
from maxdeck.tui.screens.dialogs import Help
from maxdeck.tui.terminal import DisplayOptions
from maxdeck.tui.widgets.drawing import Drawing
from maxdeck.tui.widgets.metrics import Compare

REFRESH_SECONDS = 3
START_COMMANDS = {  # The screen exits with one of these commands, and comes back after it.
    ("init",): "Set up a job: a wizard that writes its config",
    ("mesh",): "Plan a mesh: what fits on which chips, and how fast it would run",
    ("convert",): "Convert a checkpoint: to or from Hugging Face's and MaxText's formats",
    ("train", "--dashboard"): "Train a small model for a minute, and watch it",
    ("doctor",): "Check that this host can train",
}
_COLUMNS = ("", "run", "state", "steps", "loss", "eval loss", "updated", "model")


class Home(Screen[None]):
    """Lists the runs and opens the dashboard on them, or exits to start a command."""

    BINDINGS = [
        Binding("enter", "open", "open", tooltip="Open the run, or compare the marked ones; or start the command"),
        Binding("space", "mark", "mark", tooltip="Mark a run for comparing"),
        Binding("tab", "app.focus_next", "runs/start", tooltip="Move between the runs and the commands"),
        Binding("question_mark", "help", "help"),
    ]

    def __init__(self, directory: Path, display_options: DisplayOptions) -> None:
        super().__init__()
        self.directory = directory
        self.display_options = display_options
        self.watches: dict[RunFolder, Watch] = {}
        self.listed: list[RunFolder] = []
        self.marked: set[RunFolder] = set()
        self._rows: list[list[Text]] = []

    def compose(self) -> ComposeResult:
        """Yields the host panel, the table of runs and the list of commands."""
        yield Drawing(id="host")
        yield DataTable(cursor_type="row", cursor_foreground_priority="css")
        commands = (
            Text.assemble((f"maxdeck {' '.join(words):<19}", "cyan"), text) for words, text in START_COMMANDS.items()
        )
        yield OptionList(*commands)
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        """Sets the titles and starts polling."""
        self.query_one("#host").border_title = "This host"
        self.query_one(OptionList).border_title = "Start"
        self.query_one(DataTable).border_subtitle = "Enter opens"
        self.query_one(DataTable).add_columns(*_COLUMNS)
        self.run_worker(self.follow())

    async def follow(self) -> None:
        """Refreshes the host panel and the runs for as long as this screen is on top."""
        found = await in_background(hardware.host_accelerators)
        # TPUs are never probed: only one process can open them, and that must be the training job.
        probe = (
            await in_background(partial(resource_usage.platform_probe, "gpu"))
            if found and found.platform == "gpu"
            else None
        )
        is_first = True
        while True:
            if self.is_active:
                host = await in_background(partial(_describe_host, found, probe))
                self.query_one("#host", Drawing).show(lambda *_, host=host: host)
                await self.read_runs()
                if is_first and not self.listed:
                    self.query_one(OptionList).focus()
                is_first = False
            is_behind = self.is_active and any(watch.is_behind for watch in self.watches.values())
            await asyncio.sleep(0 if is_behind else REFRESH_SECONDS)

    async def read_runs(self) -> None:
        """Lists the folder and reads each run's new events."""
        place = one_line(self.directory)
        try:
            runs = await in_background(partial(list_runs, self.directory))
            title = f"Runs in {place}" if runs else f"No runs in {place} yet"
        except InputError as error:
            runs = []
            title = printable(error)
        self.watches = {run: self.watches.get(run) or Watch(run) for run in runs}
        watches = list(self.watches.values())
        fetched = await in_background(lambda: [fetch_for_display(watch) for watch in watches])
        for watch, news in zip(watches, fetched, strict=True):
            watch.take(news)
        if title != self.sub_title:
            self.sub_title = title
            self.query_one(DataTable).border_title = Text(title)
        self.draw()

    def draw(self) -> None:
        """Redraws the table if it changed, and keeps the cursor on the same run."""
        table = self.query_one(DataTable)
        watches = self.watches
        chosen = self.listed[table.cursor_row] if self.listed else None
        self.listed = sorted(watches, key=lambda run: _rank(watches[run]))
        rows = [_row(watches[run], run in self.marked) for run in self.listed]
        if rows != self._rows:
            self._rows = rows
            scrolled = table.scroll_y
            table.clear().add_rows(rows)
            table.scroll_y = scrolled
            table.move_cursor(row=self.listed.index(chosen) if chosen in self.listed else 0)

    def action_mark(self) -> None:
        """Marks or unmarks the run under the cursor for comparison."""
        if self.listed:
            self.marked ^= {self.listed[self.query_one(DataTable).cursor_row]}
            self.draw()

    async def action_open(self) -> None:
        """Opens the dashboard on the marked runs, or else on the run under the cursor."""
        if self.listed and self.is_active:  # Ignores a second Enter that was already queued.
            runs = [run for run in self.listed if run in self.marked] or [
                self.listed[self.query_one(DataTable).cursor_row]
            ]
            dashboard = Dashboard(DashboardState([Watch(run) for run in runs], self.display_options))
            await self.app.push_screen(dashboard)
            if len(runs) > 1:
                await dashboard.action_tab(TABS.index(Compare))

    async def on_data_table_row_selected(self) -> None:
        """Opens the dashboard when a row is selected."""
        await self.action_open()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Exits the app so that the selected command can run."""
        self.app.exit(list(START_COMMANDS)[event.option_index])

    def action_help(self) -> None:
        """Shows the list of keys."""
        self.app.push_screen(Help({"Home": [*self.BINDINGS, *self.app.BINDINGS]}))

    def commands(self) -> Iterator[SystemCommand]:
        """Yields this screen's entries for the command palette."""
        for words, text in START_COMMANDS.items():
            yield SystemCommand(f"maxdeck {' '.join(words)}", text, partial(self.app.exit, words))


def _rank(watch: Watch) -> tuple[bool, float]:
    """Returns a sort key that puts live runs first, in an order that does not change as they train."""
    return not watch.is_live, -((watch.summary.began if watch.is_live else watch.summary.updated) or 0)


def _row(watch: Watch, is_marked: bool) -> list[Text]:
    summary = watch.summary
    name = Text(one_line(watch.run.path.name), "bold")
    name.truncate(40, overflow="ellipsis")
    state = Text(f"{watch.state} !" if watch.alerts else watch.state, status.state_style(watch.state))
    losses = (status.format_metric(name, summary.latest(name)) for name in ("loss", "eval/loss"))
    facts = (
        f"{summary.steps_done}/{summary.facts.steps or '?'}",
        *losses,
        status.ago(summary.updated),
        summary.facts.model,
    )
    return [Text("*" if is_marked else " "), name, state, *map(Text, facts)]


def _describe_host(found: hardware.Accelerators | None, probe: resource_usage.Probe | None) -> RenderableType:
    host = resource_usage.host_usage(Path())
    used = share(host["memory_used"], host["memory_total"])
    memory = f" {used:.0%} of {size(host['memory_total'])}   disk free {size(host.get('disk_free', 0))}"
    lines = [Text.assemble(f"{os.cpu_count()} cores   memory ", status.bar(used, 16), memory)]
    if found is None:
        return Group(*lines, Text("No accelerator was found, so jobs use the CPU.", "dim"))
    holders = hardware.tpu_holders() if found.platform == "tpu" else []
    lines.append(
        Text(f"{found.count} x {found.name}" + (f", in use by process {holders[0]}" if holders else ""), "bold")
    )
    for index, reading in enumerate(resource_usage.chip_usage([probe], found.count) if probe else ()):
        chip = ChipSample(**reading)
        meters = {"memory": chip.memory_share, "busy": chip.utilization}
        parts = (
            Text.assemble(f"  {n} ", status.bar(x, 16), f" {status.format_metric('mfu', x):>6}")
            for n, x in meters.items()
        )
        lines.append(Text.assemble(f"chip {index}", *parts))
    return Group(*lines)
