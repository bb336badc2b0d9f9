"""Defines the Overview tab."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid

from maxdeck.tui.render import status
from maxdeck.tui.render.curves import metric_chart
from maxdeck.tui.widgets.chart import Chart, ChartPane
from maxdeck.tui.widgets.drawing import Drawing


class Overview(ChartPane):
    """Shows the main figures, the alerts and the main charts. A large screen adds more charts and the log."""

    TITLE = "Overview"

    def compose(self) -> ComposeResult:
        """Yields the figures, the alerts, the grid of charts and the end of the log."""
        yield Drawing(id="figures")
        yield Drawing(id="alerts")
        with Grid():
            yield Chart("loss", id="loss", classes="main")
            yield Chart("learning_rate")
            yield Chart("grad_norm")
            yield Chart("tokens_per_second")
            yield Chart(id="efficiency", classes="roomy")
            yield Chart(id="memory", classes="roomy")
        yield Drawing(id="latest", classes="roomy")

    def on_mount(self) -> None:
        """Sets the title of the log panel."""
        self.query_one("#latest").border_title = "log"

    def draw(self) -> None:
        """Redraws every panel for the current run."""
        run = self.state.current
        state = self.state
        watch = run.watch
        summary = run.watch.summary
        self.query_one("#figures", Drawing).show(lambda width, _: status.figures(watch, width))
        alerts = self.query_one("#alerts", Drawing)
        alerts.display = bool(watch.alerts)
        alerts.show(lambda *_: status.alert_lines(watch.alerts, one_line_each=len(watch.alerts) > 1), watch.alerts)
        self.query_one("#efficiency", Chart).metric = "mfu" if "mfu" in summary.series else "tflops_per_device"
        self.query_one("#memory", Chart).metric = status.memory_metric(summary)
        for chart in self.query(Chart):
            is_log = chart.metric in state.log_scaled
            chart.show_plot(*metric_chart(summary, run.detail, chart.metric, state.view, is_log))
        lines = summary.log[-8:]
        latest = self.query_one("#latest", Drawing)
        latest.is_following = True
        latest.show(lambda *_: Text("\n").join(map(status.log_line, lines)), lines)
