"""Turns a series into what a chart draws: a stroke for each column of dots, its spikes, and a causal moving average."""

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from maxdeck.engine.runs.series import StepSpan
from maxdeck.tui.render.axes import Scale

_FEWEST_NEIGHBOURS = 3
_SPIKE_JUMPS = 3  # A spike stands out by this many times the usual jump between columns.
_OUTLIER_RANGES = 1.25  # A spike is off the scale if it is beyond the other values by this many times their range.
Columns = dict[int, StepSpan]  # By column of dots, from left to right.


class Stroke(NamedTuple):
    """Holds the values that one column of dots covers."""

    x: int
    low: float
    high: float
    is_joined: bool  # Whether a line leads here from the previous stroke. None crosses a NaN.
    is_spike: bool


def columns_of(spans: Sequence[StepSpan], scale: Scale, width: int) -> Columns:
    """Joins the spans in view by their column. A span of several steps is at the step of its most extreme value."""
    columns: Columns = {}
    for span in spans:
        if span.last >= scale.low and span.first <= scale.high:
            x = round(min(max(scale.place(span.extreme_step), 0), 1) * (width - 1))
            columns[x] = columns[x].joined(span) if x in columns else span
    return columns


def raw_strokes(columns: Columns, is_log: bool) -> list[Stroke]:
    """Returns each column's range of values. Columns that a log scale cannot show are left out."""
    after_gap = {x for before, x in pairwise(columns) if not columns[before].finite}
    shown = {x: span for x, span in columns.items() if span.finite and (span.high > 0 or not is_log)}
    peaks = _peaks([span.high for span in shown.values()])
    dips = _peaks([-span.low for span in shown.values()])
    return [
        Stroke(x, span.low, span.high, x not in after_gap, is_spike=index in peaks or index in dips)
        for index, (x, span) in enumerate(shown.items())
    ]


def smoothed_strokes(strokes: Sequence[Stroke], columns: Columns, window: int) -> list[Stroke]:
    """Returns the mean over each stroke and the `window` columns before it.

    A spike keeps its own stroke and is left out of the means, so it is neither lowered nor widened.
    """
    recent: deque[int] = deque()
    smoothed = []
    for stroke in strokes:
        if stroke.is_spike:
            smoothed.append(stroke)
            continue
        recent.append(stroke.x)
        while recent[0] < stroke.x - window:
            recent.popleft()
        mean = sum(columns[x].total for x in recent) / sum(columns[x].finite for x in recent)
        smoothed.append(Stroke(stroke.x, mean, mean, stroke.is_joined, is_spike=False))
    return smoothed


def range_without_outliers(strokes: Sequence[Stroke]) -> tuple[float, float]:
    """Returns the lowest and highest values to scale for, without the spikes that would flatten the other values."""
    values = [value for stroke in strokes for value in (stroke.low, stroke.high)]
    usual = [value for stroke in strokes if not stroke.is_spike for value in (stroke.low, stroke.high)] or values
    low = min(usual)
    high = max(usual)
    room = _OUTLIER_RANGES * (high - low)
    if room > 1e-9 * abs(high):  # A flat line cannot get flatter.
        values = [value for value in values if low - room <= value <= high + room]
    return min(values), max(values)


def _peaks(values: Sequence[float]) -> set[int]:
    """Returns the indices of the values that are far above the median on each side. A lasting rise is no peak."""
    if len(values) <= 2 * _FEWEST_NEIGHBOURS + 1:
        return set()
    jumps = sorted(abs(after - before) for before, after in pairwise(values))
    upper_quartile = jumps[int(0.75 * (len(jumps) - 1))]
    median = jumps[len(jumps) // 2]
    # Frequent spikes raise the quartile. A median of 0 says nothing, as with a sparse reward.
    threshold = _SPIKE_JUMPS * min(upper_quartile, 1.7 * median or upper_quartile)
    reach = max(2 * _FEWEST_NEIGHBOURS, len(values) // 8)

    def is_peak(index: int) -> bool:
        level = values[index] - threshold
        sides = (values[max(index - reach, 0) : index], values[index + 1 : index + 1 + reach])
        # The minimum rules out most values, and is much faster than the median.
        return all(
            level > min(side) and level > statistics.median_low(side)
            for side in sides
            if len(side) >= _FEWEST_NEIGHBOURS
        )

    return set(filter(is_peak, range(len(values))))
