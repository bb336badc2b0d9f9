"""Defines the Textual application that hosts every screen: its themes, global keys and ways to exit."""

import asyncio
import inspect
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rich.segment import Segment
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.color import Color
from textual.dom import DOMNode
from textual.filter import LineFilter
from textual.screen import Screen

from maxdeck.engine.text import one_line
from maxdeck.tui.terminal import DisplayOptions, as_ascii, has_hung_up

if TYPE_CHECKING:
    from maxdeck.engine.runs.folder import RunFolder


class AsciiFilter(LineFilter):
    """Replaces non-ASCII characters in all output, including borders, bars and scroll bars."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        """Converts one line's segments to ASCII of the same width."""
        return [Segment(as_ascii(text), style, control) for text, style, control in segments]


class MaxdeckApp(App[None]):
    """Runs the full-screen UI, starting from one screen."""

    TITLE = "maxdeck"
    CSS_PATH = "style.tcss"
    ALLOW_SELECT = False
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (130, "wide")]
    VERTICAL_BREAKPOINTS = [(0, "short"), (36, "tall")]
    BINDINGS = [
        Binding("q", "quit", "quit", tooltip="Quit, as does Ctrl-C. A job is never affected"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("t", "toggle_light", show=False, tooltip="Light or dark"),
        Binding("colon", "jump", show=False, priority=True, tooltip="Go to a view or run a command, as does Ctrl-P"),
        Binding("ctrl+p", "jump", show=False, priority=True),
    ]

    def __init__(
        self, first_screen: Callable[[], Screen[Any]], display_options: DisplayOptions, directory: Path = Path("runs")
    ) -> None:
        # If this were set later, Textual would draw an ANSI theme as black on black.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self._first_screen = first_screen
        self.display_options = display_options
        self.directory = directory  # New runs go here.
        self._ascii = [AsciiFilter()] if display_options.is_ascii else []
        self._use_theme(display_options.is_light)

    def on_mount(self) -> None:
        """Shows the first screen, and starts watching for signals and a lost terminal."""
        # Textual would find these after a first layout, and every chart would be drawn twice.
        sizes = zip(self.size, (self.HORIZONTAL_BREAKPOINTS or (), self.VERTICAL_BREAKPOINTS or ()), strict=True)
        classes = [max(point for point in points if point[0] <= size)[1] for size, points in sizes]
        self.push_screen(self._first_screen().add_class(*classes, update=False))
        if not self.is_headless:
            self.set_interval(0.5, self._leave_if_hung_up)
            for number in (signal.SIGTERM, signal.SIGINT):  # Restores the terminal before exiting.
                asyncio.get_running_loop().add_signal_handler(number, self.exit, None, 128 + number)

    def dashboard(self, runs: Sequence["RunFolder"]) -> Screen[None]:
        """Returns a dashboard that follows the runs."""
        from maxdeck.engine.runs.watch import Watch
        from maxdeck.tui.dashboard_state import DashboardState
        from maxdeck.tui.screens.dashboard import Dashboard

        return Dashboard(DashboardState([Watch(run) for run in runs], self.display_options))

    def show_runs(self, runs: Sequence["RunFolder"], replace: bool = False) -> None:
        """Opens the dashboard on the runs, above the current screen or in its place."""
        (self.switch_screen if replace else self.push_screen)(self.dashboard(runs))

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Returns Textual's output filters, plus the ASCII filter if it is on."""
        return [*super().get_line_filters(), *self._ascii]

    def destinations(self) -> Iterator[SystemCommand]:
        """Yields the entries of the list that `:` opens: the screen's own, then the global ones."""
        yield from getattr(self.screen, "commands", tuple)()
        yield SystemCommand("light or dark", "Switch the colours", self.action_toggle_light)
        yield SystemCommand("quit", "Jobs and tasks keep running", self.action_quit)

    async def go_to_typed(self, text: str) -> None:
        """Responds to text in that list which matches no entry."""
        self.notify(f"Nothing is called {one_line(text)}.", severity="warning", markup=False)

    async def action_jump(self) -> None:
        """Lists the destinations, and goes to the one that the user picks."""
        from maxdeck.tui.screens.pickers import Item, ListPicker

        commands = {command.title.lower(): command for command in self.destinations()}

        async def go(picked: str | None) -> None:
            if picked:
                result = commands[picked].callback() if picked in commands else self.go_to_typed(picked)
                if inspect.isawaitable(result):
                    await result

        items = [Item(title, command.help) for title, command in commands.items()]
        await self.push_screen(ListPicker("Go to a view, or type a folder of runs", items, takes_typed=True), go)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disables jumping from a dialog, or from a form, whose answers would be lost."""
        if action != "jump":
            return True
        has_form = any(form.display for form in self.screen.query("Form"))
        return not (self.screen.is_modal or has_form or _unsaved_work(self.screen))

    async def action_quit(self) -> None:
        """Quits. If a screen has `unsaved_work`, it asks first, and a second Ctrl-C does not wait for the answer."""
        from maxdeck.tui.screens.dialogs import Confirm

        unsaved = [*filter(None, map(_unsaved_work, self.screen_stack))]
        if unsaved and not isinstance(self.screen, Confirm):
            await self.push_screen(Confirm(f"Quit, and lose {unsaved[-1]}?"), lambda yes: self.exit() if yes else None)
        else:
            self.exit()

    def action_toggle_light(self) -> None:
        """Switches between the light and dark themes."""
        self._use_theme(is_light=self.current_theme.dark)

    def _use_theme(self, is_light: bool) -> None:
        # With few colours or none, the terminal's own palette is the only one that is sure to be legible.
        is_plain = self.no_color or self.console.color_system not in ("truecolor", "256")
        self.theme = f"{'ansi' if is_plain else 'textual'}-{'light' if is_light else 'dark'}"

    def _leave_if_hung_up(self) -> None:
        if has_hung_up():
            os._exit(128 + signal.SIGHUP)  # There is no terminal to restore, and nothing to save.


def _unsaved_work(screen: Screen[Any]) -> str:
    return getattr(screen, "unsaved_work", "")


def app_of(node: DOMNode) -> MaxdeckApp:
    """Returns the application that shows a screen or a widget."""
    return cast(MaxdeckApp, node.app)
