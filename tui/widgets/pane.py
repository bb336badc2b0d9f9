"""Defines the base class of the dashboard's tabs, and their filter input."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.fuzzy import FuzzySearch
from textual.message import Message
from textual.widgets import Input

from maxdeck.tui.dashboard_state import DashboardState, FollowedRun


class Pane(Container):
    """Draws one tab from the dashboard's state. A tab may have a `Filter`."""

    TITLE: ClassVar[str]
    SHORT_TITLE: ClassVar[str] = ""  # It replaces a long title in a narrow terminal.
    KEY: ClassVar[str]  # The key that opens the tab.
    needs = ""  # What to read besides events: "settings", "checkpoints", "output", "profiles" or "rollouts".

    class RunChosen(Message):
        """Announces that the tab has changed the current run."""

    class OverviewWanted(Message):
        """Asks for the Overview tab."""

    def __init__(self, state: DashboardState) -> None:
        super().__init__(id=self.TITLE.lower())
        self.state = state

    @property
    def shown(self) -> list[FollowedRun]:
        """Returns the runs that this tab shows, which are the ones to poll."""
        return [self.state.current]

    @property
    def query_text(self) -> str:
        """Returns the text in the filter."""
        return self.query_one(Filter).value

    @property
    def is_roomy(self) -> bool:
        """Returns whether the terminal is large enough for more charts."""
        return self.app.size.width >= 130 and self.app.size.height >= 36

    def on_resize(self) -> None:
        """Redraws the tab, whose contents depend on its size."""
        self.draw()

    @abstractmethod
    def draw(self) -> None:
        """Redraws the tab from the current state."""

    def take_focus(self) -> None:
        """Focuses the tab's main widget."""
        self.screen.set_focus(self.query(".main").first())

    def action_filter(self) -> None:
        """Opens and focuses the filter."""
        self.screen.set_focus(self.query_one(Filter).add_class("open"))

    def on_input_changed(self) -> None:
        """Applies the filter as it is typed."""
        self.draw()

    def on_input_submitted(self) -> None:
        """Returns the focus to the main widget, and closes the filter if it is empty."""
        self.query_one(Filter).set_class(bool(self.query_text), "open")
        self.take_focus()

    def action_clear_filter(self) -> None:
        """Clears and closes the filter."""
        self.query_one(Filter).clear()
        self.on_input_submitted()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disables clearing the filter while it is closed, so that Esc goes back instead."""
        return action != "clear_filter" or self.query_one(Filter).has_class("open")


class Filter(Input):
    """Takes a line of filter text. It is hidden until it has the class `open`."""

    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, compact=True)
        self.cursor_blink = False  # Blinking would keep an idle SSH link busy.

    def check_consume_key(self, key: str, character: str | None) -> bool:
        """Takes the slash as text too. Textual does not know that key's character, and would run its binding."""
        return key == "slash" or super().check_consume_key(key, character)


def best_matches(query: str, names: Sequence[str]) -> list[str]:
    """Returns the names that match a fuzzy query, best first, or all of them if it is empty."""
    scores = {name: FuzzySearch().match(query, name)[0] if query else 1 for name in names}
    return sorted((name for name in names if scores[name]), key=lambda name: (name != query, -scores[name]))


FILTER_KEYS: list[BindingType] = [
    # With priority, it acts before the next key is routed. A slow link delivers several at once.
    Binding("slash", "filter", "filter", priority=True, tooltip="Filter; Enter keeps the filter and Esc clears it"),
    Binding("escape", "clear_filter", show=False),
]
