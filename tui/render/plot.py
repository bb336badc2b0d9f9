"""Draws line charts in text. Each column of dots shows the extremes of its steps, so downsampling hides no spike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from rich.segment import Segment, SegmentLines
from rich.style import Style

from maxdeck.engine.runs.series import StepSpan
from maxdeck.engine.text import figure
from maxdeck.tui.render.axes import Glyphs, Scale, View

GUTTER = 8  # Columns left of the dots.
SMOOTHING = (0, 0.01, 0.03, 0.08)  # Half the moving average's width, as a share of the chart's.
MARKS = {  # Later ones cover earlier ones.
    "eval": ("e", "magenta"),
    "checkpoint": ("c", "green"),
    "skipped": ("s", "bold yellow"),
    "restart": ("R", "bold yellow"),
    "nan": ("!", "bold red"),
}
# The bit of each dot in a cell, by row and column, and the character for each set of bits.
_DOTS: dict[Glyphs, tuple[Sequence[Sequence[int]], str]] = {
    "braille": (((1, 8), (2, 16), (4, 32), (64, 128)), "".join(map(chr, range(0x2800, 0x2900)))),
    "blocks": (((1, 2), (4, 8)), " ▘▝▀▖▌▞▛▗▚▐▜▄▙▟█"),
    "ascii": (((1,), (2,), (4,)), " '-*.|*|"),
}
Cell = tuple[str, str]  # A character and its style.
Columns = dict[int, StepSpan]


@dataclass(frozen=True)
class Line:
    """Holds one series of a plot, and how to draw it."""

    spans: tuple[StepSpan, ...]  # A copy, so that an equal plot is one that looks the same.
    colour: str
    is_smoothed: bool = True
    has_extremes: bool = True  # Behind the smoothed line. They would hide the other runs of a comparison.
    marker: str = ""  # Tells lines apart without colour. A few unsmoothed points are drawn as markers alone.


@dataclass(frozen=True)
class Plot:
    """Holds everything that a chart's appearance depends on, so equal plots need no redrawing."""

    lines: Sequence[Line]
    view: View
    end: int
    marks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    log_y: bool = False
    is_share: bool = False  # From 0 to 100%.

    def draw(self, width: int, height: int) -> SegmentLines:
        """Renders the chart with its axes, or nothing if there is too little space."""
        rows = self.cells(width, height) if width > GUTTER + 4 and height > 3 else []
        runs = ([(style, "".join(c for c, _ in run)) for style, run in groupby(row, lambda c: c[1])] for row in rows)
        return SegmentLines(
            [[Segment(text, Style.parse(style)) for style, text in row] for row in runs], new_lines=True
        )

    def cells(self, width: int, height: int) -> list[list[Cell]]:
        """Returns the chart as rows of characters with their styles."""
        canvas = _Canvas(width - GUTTER, height - 2, self.view.glyphs)
        x_scale = self.view.x_scale(self.end)
        lines = [(line, _columns(line.spans, x_scale, canvas.dots_wide)) for line in self.lines]
        y_scale = self._y_scale([span for _, columns in lines for span in columns.values()])
        if y_scale:
            radius = math.ceil(SMOOTHING[self.view.smoothing] * canvas.dots_wide)
            for line, columns in lines:
                _trace(canvas, line, columns, y_scale, radius if line.is_smoothed and len(columns) > 20 else 0)
        else:
            canvas.write(canvas.height // 2, "no positive values" if self.log_y else "no values here", "dim")
        marks = {kind: [canvas.column(x_scale, step) for step in steps] for kind, steps in self.marks.items()}
        marks["nan"] = [x // canvas.cell_wide for _, columns in lines for x, span in columns.items() if span.broken]
        for column in marks.get("restart", ()):
            canvas.rule(column, "┊", "yellow")
        if self.view.cursor is not None:
            canvas.rule(canvas.column(x_scale, self.view.cursor), "│", "bold")
        labels = {} if y_scale is None else self._y_labels(y_scale, canvas)
        gutters = (
            f"{labels.get(row, ''):>{GUTTER - 1}}{'┤' if row in labels else '│'}" for row in range(canvas.height)
        )
        rows = [[(gutter, "dim"), *cells] for gutter, cells in zip(gutters, canvas.cells, strict=True)]
        return rows + _x_axis(x_scale, canvas, marks)

    def _y_scale(self, spans: Sequence[StepSpan]) -> Scale | None:
        values = [x for span in spans if span.finite for x in (span.low, span.high) if x > 0 or not self.log_y]
        if not values:
            return None
        return (
            Scale(0, max(1, *values))
            if self.is_share and not self.log_y
            else Scale(min(values), max(values), self.log_y)
        )

    def _y_labels(self, scale: Scale, canvas: "_Canvas") -> dict[int, str]:
        ticks = scale.ticks(max(2, min(8, canvas.height // 3 + 2)))
        choices = ([f"{x:.0%}" if self.is_share else figure(x, digits) for x in ticks] for digits in (2, 3, 4, 5, 6))
        labels = next((labels for labels in choices if len(set(labels)) == len(labels)), [figure(x) for x in ticks])
        rows = (canvas.dot_row(scale, tick) // canvas.cell_high for tick in ticks)
        short = (label if len(label) < GUTTER else figure(tick, 1) for tick, label in zip(ticks, labels, strict=True))
        row_of = {label[: GUTTER - 1]: row for row, label in zip(rows, short, strict=True)}  # Each one once.
        return {row: label for label, row in row_of.items()}


class _Canvas:
    def __init__(self, width: int, height: int, glyphs: Glyphs) -> None:
        self.width = width
        self.height = height
        self._bits, self._characters = _DOTS[glyphs]
        self.cell_high = len(self._bits)
        self.cell_wide = len(self._bits[0])
        self.dots_wide = width * self.cell_wide
        self.cells: list[list[Cell]] = [[(" ", "none")] * width for _ in range(height)]

    def column(self, scale: Scale, step: float) -> int:
        """Returns the character column of a step, or -1 if the step is out of view."""
        return (
            round(scale.place(step) * (self.dots_wide - 1)) // self.cell_wide if scale.low <= step <= scale.high else -1
        )

    def dot_row(self, scale: Scale, value: float) -> int:
        """Returns the dot row of a value, counted from the top."""
        return round((1 - min(max(scale.place(value), 0), 1)) * (self.height * self.cell_high - 1))

    def polyline(self, points: Sequence[tuple[int, int, int, bool]], style: str) -> None:
        """Draws points, each a dot column, its top and bottom dot rows, and whether it joins the previous point."""
        bits: dict[tuple[int, int], int] = {}

        def stroke(x: int, top: int, bottom: int) -> None:
            for y in range(min(top, bottom), max(top, bottom) + 1):
                cell = (y // self.cell_high, x // self.cell_wide)
                bits[cell] = bits.get(cell, 0) | self._bits[y % self.cell_high][x % self.cell_wide]

        for x, top, bottom, _ in points:
            stroke(x, top, bottom)
        for (x0, top0, bottom0, _), (x1, top1, bottom1, is_joined) in pairwise(points):
            y0 = min(max(top1, top0), bottom0)  # The nearest ends of the two strokes.
            y1 = min(max(y0, top1), bottom1)
            for x in range(x0, x1 + 1) if is_joined else ():
                near, far = (y0 + (y1 - y0) * (min(max(at, x0), x1) - x0) / (x1 - x0) for at in (x - 0.49, x + 0.49))
                stroke(x, round(near), round(far))
        for (row, column), found in bits.items():
            self.cells[row][column] = (self._characters[found], style)

    def rule(self, column: int, character: str, style: str) -> None:
        """Draws a vertical line through the empty cells of a column."""
        for row in self.cells if column >= 0 else ():
            row[column] = (character, style) if row[column][0] == " " else row[column]

    def write(self, row: int, text: str, style: str) -> None:
        """Writes centred text in a row."""
        start = max(0, (self.width - len(text)) // 2)
        self.cells[row][start : start + len(text)] = [(character, style) for character in text[: self.width]]


def _columns(spans: Sequence[StepSpan], scale: Scale, width: int) -> Columns:
    columns: Columns = {}
    for span in spans:
        if span.last >= scale.low and span.first <= scale.high:
            x = round(min(max(scale.place((span.first + span.last) / 2), 0), 1) * (width - 1))
            columns[x] = columns[x].joined(span) if x in columns else span
    return dict(sorted(columns.items()))


def _moving_average(columns: Columns, radius: int) -> dict[int, float]:
    """Returns a centred moving average. It narrows towards the ends, so that it neither lags nor bends there."""
    finite = {x: span for x, span in columns.items() if span.finite}
    first = min(finite, default=0)
    last = max(finite, default=0)
    means = {}
    for x in finite:
        reach = min(radius, x - first, last - x + radius // 2)
        near = [finite[at] for at in range(x - reach, x + reach + 1) if at in finite]
        means[x] = sum(span.total for span in near) / sum(span.finite for span in near)
    return means


def _trace(canvas: _Canvas, line: Line, columns: Columns, scale: Scale, radius: int) -> None:
    after_gap = {x for before, x in pairwise(columns) if not columns[before].finite}  # No line crosses a NaN.
    shown = {x: span for x, span in columns.items() if span.finite and (span.high > 0 or not scale.is_log)}
    points = [
        (x, canvas.dot_row(scale, s.high), canvas.dot_row(scale, s.low), x not in after_gap) for x, s in shown.items()
    ]
    is_sparse = line.marker and not line.is_smoothed and len(points) <= canvas.width // 4
    if not is_sparse and (not radius or line.has_extremes):
        canvas.polyline(points, f"dim {line.colour}" if radius else line.colour)
    if radius:
        rows = {x: canvas.dot_row(scale, mean) for x, mean in _moving_average(shown, radius).items()}
        points = [(x, row, row, x not in after_gap) for x, row in rows.items()]
        canvas.polyline(points, f"bold {line.colour}")
    for x, top, _, _ in points[:: -1 if is_sparse else -max(1, len(points) // 5)] if line.marker else ():
        canvas.cells[top // canvas.cell_high][x // canvas.cell_wide] = (line.marker, f"bold {line.colour}")


def _x_axis(scale: Scale, canvas: _Canvas, marks: Mapping[str, Sequence[int]]) -> list[list[Cell]]:
    axis: list[Cell] = [("─", "dim")] * canvas.width
    labels = " " * (GUTTER - 3)
    ticks = [round(tick) for tick in scale.ticks(max(2, canvas.width // 9), smallest_stride=1)]
    is_short_enough = len({figure(tick) for tick in ticks}) == len(ticks) and not any(t % 100 for t in ticks)
    for tick in ticks:
        column = canvas.column(scale, tick)
        text = figure(tick) if is_short_enough else str(tick)
        start = min(GUTTER + column - len(text) // 2, GUTTER + canvas.width - len(text))
        if column >= 0 and start > len(labels):
            axis[column] = ("┬", "dim")
            labels = labels.ljust(start) + text
    for kind, mark in MARKS.items():
        columns = {column for column in marks.get(kind, ()) if column >= 0}
        is_crowded = kind in ("eval", "checkpoint") and len(columns) > canvas.width / 2  # It would be a row of letters.
        for column in {max(columns)} if is_crowded else columns:
            axis[column] = mark
    return [[("└".rjust(GUTTER), "dim"), *axis], [(labels, "dim")]]
