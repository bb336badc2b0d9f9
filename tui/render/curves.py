"""Builds charts of a run's metrics, and the values in their titles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from maxdeck.engine.runs.series import Series
from maxdeck.engine.runs.step_range import StepRange
from maxdeck.engine.runs.summary import SCORES, Summary
from maxdeck.tui.render.axes import View
from maxdeck.tui.render.figures import format_metric, is_share, metric_label
from maxdeck.tui.render.plot import Line, Plot
from maxdeck.tui.render.status import memory_metric

COLOURS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_COMMON = ("grad_norm", "learning_rate", "tokens_per_second")
_SPEEDS = ("tokens_per_second", "tflops_per_device", "mfu")
_COLOUR_OF = {"learning_rate": "blue", "grad_norm": "yellow", "tokens_per_second": "green", "mfu": "green"}


class TitledPlot(NamedTuple):
    """Holds a metric's plot, and its possible titles from the longest to the shortest."""

    metric: str
    titles: tuple[Text, ...]
    plot: Plot


def last_step(summaries: Sequence[Summary]) -> int:
    """Returns the last step of any metric. An evaluation's step counts updates done, so it can be one larger."""
    return max([1, *(series.spans[-1].last for one in summaries for series in one.series.values() if series.spans)])


def series_of(summary: Summary, detail: StepRange | None, name: str) -> Series:
    """Returns a metric's full-resolution series if one has been read, or else its downsampled summary."""
    return (detail.series.get(name) if detail else None) or summary.series.get(name) or Series()


def readouts(name: str, series: Series, latest: float | None, cursor: int | None) -> tuple[str, str, str]:
    """Formats the latest value, or the one under the cursor: in full, with its step, and alone.

    A mean over several steps is marked with ~.
    """
    span = None if cursor is None else series.nearest(cursor)
    if span is None:
        value = format_metric(name, latest if cursor is None else None)
        return value, value, value
    if span.first == span.last:
        value = format_metric(name, span.mean) if span.finite else "NaN or infinite"
        return f"{value} at {span.first}", f"{value} at {span.first}", value
    value = f"~{format_metric(name, span.mean)}"
    placed = f"{value} at {span.first}-{span.last}"
    broken = f", {span.broken} not finite" if span.broken else ""
    extremes = f" ({format_metric(name, span.low)} to {format_metric(name, span.high)})" if span.finite else ""
    return placed + extremes + broken, placed, value


def heading(name: str, log_y: bool) -> Text:
    """Renders the start of a chart's title."""
    return Text.assemble((metric_label(name), "bold"), " (log)" if log_y else "")


def metric_chart(summary: Summary, detail: StepRange | None, name: str, view: View, log_y: bool) -> TitledPlot:
    """Returns a metric's plot with its titles. If evaluation reports the same metric, both are drawn."""
    series = series_of(summary, detail, name)
    colour = _COLOUR_OF.get(name, COLOURS[0])
    is_score = name.startswith(SCORES)
    marker = "o" if is_score else ""
    lines = [Line(tuple(series.spans), colour, is_smoothed(name), marker=marker, is_scatter=is_score)]
    values = readouts(name, series, summary.latest(name), view.cursor)
    titles = [Text.assemble(heading(name, log_y), " ", (value, colour)) for value in values]
    if f"eval/{name}" in summary.shown_metrics:
        evaluated = summary.series[f"eval/{name}"]
        lines.append(Line(tuple(evaluated.spans), "magenta", is_smoothed=False, marker="o", is_scatter=True))
        _, placed, alone = readouts(name, evaluated, evaluated.latest, view.cursor)
        pairs = ((titles[0], placed), (titles[1], alone))
        titles[:0] = [Text.assemble(title, ("  o eval ", "bold"), (value, "magenta")) for title, value in pairs]
    marks = {str(kind): steps for kind, steps in summary.marks.items()}
    plot = Plot(lines, view, last_step([summary]), marks, log_y, is_share(name))
    return TitledPlot(name, (*titles, heading(name, log_y)), plot)


def is_smoothed(name: str) -> bool:
    """Returns whether smoothing applies to a metric. It does not to a schedule, or to evaluations."""
    return name != "learning_rate" and not name.startswith((SCORES, "eval/"))


def fitting_title(titles: Sequence[Text], width: int) -> Text:
    """Returns the first title that fits in `width`, or else the last."""
    return next((title for title in titles if title.cell_len <= width), titles[-1])


def overview_metrics(summary: Summary, pinned: Sequence[str], usual: int, most: int) -> list[str]:
    """Returns the metrics to chart: the headline and pinned ones, then common ones up to `usual` charts.

    No common one repeats a curve, as tokens/s would beside a pinned MFU, and no headline repeats an earlier one.
    """
    first, *others = summary.headline_metrics
    pins = [name for name in pinned if name in summary.shown_metrics and name != first]
    chosen = [first]
    for name in (*others, *pins, *_COMMON, memory_metric(summary)):
        is_wanted = name in others or len(chosen) < usual
        is_repeat = any(_is_same_curve(summary, name, other) for other in (*chosen, *pins) if other != name)
        is_known = name in summary.series or not summary.steps_done
        if name not in chosen and (name in pins or (is_wanted and is_known and not is_repeat)):
            chosen.append(name)
    unpinned = [name for name in chosen[1:] if name not in pins]
    while len(chosen) > most:
        chosen.remove(unpinned.pop() if unpinned else chosen[-1])
    return chosen


def _is_same_curve(summary: Summary, name: str, other: str) -> bool:
    """Returns whether two metrics measure speed, or vary in proportion to each other over their latest values."""
    if name in _SPEEDS and other in _SPEEDS:
        return True
    ours, theirs = ([span.mean for span in series_of(summary, None, each).spans[-32:]] for each in (name, other))
    if len(ours) != len(theirs) or len(set(ours)) < 3 or len(set(theirs)) < 3:
        return False
    our_total = sum(map(abs, ours))
    their_total = sum(map(abs, theirs))
    return all(math.isclose(x / our_total, y / their_total, rel_tol=1e-4) for x, y in zip(ours, theirs, strict=True))
