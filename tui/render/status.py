"""Renders a run's summary: its state, progress, main figures and alerts."""

import re
import time
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from maxdeck.engine.runs.records import Alert, LogLine
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.text import duration, figure, one_line, size
from maxdeck.tui.render.figures import ABSENT, ago, bar, format_metric, metric_label, state_style

LEVELS = {"info": "none", "warning": "yellow", "error": "red"}
_CLOCK_WIDTH = 16


def status_line(watch: Watch, note: str, width: int) -> Text:
    """Renders one line with a run's state, name, progress bar, time left and number of alerts."""
    summary = watch.summary
    steps = watch.summary.facts.steps
    done = summary.steps_done / steps if steps else None
    tail = Text(f" {summary.steps_done:,}" + (f"/{steps:,} {int(100 * min(done or 0, 1))}%" if steps else " steps"))
    if watch.unread_bytes:
        tail.append(f"  {size(watch.unread_bytes)} to read")
    elif not watch.is_live:
        tail.append(f"  {ago(summary.updated)}", "dim")
    elif watch.state != "stalled":
        left = summary.seconds_left()
        if left is not None:
            tail.append(f"  {duration(left)} left")
    if watch.alerts:
        tail.append(f"  ! {len(watch.alerts)}", f"bold {LEVELS[watch.alerts[0].level]}")
    tail.append(f"  {note}" if note else "", "bold yellow")
    state = Text(f" {watch.state} ", f"bold reverse {state_style(watch.state)}")
    name = Text(one_line(watch.run.path.name), "bold")
    if summary.facts.kind:
        name.append(f" {summary.facts.kind}", "not bold dim")
    name.truncate(max(8, width - len(tail) - len(state) - 12), overflow="ellipsis")
    bar_width = width - name.cell_len - len(state) - len(tail) - 3
    progress = bar(done, max(0, bar_width), state_style(watch.state))
    return Text.assemble(state, " ", name, " ", progress, tail, no_wrap=True, overflow="crop")


def memory_metric(summary: Summary) -> str:
    """Returns the memory metric to show: the chips' if they report it, or else the host's."""
    return "chips/memory" if "chips/memory" in summary.series else "host/memory"


def figures(watch: Watch, pinned: Sequence[str], width: int) -> RenderableType:
    """Renders the latest values of the headline, pinned and common metrics, as many as fit in `width`."""
    summary = watch.summary
    first, *other_headlines = summary.headline_metrics
    names = [first, f"eval/{first}", *other_headlines, *(name for name in pinned if name in summary.series)]
    values = {metric_label(name): format_metric(name, summary.latest(name)) for name in names}
    saved = summary.saves[-1] if summary.saves else None
    checkpoint = {"checkpoint": f"{saved.step}, {ago(saved.time)}" if saved else ABSENT}
    common = ["learning_rate", "grad_norm", "tokens_per_second", "mfu", memory_metric(summary), "tflops_per_device"]
    values |= {
        metric_label(name): format_metric(name, summary.latest(name)) for name in common if name in summary.series
    }
    seconds = summary.latest("step_seconds")
    values["step time"] = ABSENT if seconds is None else f"{figure(seconds)}s"
    values["goodput"] = format_metric("mfu", summary.ledger.goodput)
    values["devices"] = f"{summary.facts.devices} x {summary.facts.device_kind}" if summary.facts.devices else ABSENT
    while len(values) > 1 and sum(max(map(cell_len, pair)) + 3 for pair in (values | checkpoint).items()) > width + 1:
        values.popitem()
    values |= checkpoint
    table = Table(box=None, expand=True, header_style="dim", padding=(0, 0, 0, 1))
    for label in values:
        table.add_column(Text(label), no_wrap=True, style="bold")
    table.add_row(*map(Text, values.values()))
    return table


def alert_heading(alert: Alert) -> Text:
    """Renders what an alert found. The level is a word as well as a colour."""
    return Text.assemble((f"{alert.level}: ", f"bold {LEVELS[alert.level]}"), (alert.text, "bold"))


def alert_in_full(alert: Alert, width: int, *, is_brief: bool = False) -> Text:
    """Renders an alert, with its advice and its command below it. A brief one has no advice if it has a command."""
    text = alert_heading(alert)
    if not (is_brief and alert.command):
        text.append(f"\n{alert.advice}")
    return text.append(f"\n{continued(alert.command, width)}", "cyan") if alert.command else text


def continued(command: str, width: int) -> str:
    """Breaks a command between words with backslashes, so that a shell still reads the lines as one command."""
    lines: list[str] = []
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", command):
        if lines and cell_len(f"{lines[-1]} {word} \\") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return " \\\n".join(lines)


def clock(moment: float) -> str:
    """Formats a Unix time as a local date and time."""
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def log_line(line: LogLine) -> Text:
    """Renders a log entry with its time and level."""
    level = "" if line.level == "info" else f"{line.level}: "
    return Text.assemble((clock(line.time), "dim"), " ", (level + line.text, LEVELS[line.level]))


def log_lines(entries: Iterable[Text], console: Console, width: int) -> Text:
    """Joins entries of `log_line`, with their further lines indented past the time."""
    lines = []
    for entry in entries:
        if entry.cell_len <= width and "\n" not in entry.plain:
            lines.append(entry)
        else:
            first, *rest = entry[_CLOCK_WIDTH:].wrap(console, max(width - _CLOCK_WIDTH, 8), overflow="fold")
            lines += [entry[:_CLOCK_WIDTH] + first, *(Text(" " * _CLOCK_WIDTH) + line for line in rest)]
    return Text("\n").join(lines)


def table(columns: Sequence[str], rows: Sequence[Sequence[str | Text]], right: Sequence[int] = ()) -> Table:
    """Builds a table whose cells are never read as markup. `right` lists the right-aligned columns."""
    result = Table(box=None, header_style="dim", pad_edge=False)
    for index, column in enumerate(columns):
        result.add_column(Text(column), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return result
