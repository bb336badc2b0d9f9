"""Renders the single frame of `maxdeck monitor --once`."""

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.render import status
from maxdeck.tui.render.axes import View
from maxdeck.tui.render.curves import metric_chart
from maxdeck.tui.render.devices import device_grid


def frame(watch: Watch, view: View, width: int) -> RenderableType:
    """Renders a run's status, main figures, loss chart, devices, goodput and alerts."""
    title, plot = metric_chart(watch.summary, None, "loss", view, log_y=False)
    parts = [status.status_line(watch, "", width), status.figures(watch, width), Text(), title, plot.draw(width, 12)]
    parts += [Text(), device_grid(watch.situation(), width, 20), Text()]
    parts += [Text(f"Goodput {status.format_metric('mfu', watch.summary.ledger.goodput)}.")]
    return Group(*parts, status.alert_lines(watch.alerts) if watch.alerts else Text("No alerts."))
