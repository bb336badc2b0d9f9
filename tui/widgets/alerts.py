"""Defines the list of alerts that the Overview and Health tabs show, and the keys that act on the selected one."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.text import Text
from textual.binding import Binding, BindingType

from maxdeck.engine.runs.records import Alert
from maxdeck.tui.render import status
from maxdeck.tui.render.curves import last_step
from maxdeck.tui.widgets.drawing import Drawing
from maxdeck.tui.widgets.pane import Pane

ALERT_KEYS: list[BindingType] = [
    Binding("enter", "go_to_alert", "go to step", tooltip="Put the charts' cursor on the selected alert's step"),
    Binding("up", "choose_alert(-1)", show=False, priority=True),
    Binding("down", "choose_alert(1)", "alert", key_display="↑↓", priority=True, tooltip="Select an alert"),
    Binding("Y", "copy_command", "copy", tooltip="Copy the selected alert's command, if the terminal allows it"),
]


class AlertList(Drawing):
    """Shows the selected alert in full, and its neighbours in a line each. It has no border, to ease copying."""


class AlertPane(Pane):
    """Gives a tab with an `AlertList` the actions of `ALERT_KEYS`."""

    _chosen = 0
    _listed: Sequence[Alert] = ()

    @abstractmethod
    def alerts(self) -> list[Alert]:
        """Returns the alerts that this tab lists."""

    @property
    def alert(self) -> Alert | None:
        """Returns the selected alert, if there is any."""
        return self._listed[self._chosen] if self._listed else None

    def draw_alerts(self, most_lines: int, *, is_brief: bool = False) -> None:
        """Redraws the list. The selection stays on its alert as others come and go."""
        alerts = self.alerts()
        if alerts != self._listed:
            identities = [(alert.rule, alert.step) for alert in alerts]
            before = self.alert and (self.alert.rule, self.alert.step)
            self._chosen = identities.index(before) if before and before in identities else 0
            self._listed = alerts
            self.refresh_bindings()
        view = _AlertView(alerts, self._chosen, len(self.state.current.watch.alerts), most_lines, is_brief)
        self.query_one(AlertList).show(lambda width, _: view.rendered(self.app.console, width), view)

    def action_choose_alert(self, direction: int) -> None:
        """Selects the next (1) or the previous (-1) alert."""
        self._chosen = min(max(self._chosen + direction, 0), len(self._listed) - 1)
        self.refresh_bindings()
        self.draw()

    def action_go_to_alert(self) -> None:
        """Shows the charts around the selected alert's step."""
        if self.alert and self.alert.step is not None:
            self.state.go_to_step(self.alert.step, last_step([self.state.current.watch.summary]))
            self.post_message(self.OverviewWanted())

    def action_copy_command(self) -> None:
        """Asks the terminal to put the selected alert's command on the clipboard."""
        if self.alert:
            self.app.copy_to_clipboard(self.alert.command)
            self.notify("Copied the command, if the terminal allows it.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers each of the alert keys only if it would do something."""
        offered = {
            "choose_alert": len(self._listed) > 1,
            "go_to_alert": self.alert is not None and self.alert.step is not None,
            "copy_command": self.alert is not None and bool(self.alert.command),
        }
        return offered[action] if action in offered else super().check_action(action, parameters)


class _AlertView(NamedTuple):
    """Holds all that the list's appearance depends on. The alerts after the first `current` are earlier incidents."""

    alerts: Sequence[Alert]
    chosen: int
    current: int
    most_lines: int
    is_brief: bool

    def rendered(self, console: Console, width: int) -> RenderableType:
        """Renders the chosen alert, and as many of its neighbours as fit."""
        alerts = self.alerts
        parts = [] if self.current else [Text("No alerts.", "bold green")]
        if not alerts:
            return Group(*parts)
        full = self._prefix(self.chosen) + status.alert_in_full(alerts[self.chosen], width, is_brief=self.is_brief)
        others = max(self.most_lines - len(full.wrap(console, width)) - len(parts), 0)
        has_more = len(alerts) - 1 > others
        others = max(others - has_more, 0)
        first = max(min(self.chosen - others // 2, len(alerts) - 1 - others), 0)
        shown = range(first, min(first + others + 1, len(alerts)))
        for index in shown:
            line = self._prefix(index) + status.alert_heading(alerts[index])
            line.truncate(width, overflow="ellipsis")
            parts.append(full if index == self.chosen else line)
        if has_more:
            parts.append(Text(f"{len(alerts) - len(shown)} more: ↑↓ selects", "dim"))
        return Group(*parts)

    def _prefix(self, index: int) -> Text:
        pointer = "> " if index == self.chosen else "  "
        return Text.assemble(
            pointer if len(self.alerts) > 1 else "", ("earlier " if index >= self.current else "", "dim")
        )
