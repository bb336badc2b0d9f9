"""Renders the parts of the deck around its table: the row of views, the title and the keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from maxdeck.engine.text import duration, one_line
from maxdeck.tui.render.table import shortened
from maxdeck.tui.views.view import Column

Hint = tuple[str, str]  # A key, and what it does.
_KEY_NAMES = {"enter": "Enter", "escape": "Esc", "space": "Space"}
_TABLE_FRAME = 3  # Two borders and the header.


def always_shown(column: Column[Any]) -> Column[Any]:
    """Returns the column with a priority that keeps it in a narrow terminal."""
    return replace(column, priority=0)


def table_height(rows: int, screen_height: int) -> int:
    """Returns the table's height. The panels get what a short list does not need."""
    return min(max(rows, 2) + _TABLE_FRAME, screen_height * 3 // 5 - 1)


def table_title(title: str, filter_text: str, shown: int, total: int, marked: int, width: int) -> Text:
    """Renders a view's title, with its numbers of rows and of marks, and its filter."""
    count = Text(f" ({total:,})" if shown == total else f" ({shown:,} of {total:,})", "dim")
    if marked:
        count += Text(f" {marked:,} marked", "not dim yellow")
    if filter_text:
        count += shortened(Text(f" /{one_line(filter_text)}", "not dim yellow"), width // 2)
    return Text.assemble(shortened(Text(one_line(title), "bold"), max(1, width - count.cell_len)), count)


def view_row(
    names: Sequence[str], current: str, tasks: Sequence[tuple[str, float]], is_readonly: bool, width: int
) -> Text:
    """Renders the names of the views and, on the right, the titles and durations of the running `tasks`."""
    row = Text(no_wrap=True, overflow="crop")
    gap = " " if width >= 110 else ""
    for index, name in enumerate(names):
        click = Style.from_meta({"@click": f"screen.view({index})"})
        look = Style(bold=True, reverse=True) if name == current else Style()
        row.append(f"{gap}{index + 1}", (look if name == current else Style(color="cyan")) + click)
        row.append(f" {name}{gap}", look + click).append(" " if gap else "  ")
    room = width - row.cell_len
    described = ", ".join(f"{title} {duration(seconds)}" for title, seconds in tasks)
    news = Text(described if cell_len(described) <= room else f"{len(tasks)} running", "cyan")
    if is_readonly and not tasks:
        news = Text("read-only", "dim")
    news.align("right", max(0, room))
    return row + news


def key_hints(actions: Sequence[Hint], common: Sequence[Hint], width: int, key_style: str) -> Text:
    """Renders the keys in two lines: the actions, and then the common ones, of which the first may be left out."""

    def line(hints: Sequence[Hint]) -> Text:
        return Text("  ").join(Text.assemble((_KEY_NAMES.get(key, key), key_style), f" {text}") for key, text in hints)

    fitting = next(count for count in range(len(actions), -1, -1) if line(actions[:count]).cell_len <= width)
    candidates = [line([*actions[fitting:], *common[dropped:]]) for dropped in range(len(common) + 1)]
    second = next((text for text in candidates if text.cell_len <= width), candidates[-1])
    return Text("\n", no_wrap=True, overflow="crop").join([line(actions[:fitting]), second])
