"""Renders a run's summary: its state, progress, main figures and alerts."""

import time
from collections.abc import Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from maxdeck.engine.runs.records import Alert, LogLine
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.text import duration, figure, one_line, size

ABSENT = "-"
LEVELS = {"info": "none", "warning": "yellow", "error": "red"}
_STATES = {"training": "green", "done": "blue", "stopped": "blue"}
_STATES |= dict.fromkeys(("stalled", "crashed", "failed", "gone", "unreachable"), "red")
_SHARES = ("mfu", "chips/memory", "chips/utilization", "host/memory", "host/cpu")
_SHARES += ("accuracy", "pass_at_k", "majority", "cut_off", "equal_rewards")
_LABELS = {
    "learning_rate": "lr",
    "grad_norm": "grad norm",
    "tokens_per_second": "tokens/s",
    "tflops_per_device": "TFLOP/s",
    "mfu": "MFU",
    "completion_tokens": "length",
    "kl": "KL",
    "chips/memory": "chip mem",
    "host/memory": "host mem",
}


def metric_label(name: str) -> str:
    """Returns the short label of a metric, such as "lr" or "eval loss"."""
    if name.startswith("eval/"):
        return f"eval {metric_label(name.removeprefix('eval/'))}"
    return _LABELS.get(name, name)


def is_share(name: str) -> bool:
    """Returns whether a metric is a fraction, which is shown as a percentage."""
    return name.removeprefix("eval/") in _SHARES


def format_metric(name: str, value: float | None) -> str:
    """Formats a metric's value, or a dash for None."""
    if value is None:
        return ABSENT
    return f"{value:.1%}" if is_share(name) else figure(value)


def ago(moment: float | None) -> str:
    """Formats a Unix time as an age such as "3m ago", or a dash for None."""
    if not moment:
        return ABSENT
    seconds = time.time() - moment
    return "just now" if seconds < 60 else f"{duration(seconds).split()[0]} ago"


def bar(share: float | None, width: int, colour: str = "green") -> Text:
    """Renders a fraction as a horizontal bar, or blank space for None."""
    if share is None:
        return Text(" " * width)
    filled = round(min(max(share, 0), 1) * width)
    return Text.assemble(("━" * filled, colour), ("┄" * (width - filled), "dim"))


def state_style(state: str) -> str:
    """Returns the colour of a run's state."""
    return _STATES.get(state, "yellow")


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
    name.truncate(max(8, width - len(tail) - len(state) - 12), overflow="ellipsis")
    bar_width = width - name.cell_len - len(state) - len(tail) - 3
    progress = bar(done, max(0, bar_width), state_style(watch.state))
    return Text.assemble(state, " ", name, " ", progress, tail, no_wrap=True, overflow="crop")


def memory_metric(summary: Summary) -> str:
    """Returns the memory metric to show: the chips' if they report it, or else the host's."""
    return "chips/memory" if "chips/memory" in summary.series else "host/memory"


def figures(watch: Watch, width: int) -> RenderableType:
    """Renders the latest values of the main metrics, as many as fit in `width`."""
    summary = watch.summary
    names = {"loss": "loss", "eval loss": "eval/loss", "lr": "learning_rate", "grad norm": "grad_norm"}
    names |= {"tokens/s": "tokens_per_second", "MFU": "mfu"}
    names |= {"chip mem" if memory_metric(summary) == "chips/memory" else "host mem": memory_metric(summary)}
    if width >= 120:
        names |= {"TFLOP/s": "tflops_per_device", "step, s": "step_seconds"}
    values = {label: format_metric(name, summary.latest(name)) for label, name in names.items()}
    if width >= 120:
        values["goodput"] = format_metric("mfu", summary.ledger.goodput)
        values["devices"] = f"{summary.facts.devices or ABSENT} x {summary.facts.device_kind}"
    saved = summary.saves[-1] if summary.saves else None
    values["checkpoint"] = f"{saved.step}, {ago(saved.time)}" if saved else ABSENT
    while len(values) > 1 and sum(max(map(len, pair)) + 1 for pair in values.items()) > width:
        values.popitem()
    table = Table(box=None, expand=True, header_style="dim", padding=(0, 0, 0, 1))
    for label in values:
        table.add_column(label, no_wrap=True, style="bold")
    table.add_row(*map(Text, values.values()))
    return table


def alert_lines(alerts: Sequence[Alert], *, one_line_each: bool = False) -> Text:
    """Renders alerts with their advice. The level is a word as well as a colour."""
    return Text("\n", no_wrap=one_line_each, overflow="ellipsis" if one_line_each else None).join(
        Text.assemble((f"{alert.level}: ", f"bold {LEVELS[alert.level]}"), (alert.text, "bold"), " ", alert.advice)
        for alert in alerts
    )


def clock(moment: float) -> str:
    """Formats a Unix time as a local date and time."""
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def log_line(line: LogLine) -> Text:
    """Renders a log entry with its time and level."""
    level = "" if line.level == "info" else f"{line.level}: "
    text = line.text.replace("\n", "\n" + " " * 16)
    return Text.assemble((clock(line.time), "dim"), " ", (level + text, LEVELS[line.level]))


def table(columns: Sequence[str], rows: Sequence[Sequence[str | Text]], right: Sequence[int] = ()) -> Table:
    """Builds a table whose cells are never read as markup. `right` lists the right-aligned columns."""
    result = Table(box=None, header_style="dim", pad_edge=False)
    for index, column in enumerate(columns):
        result.add_column(Text(column), justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return result
