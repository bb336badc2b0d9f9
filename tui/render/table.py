"""Lays out a table in a given width. Long text is shortened, and then whole columns are left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from maxdeck.engine.text import one_line

GAP = 2
_COMFORTABLE_WIDTH = 24  # A column is left out before any other is shortened to less than this.


class ColumnNeed(NamedTuple):
    """Says how wide a column would like to be, how narrow it can be, and how readily it is left out."""

    width: int
    least_width: int
    priority: int  # Columns with 0 stay for as long as they can be shortened instead.


def column_widths(needs: Sequence[ColumnNeed], width: int) -> list[int]:
    """Returns each column's width, or 0 for one that is left out."""
    kept = [*range(len(needs))]

    def widths(limit: int) -> list[int]:
        return [min(x.width, max(limit, x.least_width)) if n in kept else 0 for n, x in enumerate(needs)]

    def fits(limit: int) -> bool:
        return sum(widths(limit)) + GAP * (len(kept) - 1) <= width

    while len(kept) > 1:
        index = max(kept, key=lambda n: (needs[n].priority, n))
        if fits(_COMFORTABLE_WIDTH if needs[index].priority else 0):
            break
        kept.remove(index)
    return widths(next((limit for limit in range(width, 0, -1) if fits(limit)), 0))


def column_gap(widths: Sequence[int], width: int) -> int:
    """Returns the gap that spreads the columns over the width, as far as a row stays easy to follow."""
    gaps = max(1, sum(map(bool, widths)) - 1)
    return max(GAP, min((width - sum(widths)) // gaps, width // 10))


def table_line(cells: Sequence[Text], widths: Sequence[int], is_right_aligned: Sequence[bool], gap: int = GAP) -> Text:
    """Renders one row in columns of these widths."""
    fitted = []
    for cell, width, is_right in zip(cells, widths, is_right_aligned, strict=True):
        if width:
            cell = shortened(cell, width)
            cell.align("right" if is_right else "left", width)
            fitted.append(cell)
    return Text(" " * gap).join(fitted)


def shortened(text: Text, width: int) -> Text:
    """Returns a copy that fits the width. A path loses its start, a sentence its end, and a name its middle."""
    if text.cell_len <= width:
        return text.copy()
    kept_at_end = 0 if " " in text.plain.strip() else width - 1 if "/" in text.plain else (width - 1) // 2
    end = text[max(0, len(text) - kept_at_end) :] if kept_at_end else Text()
    while end.cell_len > kept_at_end:
        end = end[1:]
    start = text.copy()
    start.truncate(width - 1 - end.cell_len, overflow="crop")
    return Text.assemble(start, "…", end, style=text.style)


def shortened_string(text: str, width: int) -> str:
    """Returns plain text that fits the width, shortened in the same way."""
    return shortened(Text(text), width).plain


@dataclass(frozen=True)
class FactGrid:
    """Renders labelled values, one to a line, without the empty ones. A value that is too long is shortened."""

    facts: Mapping[str, Text | str | None]
    label_style: str = "dim"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        labels = {label: Text(one_line(label), self.label_style) for label, value in self.facts.items() if value}
        label_width = min(max((label.cell_len for label in labels.values()), default=0), options.max_width * 3 // 5)
        widths = (label_width, max(1, options.max_width - label_width - GAP))
        for label, text in labels.items():
            value = self.facts[label]
            yield table_line(
                (text, value if isinstance(value, Text) else Text(one_line(value))), widths, (False, False)
            )
