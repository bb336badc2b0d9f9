"""Defines the screen of `maxdeck monitor`: a status line, the tabs, and the requests that it can send to a job."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import Screen

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs import control
from maxdeck.engine.text import one_line, printable
from maxdeck.tui.background import in_background
from maxdeck.tui.dashboard_state import DashboardState
from maxdeck.tui.render.curves import last_step
from maxdeck.tui.render.status import status_line
from maxdeck.tui.screens.dialogs import Confirm, Help
from maxdeck.tui.widgets.alerts import ALERT_KEYS
from maxdeck.tui.widgets.chart import ChartPane
from maxdeck.tui.widgets.compare import Compare
from maxdeck.tui.widgets.drawing import Drawing
from maxdeck.tui.widgets.key_hints import KeyHints
from maxdeck.tui.widgets.layers import Layers
from maxdeck.tui.widgets.logs import Logs
from maxdeck.tui.widgets.metrics import Metrics
from maxdeck.tui.widgets.overview import Overview
from maxdeck.tui.widgets.pages import Checkpoints, ConfigPane, Devices, Health, Time
from maxdeck.tui.widgets.pane import Pane
from maxdeck.tui.widgets.profile import Profile
from maxdeck.tui.widgets.rollouts import Rollouts

TABS: tuple[type[Pane], ...] = (
    Overview,
    Metrics,
    Devices,
    Time,
    Logs,
    ConfigPane,
    Checkpoints,
    Compare,
    Health,
    Layers,
    Profile,
    Rollouts,
)
_TAB_KEYS = " ".join(["1-9", *(tab.KEY for tab in TABS if not tab.KEY.isdigit())])
_REQUESTS: dict[control.Action, str] = {
    "save": "Save a checkpoint now",
    "profile": "Profile the next steps",
    "stop": "Stop after saving",
}
_LEGEND = """
On a chart's axis: e evaluation, c checkpoint, R restart, * change of settings, F fork, s skipped step, ! NaN or \
infinity. The mouse wheel zooms, with Shift it pans, and a click sets the cursor. ~ marks a mean over several steps; \
zoom in for each one. An arrow with a value marks an outlier that is off the scale."""
_IDLE_REDRAW_SECONDS = 15  # Keeps labels such as "3m ago" current when no event arrives.


