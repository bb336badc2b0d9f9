"""Fits a chart's vertical axis to its rows, so that each label is the value at the middle of its row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from maxdeck.engine.text import figure

LABEL_WIDTH = 7
_ROUND_DIGITS = (1, 2, 2.5, 4, 5)
_MOST_ROWS_PER_TICK = 5


@dataclass(frozen=True)
class YAxis:
    """Maps values to rows. On a log axis, `top` and `per_row` are in decades."""

    top: float  # The value at the middle of the first row.
    per_row: float
    labels: dict[int, str]  # By row.
    is_log: bool = False

    def row(self, value: float) -> float:
        """Returns a value's distance from the top edge in rows, so the middle of the first row is 0.5."""
        position = math.log10(max(value, 1e-300)) if self.is_log else value
        return 0.5 + (self.top - position) / self.per_row


def linear_axis(low: float, high: float, rows: int, is_share: bool = False) -> YAxis:
    """Returns the tightest axis from `low` to `high` that has round ticks a whole number of rows apart."""
    if high - low <= 1e-9 * abs(high) + 1e-290:
        per_row = max(abs(high), 1e-290)
        text = figure(high) if len(figure(high)) <= LABEL_WIDTH else f"{high:.0e}"
        return YAxis(high + rows // 2 * per_row, per_row, {rows // 2: text})
    for stride, rows_per_tick in _spacings((high - low) / rows, rows):
        per_row = stride / rows_per_tick
        top = _top_row(low / per_row, high / per_row, rows, has_floor=low >= 0)
        skips_whole = is_share and math.isclose(stride, 0.4)  # It would have no tick at 100%.
        if top is None or skips_whole:
            continue
        ticks = {row: (top - row) * per_row for row in range(rows) if (top - row) % rows_per_tick == 0}
        labels = {row: f"{100 * tick:.9g}%" if is_share else figure(tick, 12) for row, tick in ticks.items()}
        if len(labels) >= 2 and all(len(label) <= LABEL_WIDTH for label in labels.values()):
            shown = {row: label for row, label in labels.items() if not is_share or ticks[row] <= high + per_row / 2}
            return YAxis(top * per_row, per_row, shown)
    raise AssertionError("The spacings never end.")


def log_axis(low: float, high: float, rows: int) -> YAxis:
    """Returns a log axis between two positive values, with ticks at powers of ten if the range is wide enough."""
    bottom = math.log10(max(low, 1e-300))
    top = math.log10(max(high, 1e-300))
    if top - bottom >= 3 and rows >= 4:
        decades_per_tick = math.ceil(2 * (top - bottom) / (rows - 1))
        for rows_per_tick in range(rows, 1, -1):
            per_row = decades_per_tick / rows_per_tick
            if (first := _top_row(bottom / per_row, top / per_row, rows, has_floor=False)) is not None:
                powers = {row: (first - row) * per_row for row in range(rows) if (first - row) % rows_per_tick == 0}
                labels = {row: figure(10.0 ** min(round(power), 308)) for row, power in powers.items()}
                return YAxis(first * per_row, per_row, labels, is_log=True)
    # No round values are evenly spaced here, so a label is its row's own value, in as many digits as fit.
    labelled_rows = range(rows - 1, -1, -3 if rows > 6 else 1 - rows)
    for digits in (4, 3, 2, 1):
        per_row = max((top - bottom) / (rows - 1), 2 * 10.0 ** (1 - digits))  # Rounding must not move a label.
        labels = {row: figure(float(f"{10 ** (top - row * per_row):.{digits}g}"), 12) for row in labelled_rows}
        if all(len(label) <= LABEL_WIDTH for label in labels.values()):
            break
    return YAxis(top, per_row, labels, is_log=True)


def _spacings(least_per_row: float, rows: int) -> Iterator[tuple[float, int]]:
    """Yields round strides between ticks, each with the rows that it spans, from the finest scale upwards."""
    fewest_rows = 1 if rows <= 4 else 2 + (rows > 16)
    spans = range(min(max(rows // 2, 3), _MOST_ROWS_PER_TICK), fewest_rows - 1, -1)
    for decade in count(math.floor(math.log10(least_per_row))):
        pairs = [(digit * ten, span) for digit in _ROUND_DIGITS for ten in (1, 10) for span in spans]
        within = [(stride, span) for stride, span in pairs if 1 <= stride / span < 10]
        for stride, span in sorted(within, key=lambda pair: (pair[0] / pair[1], pair[0] not in (1, 2, 5, 10, 20))):
            yield stride * 10.0**decade, span


def _top_row(low: float, high: float, rows: int, *, has_floor: bool) -> int | None:
    """Returns the value of the top row that centres a range, all in units of a row, or None if the range is too tall.

    With `has_floor`, no row is below zero.
    """
    spare = rows - 1 - (round(high) - round(low))
    if spare < 0:
        return None
    top = round(high) + (spare + 1) // 2
    return max(top, rows - 1) if has_floor else top
