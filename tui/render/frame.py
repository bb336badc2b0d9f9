"""Renders the single frame of `maxdeck monitor --once`."""

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.pins import read_pins
from maxdeck.tui.render import status
from maxdeck.tui.render.axes import View
from maxdeck.tui.render.curves import fitting_title, metric_chart
from maxdeck.tui.render.devices import device_grid
from maxdeck.tui.render.figures import format_metric


def frame(watch: Watch, view: View, width: int) -> RenderableType:
    """Renders a run's status, main figures, a chart of its leading metric, devices, goodput and alerts."""
    _, titles, plot = metric_chart(watch.summary, None, watch.summary.headline.name, view, log_y=False)
    parts = [status.status_line(watch, "", width), status.figures(watch, read_pins(), width), Text()]
    parts += [fitting_title(titles, width), plot.draw(width, 12), Text()]
    parts += [device_grid(watch.situation(), width, 20), Text()]
    parts += [Text(f"Goodput {format_metric('mfu', watch.summary.ledger.goodput)}.")]
    return Group(*parts, *([status.alert_in_full(alert, width) for alert in watch.alerts] or [Text("No alerts.")]))
