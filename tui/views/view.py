"""Defines the protocol of a view of the deck: its rows, its columns, the selected row's details, and its actions."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from rich.console import RenderableType
from rich.text import Text

from maxdeck.engine.text import figure, one_line
from maxdeck.tui.widgets.drawing import Draw

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    """Describes one column. Filters and sorting use its `value`, and the table shows its `cell`."""

    name: str
    value: Callable[[Row], Any]
    cell: Callable[[Row], Text | str] | None = None  # The default is the value as text.
    priority: int = 0  # In a narrow terminal, the columns with the highest number are left out first.
    least_width: int | None = None  # If set, the column's text may be shortened to this.
    is_number: bool = False

    def text(self, row: Row) -> Text:
        """Returns a row's cell."""
        cell = self.cell(row) if self.cell else value_text(self.value(row))
        return cell if isinstance(cell, Text) else Text(one_line(cell))


class Action(NamedTuple):
    """Describes what a key does. One that `writes` starts a job or changes files, and is hidden with --readonly."""

    key: str
    label: str
    help: str
    run: Callable[[], Awaitable[object] | object]
    writes: bool = False


class Order(NamedTuple):
    """Names the field that rows are sorted by."""

    name: str
    is_descending: bool = False


class Panel(NamedTuple):
    """Holds one box of details."""

    title: Text | str
    draw: Draw
    key: object = None  # If set, the panel is not drawn again while this stays equal.


class View(ABC, Generic[Row]):
    """Supplies the deck with one list. Only `follow` and `load_details` may read files, and only in a thread."""

    TITLE: ClassVar[str]
    SUMMARY: ClassVar[str]  # It describes the view in the list that `:` opens.
    IF_EMPTY: ClassVar[str]
    CAN_MARK: ClassVar[bool] = False  # Whether an action takes several rows.

    def __init__(self, app: "DeckApp") -> None:
        self.app = app
        # The deck keeps the user's place here, so that it is the same when the view is shown again.
        self.filter_text = ""
        self.order: Order | None = None
        self.selected_key: object = None
        self.marked_keys: set[object] = set()

    @property
    def title(self) -> str:
        """Returns the title of the table."""
        return self.TITLE

    @property
    def status(self) -> str:
        """Returns what is still being read, or what cannot be, if anything."""
        return ""

    @abstractmethod
    def rows(self) -> Sequence[Row]:
        """Returns the rows in their usual order. It returns the same object for as long as they do not change."""

    @abstractmethod
    def key(self, row: Row) -> object:
        """Returns what identifies a row while its values change."""

    @abstractmethod
    def columns(self) -> Sequence[Column[Row]]:
        """Returns the columns that are shown by default."""

    def other_fields(self) -> Sequence[str]:
        """Returns the names of further values by which rows can be filtered and sorted."""
        return ()

    def other_value(self, row: Row, name: str) -> Any:
        """Returns one of a row's further values, or None."""
        return None

    @abstractmethod
    async def follow(self, selected: Row | None) -> None:
        """Reads what has changed. The deck calls it every few seconds while the view is shown."""

    async def load_details(self, row: Row) -> None:
        """Reads what the row's panels need."""

    @abstractmethod
    def panels(self, row: Row | None) -> Sequence[Panel]:
        """Returns one or two panels about the selected row, or about what to do if there is no row."""

    @abstractmethod
    def actions(self, row: Row | None, marked: Sequence[Row]) -> Sequence[Action]:
        """Returns the actions that apply to the selected row and to the marked ones."""


def value_text(value: Any) -> str:
    """Formats any value for a cell."""
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return ", ".join(map(value_text, value))
    return figure(value) if isinstance(value, float) else str(value)


def text_panel(title: str, content: RenderableType) -> Panel:
    """Returns a panel whose content does not depend on its size."""
    return Panel(title, lambda *_: content)
