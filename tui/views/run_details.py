"""Draws a selected run's log and the chart of its headline metric, for the views that list runs or checkpoints."""

from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.text import one_line
from maxdeck.tui.background import in_background
from maxdeck.tui.run_catalog import ListedRun
from maxdeck.tui.views.view import Panel, text_panel

if TYPE_CHECKING:  # The first frame does not wait for these imports.
    from maxdeck.engine.runs.summary import Summary
    from maxdeck.tui.deck_app import DeckApp


class RunDetails:
    """Holds the summary of the run that was selected last."""

    def __init__(self, app: "DeckApp") -> None:
        self._is_ascii = app.display_options.is_ascii
        self._app = app
        self._path = ""
        self._summary: Summary | None = None

    async def load(self, run: ListedRun) -> None:
        """Reads a run's summary."""
        summary = await in_background(partial(_read_summary, run))
        self._path = run.path
        self._summary = summary

    def with_log(self, run: ListedRun, title: str, facts: RenderableType) -> Panel:
        """Returns a panel of facts, with as much of the end of the run's log as fits below them."""
        log = self._summary.log if self._summary and self._path == run.path else []
        console = self._app.console

        def draw(width: int, height: int) -> RenderableType:
            room = height - len(console.render_lines(facts, console.options.update(width=width, height=None))) - 1
            lines: list[Text] = []
            for entry in reversed(log):
                wrapped = Text(one_line(entry.text), "dim").wrap(console, width)
                if len(lines) + len(wrapped) > room:
                    break
                lines[:0] = wrapped
            return Group(facts, Text(), *lines)

        return Panel(title, draw)

    def chart(self, run: ListedRun, cursor: int | None = None) -> Panel:
        """Returns the chart, with a cursor at a step if one is given."""
        summary = self._summary
        if summary is None or self._path != run.path:
            return text_panel("", Text("Reading...", "dim"))
        from maxdeck.tui.render.axes import View
        from maxdeck.tui.render.curves import fitting_title, metric_chart

        view = View(glyphs="ascii" if self._is_ascii else "braille", cursor=cursor)
        chart = metric_chart(summary, None, summary.headline.name, view, False)
        if cursor is not None:
            return Panel(fitting_title(chart.titles, self._app.size.width // 2 - 6), chart.plot.draw, chart.plot)
        # The table has the latest values. Those of a live run would differ here, since they are read a moment later.
        legend = Text("  o eval", "magenta") if len(chart.plot.lines) > 1 else Text()
        return Panel(chart.titles[-1] + legend, chart.plot.draw, chart.plot)


def _read_summary(run: ListedRun) -> "Summary":
    from maxdeck.engine.runs.watch import Watch
    from maxdeck.tui.dashboard_state import fetch_for_display

    watch = Watch(run.folder)
    watch.take(fetch_for_display(watch))
    while watch.unread_bytes and not watch.trouble:
        watch.take(fetch_for_display(watch))
    return watch.summary
