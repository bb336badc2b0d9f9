"""The first tab: the main figures, the alerts, and the charts that say how a run is going."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid

from maxdeck.tui.chart import Chart, ChartPane
from maxdeck.tui.draw import glance
from maxdeck.tui.draw.curves import metric_chart
from maxdeck.tui.drawing import Drawing


class Overview(ChartPane):
    TITLE = "Overview"

    def compose(self) -> ComposeResult:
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
        self.query_one("#latest").border_title = "log"

    def draw(self) -> None:
        run = self.board.current
        board = self.board
        watch = run.watch
        summary = run.watch.summary
        self.query_one("#figures", Drawing).show(lambda width, _: glance.figures(watch, width))
        alerts = self.query_one("#alerts", Drawing)
        alerts.display = bool(watch.alerts)
        alerts.show(lambda *_: glance.alert_lines(watch.alerts, one_line_each=len(watch.alerts) > 1), watch.alerts)
        self.query_one("#efficiency", Chart).metric = "mfu" if "mfu" in summary.series else "tflops_per_device"
        self.query_one("#memory", Chart).metric = glance.memory_metric(summary)
        for chart in self.query(Chart):
            is_log = chart.metric in board.log_scaled
            chart.show_plot(*metric_chart(summary, run.detail, chart.metric, board.view, is_log))
        lines, latest = summary.log[-8:], self.query_one("#latest", Drawing)
        latest.is_following = True
        latest.show(lambda *_: Text("\n").join(map(glance.log_line, lines)), lines)
