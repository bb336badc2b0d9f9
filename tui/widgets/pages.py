"""Defines the tabs that are one page each: Devices, Time, Config, Checkpoints and Health."""

import time
from abc import abstractmethod

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.containers import Horizontal

from maxdeck.tui.dashboard_state import FollowedRun
from maxdeck.tui.render import reports
from maxdeck.tui.render.curves import metric_chart
from maxdeck.tui.render.devices import device_grid
from maxdeck.tui.widgets.chart import Chart
from maxdeck.tui.widgets.drawing import Page
from maxdeck.tui.widgets.pane import FILTER_KEYS, Filter, Pane


class PagePane(Pane):
    """Shows one scrolling page about the current run, and optional charts below it."""

    CHARTS: tuple[str, ...] = ()  # Below the page, if the screen is large enough.

    def compose(self) -> ComposeResult:
        """Yields the page and the row of charts."""
        yield Page(classes="main")
        if self.CHARTS:
            yield Horizontal(*(Chart(metric, disabled=True) for metric in self.CHARTS), classes="roomy")

    def draw(self) -> None:
        """Redraws the page, and the charts whose metrics the run has logged."""
        run = self.state.current
        self.query_one(Page).show(lambda width, height: self.page(run, width, height), self.key())
        for chart in self.query(Chart):
            chart.display = chart.metric in run.watch.summary.series
            chart.show_plot(*metric_chart(run.watch.summary, run.detail, chart.metric, self.state.view, log_y=False))

    def key(self) -> object:
        """Returns all that a slow page depends on, so that it is redrawn only on a change. None always redraws."""
        return None

    @abstractmethod
    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the tab's page for a run, at this width and height."""


class Devices(PagePane):
    """Shows the memory and utilization of hosts and chips."""

    TITLE = "Devices"
    CHARTS = ("chips/memory", "chips/utilization", "host/memory", "host/cpu")

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the grid of hosts and chips."""
        return device_grid(run.watch.situation(), width, height)


class Time(PagePane):
    """Shows the goodput, and the time per step."""

    TITLE = "Time"
    CHARTS = ("step_seconds", "data_seconds")

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the breakdown of wall-clock time."""
        return reports.time_report(run.watch.summary.ledger, run.watch.summary.attempts, width)


class ConfigPane(PagePane):
    """Shows the run's config, with a filter."""

    TITLE = "Config"
    needs = "settings"
    BINDINGS = FILTER_KEYS

    def compose(self) -> ComposeResult:
        """Yields the filter and the page."""
        yield Filter("key or value")
        yield from super().compose()

    def key(self) -> object:
        """Returns the config and the filter text."""
        return self.state.current.settings, self.query_text

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the keys that match the filter."""
        from maxdeck.engine.config.show import defaults  # Slow, and only this tab needs it.

        return reports.settings_report(run.settings, defaults(), self.query_text)


class Checkpoints(PagePane):
    """Lists the run's checkpoints."""

    TITLE = "Checkpoints"
    needs = "checkpoints"

    def key(self) -> object:
        """Returns the run's checkpoints, and a value that changes every 30 s to keep their ages current."""
        run = self.state.current
        return run.watch, run.checkpoints, run.watch.summary.saves, time.time() // 30

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the table of checkpoints."""
        return reports.checkpoint_report(run.watch.summary, run.checkpoints, str(run.watch.run.checkpoints))


class Health(PagePane):
    """Shows the alerts, and the rules that raise them."""

    TITLE = "Health"

    def page(self, run: FollowedRun, width: int, height: int) -> RenderableType:
        """Renders the alerts and the table of rules."""
        return reports.health_report(run.watch)
