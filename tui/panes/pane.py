"""What every tab is: a container that draws the board when told to, and may have a filter."""

from abc import abstractmethod
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Input

from maxdeck.tui.board import Board, Followed


class Pane(Container):
    TITLE: ClassVar[str]
    needs = ""  # Which of a run's holdings to keep reading.

    def __init__(self, board: Board) -> None:
        super().__init__(id=self.TITLE.lower())
        self.board = board

    @property
    def shown(self) -> list[Followed]:
        return [self.board.current]

    @property
    def query_text(self) -> str:
        return self.query_one(Filter).value

    @abstractmethod
    def draw(self) -> None:
        """Shows the board as it is now."""

    def take_focus(self) -> None:
        self.screen.set_focus(self.query(".main").first())

    def action_filter(self) -> None:
        self.screen.set_focus(self.query_one(Filter).add_class("open"))

    def on_input_changed(self) -> None:
        self.draw()

    def on_input_submitted(self) -> None:
        self.query_one(Filter).set_class(bool(self.query_text), "open")
        self.take_focus()

    def action_clear_filter(self) -> None:
        self.query_one(Filter).clear()
        self.on_input_submitted()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "clear_filter" or self.query_one(Filter).has_class("open")  # Else Esc goes back.


class Filter(Input):
    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, compact=True)
        self.cursor_blink = False  # It would keep an idle link busy.


FILTER_KEYS: list[BindingType] = [
    # With priority, it acts before the next key is routed. A slow link delivers several at once.
    Binding("slash", "filter", "filter", priority=True, tooltip="Filter; Enter keeps the filter and Esc clears it"),
    Binding("escape", "clear_filter", show=False),
]
