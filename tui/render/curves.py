"""Builds charts of a run's metrics, and the values in their titles."""

from collections.abc import Sequence

from rich.text import Text

from maxdeck.engine.runs.series import Series
from maxdeck.engine.runs.step_range import StepRange
from maxdeck.engine.runs.summary import SCORES, Summary
from maxdeck.tui.render.axes import View
from maxdeck.tui.render.plot import Line, Plot
from maxdeck.tui.render.status import ABSENT, format_metric, is_share

COLOURS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_TITLES = {
    "learning_rate": "lr",
    "tokens_per_second": "tokens/s",
    "tflops_per_device": "TFLOP/s per device",
    "mfu": "MFU",
}
_COLOUR_OF = {"learning_rate": "blue", "grad_norm": "yellow", "tokens_per_second": "green", "mfu": "green"}


def last_step(summaries: Sequence[Summary]) -> int:
    """Returns the last step of any metric. An evaluation's step counts updates done, so it can be one larger."""
    return max([1, *(series.spans[-1].last for one in summaries for series in one.series.values() if series.spans)])


def series_of(summary: Summary, detail: StepRange | None, name: str) -> Series:
    """Returns a metric's full-resolution series if one has been read, or else its downsampled summary."""
    return (detail.series.get(name) if detail else None) or summary.series.get(name) or Series()


def readout(name: str, series: Series, latest: float | None, cursor: int | None) -> str:
    """Formats the latest value, or the one under the cursor. A mean over several steps is marked with ~."""
    if cursor is None:
        return format_metric(name, latest)
    if (span := series.nearest(cursor)) is None:
        return ABSENT
    if span.first == span.last:
        return f"{format_metric(name, span.mean) if span.finite else 'NaN or infinite'} at {span.first}"
    broken = f", {span.broken} not finite" if span.broken else ""
    extremes = f" ({format_metric(name, span.low)} to {format_metric(name, span.high)})" if span.finite else ""
    return f"~{format_metric(name, span.mean)} at {span.first}-{span.last}{extremes}{broken}"


def metric_chart(summary: Summary, detail: StepRange | None, name: str, view: View, log_y: bool) -> tuple[Text, Plot]:
    """Returns a metric's title and plot. If evaluation reports the same metric, both are drawn."""
    series = series_of(summary, detail, name)
    colour = _COLOUR_OF.get(name, COLOURS[0])
    is_score = name.startswith(SCORES)
    marker = "o" if is_score else ""
    lines = [Line(tuple(series.spans), colour, not is_score and name != "learning_rate", marker=marker)]
    value = readout(name, series, summary.latest(name), view.cursor)
    title = Text.assemble((_TITLES.get(name, name), "bold"), " (log)" if log_y else "", " ", (value, colour))
    if evaluated := summary.series.get(f"eval/{name}"):
        lines.append(Line(tuple(evaluated.spans), "magenta", is_smoothed=False, marker="o"))
        title.append("  o eval ", "bold").append(readout(name, evaluated, evaluated.latest, view.cursor), "magenta")
    marks = {str(kind): steps for kind, steps in summary.marks.items()}
    return title, Plot(lines, view, last_step([summary]), marks, log_y, is_share(name))