class Dashboard(Screen[None]):
    """Shows the followed runs, one tab at a time. A tab is built when it is first opened."""

    BINDINGS = [
        Binding(TABS[0].KEY, "tab(0)", key_display=_TAB_KEYS, show=False, priority=True, tooltip="Go to a tab"),
        *(Binding(tab.KEY, f"tab({index})", show=False, priority=True) for index, tab in enumerate(TABS) if index),
        Binding("S", "request('save')", "save", tooltip=_REQUESTS["save"]),
        Binding("P", "request('profile')", "profile", show=False, tooltip=_REQUESTS["profile"]),
        Binding("X", "request('stop')", "stop", tooltip=_REQUESTS["stop"]),
        Binding("r", "next_run", "next run", tooltip="Show the next run, if several are open"),
        Binding("p", "pause", show=False, tooltip="Pause the display; the job continues"),
        Binding("question_mark", "help", "help"),
        Binding("escape", "back", show=False, tooltip="Back to the screen that opened this"),
    ]

    def __init__(self, state: DashboardState) -> None:
        super().__init__()
        self.state = state
        self.pane = TABS[0](state)
        self._panes = {0: self.pane}
        self._drawn_at = 0.0
        self._offered_for: object = None  # What the footer's keys were last chosen for.

    def compose(self) -> ComposeResult:
        """Yields the status line, the tab row, the first tab and the footer."""
        yield Drawing(id="status")
        yield Drawing(id="tabs")
        yield Container(self.pane, id="panes")
        yield KeyHints()

    def on_mount(self) -> None:
        """Draws the first frame and starts polling."""
        self.draw()
        self.pane.take_focus()
        self.run_worker(self.follow())

    async def follow(self) -> None:
        """Polls the runs and redraws on changes, at most once a second while it catches up on a long log."""
        while True:
            shown = self.pane.shown
            is_new = await self.state.update(shown, self.pane.needs, last_step([run.watch.summary for run in shown]))
            since = time.monotonic() - self._drawn_at
            is_catching_up = any(run.watch.unread_bytes for run in shown)
            if (is_new and not (is_catching_up and since < 1)) or (
                since > _IDLE_REDRAW_SECONDS and not self.state.is_paused
            ):
                self.draw()
            await self.state.wait_for_poll(shown)

    def draw(self) -> None:
        """Redraws the status line, the tab row and the current tab."""
        state = self.state
        self._drawn_at = time.monotonic()
        notes = []
        if state.is_paused:
            notes.append("paused")
        if state.display_options.is_readonly:
            notes.append("read-only")
        self.query_one("#status", Drawing).show(
            lambda width, _: status_line(state.current.watch, " ".join(notes), width)
        )
        row_of = (type(self.pane), state.current.watch.summary.facts.generates_batches)
        self.query_one("#tabs", Drawing).show(lambda width, _: _tab_row(*row_of, width), row_of)
        if self.pane.is_mounted:
            self.pane.draw()
        offered_for = (state.current.watch, state.current.watch.state, len(state.runs))
        if offered_for != self._offered_for:
            self._offered_for = offered_for
            self.refresh_bindings()

    async def action_tab(self, index: int) -> None:
        """Switches to the tab at `index`, which counts from 0."""
        self.pane.display = False
        if index not in self._panes:
            self._panes[index] = TABS[index](self.state)
            await self.query_one("#panes").mount(self._panes[index])
        self.pane = self._panes[index]
        self.pane.display = True
        self.state.poll_now()
        self.draw()
        self.pane.take_focus()

    def on_pane_run_chosen(self) -> None:
        """Shows the run that a tab has made the current one."""
        self.draw()

    async def on_pane_overview_wanted(self) -> None:
        """Switches to the Overview tab."""
        await self.action_tab(0)

    def action_next_run(self) -> None:
        """Shows the next of the followed runs."""
        runs = self.state.runs
        self.state.current = runs[([run is self.state.current for run in runs].index(True) + 1) % len(runs)]
        self.state.poll_now()
        self.draw()

    def action_pause(self) -> None:
        """Pauses or resumes the reading of new events."""
        self.state.is_paused = not self.state.is_paused
        self.draw()

    def action_request(self, action: control.Action) -> None:
        """Asks the job to save, profile or stop, once the user has confirmed."""
        watch = self.state.current.watch
        if refusal := control.refusal(watch, action):
            self.notify(printable(refusal), severity="warning", markup=False)
            return

        async def send(is_confirmed: bool | None) -> None:
            try:
                if is_confirmed:
                    await in_background(partial(control.send_request, watch.run, control.ControlRequest(action)))
                    self.notify(f"Asked the job to {action} at its next step.")
            except InputError as error:
                self.notify(printable(error), severity="error", markup=False)

        loses_work = action == "stop" and not watch.summary.facts.checkpointing
        question = "Stop, and lose all steps (checkpointing is off)" if loses_work else _REQUESTS[action]
        self.app.push_screen(Confirm(f"{question}: {one_line(watch.run.path.name)}?"), send)

    def action_help(self) -> None:
        """Shows the available keys and the charts' legend."""
        own = [binding for _, binding in self._bindings if self._is_listed(binding)]
        sections: dict[str, Iterable[BindingType]] = {
            "Everywhere": [*own, *self.app.BINDINGS],
            "Charts": ChartPane.BINDINGS,
        }
        sections |= {"Metrics": Metrics.BINDINGS, "Alerts": ALERT_KEYS, "Logs": Logs.BINDINGS}
        sections |= {"Compare": Compare.BINDINGS, "Layers": Layers.BINDINGS, "Profile": Profile.BINDINGS}
        sections["Rollouts"] = Rollouts.BINDINGS
        self.app.push_screen(Help(sections, _LEGEND))

    def _is_listed(self, binding: Binding) -> bool:
        """Returns whether the help lists a key. It lists the requests even while no job is live."""
        action = binding.action.partition("(")[0]
        return not self.state.display_options.is_readonly if action == "request" else self.check_action(action, ())

    def action_back(self) -> None:
        """Returns to the screen below."""
        self.dismiss()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Returns whether an action is available, which decides whether its key is shown."""
        offered = {
            "request": not self.state.display_options.is_readonly and self.state.current.watch.is_live,
            "next_run": len(self.state.runs) > 1,
            "back": self in self.app.screen_stack[2:],
        }
        return offered.get(action, True)

    def commands(self) -> Iterator[SystemCommand]:
        """Yields this screen's entries for the list that `:` opens."""
        for index, tab in enumerate(TABS):
            yield SystemCommand(f"{tab.TITLE} tab", f"Go to tab {tab.KEY}", partial(self.action_tab, index))
        for action, title in () if self.state.display_options.is_readonly else _REQUESTS.items():
            yield SystemCommand(title, "Asks first", partial(self.action_request, action))
        yield SystemCommand("Pause or resume", "Freezes the display, not the job", self.action_pause)
        yield SystemCommand("Keys", "Lists the keys", self.action_help)


def _tab_row(current: type[Pane], has_rollouts: bool, width: int) -> Text:
    """Returns the roomiest form of the row that fits the width. In the narrowest, Rollouts takes another's place."""
    tabs = [tab for tab in TABS if tab is not Rollouts or has_rollouts or tab is current]
    rows = [_spaced_tabs(tabs, current, gap, is_short) for gap, is_short in ((" ", False), ("", False), ("", True))]
    left_out = Layers if current is Profile else Profile
    rows.append(_spaced_tabs([tab for tab in tabs if tab is not left_out], current, "", True))
    return next((row for row in rows if len(row.plain.rstrip()) <= width), rows[2])


def _spaced_tabs(tabs: Iterable[type[Pane]], current: type[Pane], gap: str, is_short: bool) -> Text:
    row = Text(no_wrap=True, overflow="crop")
    for tab in tabs:
        click = Style.from_meta({"@click": f"screen.tab({TABS.index(tab)})"})
        look = Style(bold=True, reverse=True) if tab is current else Style()
        row.append(f"{gap}{tab.KEY}", (look if tab is current else Style(color="cyan")) + click)
        title = tab.SHORT_TITLE if is_short and tab.SHORT_TITLE else tab.TITLE
        title = title if gap or tab.KEY.isdigit() else f":{title}"  # A letter would run into the title.
        row.append(f"{gap}{title}{gap}", look + click).append(" ")
    return row
