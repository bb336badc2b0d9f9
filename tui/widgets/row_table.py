"""Defines the deck's table. It formats only the rows in view, so its speed does not depend on their number."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text
from textual import events
from textual.message import Message

from maxdeck.tui.render.table import ColumnNeed, column_gap, column_widths, table_line
from maxdeck.tui.views.view import Column, Order
from maxdeck.tui.widgets.drawing import Drawing

_GUTTER = 2  # For the cursor and the mark.


class RowTable(Drawing):
    """Shows a header and a window of rows, with a cursor that stays on its row as the rows change."""

    COMPONENT_CLASSES = {"row-table--cursor"}
    DEFAULT_CSS = """
    RowTable > .row-table--cursor { background: $primary 35%; text-style: bold; }
    RowTable:ansi > .row-table--cursor, RowTable:nocolor > .row-table--cursor {
        background: transparent; text-style: bold reverse;
    }
    """

    class Moved(Message):
        """Says that the mouse has moved the cursor."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: Sequence[Any] = ()
        self.cursor = 0
        self._columns: Sequence[Column[Any]] = ()
        self._key_of: Callable[[Any], object] = id
        self._marked: Collection[object] = ()
        self._order: Order | None = None
        self._if_empty = ""
        self._top = 0
        self._widest: dict[str, int] = {}  # Columns do not narrow again as the user scrolls.

    @property
    def selected(self) -> Any | None:
        """Returns the row under the cursor, if there is one."""
        return self.rows[self.cursor] if self.rows else None

    def show_rows(
        self,
        rows: Sequence[Any],
        columns: Sequence[Column[Any]],
        key_of: Callable[[Any], object],
        *,
        selected_key: object,
        marked: Collection[object],
        order: Order | None,
        if_empty: str,
    ) -> None:
        """Shows new rows, with the cursor on the one that has `selected_key`.

        If that row has gone, the cursor stays on its line. Without a key, it is on the first row.
        """
        if key_of != self._key_of:
            self._widest = {}
            self.cursor = 0
        line = 0 if selected_key is None else max(0, min(self.cursor, len(rows) - 1))
        self.rows = rows
        self._columns = columns
        self._key_of = key_of
        self._marked = marked
        self._order = order
        self._if_empty = if_empty
        self.cursor = next((index for index, row in enumerate(rows) if key_of(row) == selected_key), line)
        self.show(self._draw_rows)

    def move(self, rows: int) -> None:
        """Moves the cursor down by so many rows, as far as they go."""
        self.cursor = max(0, min(self.cursor + rows, len(self.rows) - 1))
        self.show(self._draw_rows)

    def on_click(self, event: events.Click) -> None:
        """Moves the cursor to the clicked row. A double click opens it."""
        offset = event.get_content_offset(self)
        if offset and 0 < offset.y <= len(self.rows) - self._top:
            self.move(self._top + offset.y - 1 - self.cursor)
            self.post_message(self.Moved())
            if event.chain == 2:
                self.app.simulate_key("enter")

    def on_mouse_scroll_down(self) -> None:
        """Moves the cursor down."""
        self.move(3)
        self.post_message(self.Moved())

    def on_mouse_scroll_up(self) -> None:
        """Moves the cursor up."""
        self.move(-3)
        self.post_message(self.Moved())

    def _heading(self, column: Column[Any]) -> Text:
        if self._order and self._order.name == column.name:
            return Text(f"{column.name} {'↓' if self._order.is_descending else '↑'}", "bold")
        return Text(column.name, "dim")

    def _draw_rows(self, width: int, height: int) -> RenderableType:
        if not self.rows:
            return Text(f"  {self._if_empty}", "dim")
        room = max(1, height - 1)
        self._top = max(0, min(max(self._top, self.cursor - room + 1), self.cursor, len(self.rows) - room))
        shown = self.rows[self._top : self._top + room]
        headings = [self._heading(column) for column in self._columns]
        cells = [[column.text(row) for column in self._columns] for row in shown]
        needs = []
        for column, *texts in zip(self._columns, headings, *cells, strict=True):
            widest = self._widest[column.name] = max(self._widest.get(column.name, 0), *(x.cell_len for x in texts))
            least = max(column.least_width or widest, texts[0].cell_len)
            needs.append(ColumnNeed(widest, least, column.priority))
        widths = column_widths(needs, width - _GUTTER - 1)
        gap = column_gap(widths, width - _GUTTER - 1)
        alignment = [column.is_number for column in self._columns]
        lines = [Text(" " * _GUTTER) + table_line(headings, widths, alignment, gap)]
        for index, (row, texts) in enumerate(zip(shown, cells, strict=True), self._top):
            gutter = (">" if index == self.cursor else " ") + ("*" if self._key_of(row) in self._marked else " ")
            line = Text(gutter) + table_line(texts, widths, alignment, gap)
            if index == self.cursor:
                style = self.get_component_rich_style("row-table--cursor")
                line = Text(line.plain) if style.reverse else line  # Reversed colours would be stripes.
                line.align("left", width)
                line.stylize_before(style)
            lines.append(line)
        for line in lines:
            line.no_wrap = True
            line.overflow = "crop"
        return Group(*lines)
