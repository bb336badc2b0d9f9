"""The tabs that are one drawing each."""

import time
from abc import abstractmethod

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.containers import Horizontal

from maxdeck.tui.board import Followed
from maxdeck.tui.chart import Chart
from maxdeck.tui.draw import reports
from maxdeck.tui.draw.chips import device_grid
from maxdeck.tui.draw.curves import metric_chart
from maxdeck.tui.drawing import Page
from maxdeck.tui.panes.pane import FILTER_KEYS, Filter, Pane


class PagePane(Pane):
    CHARTS: tuple[str, ...] = ()  # Below the page, on a screen with room for them.

    def compose(self) -> ComposeResult:
        yield Page(classes="main")
        if self.CHARTS:
            yield Horizontal(*(Chart(metric, disabled=True) for metric in self.CHARTS), classes="roomy")

    def draw(self) -> None:
        run = self.board.current
        self.query_one(Page).show(lambda width, height: self.page(run, width, height), self.key())
        for chart in self.query(Chart):
            chart.display = chart.metric in run.watch.summary.series
            chart.show_plot(*metric_chart(run.watch.summary, run.detail, chart.metric, self.board.view, log_y=False))

    def key(self) -> object:
        """For a page that is slow to draw: all that it depends on."""
        return None

    @abstractmethod
    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        """What the tab shows of a run, in this much room."""


class Devices(PagePane):
    TITLE = "Devices"
    CHARTS = ("chips/memory", "chips/utilization", "host/memory", "host/cpu")

    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        return device_grid(run.watch.situation(), width, height)


class Time(PagePane):
    TITLE = "Time"
    CHARTS = ("step_seconds", "data_seconds")

    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        return reports.time_report(run.watch.summary.ledger, run.watch.summary.attempts, width)


class Config(PagePane):
    TITLE = "Config"
    needs = "settings"
    BINDINGS = FILTER_KEYS

    def compose(self) -> ComposeResult:
        yield Filter("key or value")
        yield from super().compose()

    def key(self) -> object:
        return self.board.current.settings, self.query_text

    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        from maxdeck.engine.config.show import defaults  # Slow, and only this tab needs it.

        return reports.settings_report(run.settings, defaults(), self.query_text)


class Checkpoints(PagePane):
    TITLE = "Checkpoints"
    needs = "checkpoints"

    def key(self) -> object:
        run = self.board.current
        return run.watch, run.checkpoints, run.watch.summary.saves, time.time() // 30

    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        return reports.checkpoint_report(run.watch.summary, run.checkpoints, str(run.watch.run.checkpoints))


class Health(PagePane):
    TITLE = "Health"

    def page(self, run: Followed, width: int, height: int) -> RenderableType:
        return reports.health_report(run.watch)
