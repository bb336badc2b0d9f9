"""Renders the single frame of `maxdeck monitor --once`."""

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.draw import glance
from maxdeck.tui.draw.axes import View
from maxdeck.tui.draw.chips import device_grid
from maxdeck.tui.draw.curves import metric_chart


def frame(watch: Watch, view: View, width: int) -> RenderableType:
    """Renders a run's status, main figures, loss chart, devices, goodput and alerts."""
    title, plot = metric_chart(watch.summary, None, "loss", view, log_y=False)
    parts = [glance.status_line(watch, "", width), glance.figures(watch, width), Text(), title, plot.draw(width, 12)]
    parts += [Text(), device_grid(watch.situation(), width, 20), Text()]
    parts += [Text(f"Goodput {glance.reading('mfu', watch.summary.ledger.goodput)}.")]
    return Group(*parts, glance.alert_lines(watch.alerts) if watch.alerts else Text("No alerts."))
