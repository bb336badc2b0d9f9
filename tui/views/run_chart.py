"""Draws the chart of a selected run's headline metric, for the views that list runs or checkpoints."""

from functools import partial
from typing import TYPE_CHECKING

from rich.text import Text

from maxdeck.tui.background import in_background
from maxdeck.tui.run_catalog import ListedRun
from maxdeck.tui.views.view import Panel, text_panel

if TYPE_CHECKING:  # The first frame does not wait for these imports.
    from maxdeck.engine.runs.summary import Summary
    from maxdeck.tui.deck_app import DeckApp


class RunChart:
    """Holds the curves of the run that was selected last."""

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

    def log(self, run: ListedRun) -> list[str]:
        """Returns the run's log lines, once they have been read."""
        return [line.text for line in self._summary.log] if self._summary and self._path == run.path else []

    def panel(self, run: ListedRun, cursor: int | None = None) -> Panel:
        """Returns the chart, with a cursor at a step if one is given."""
        summary = self._summary
        if summary is None or self._path != run.path:
            return text_panel("", Text("Reading...", "dim"))
        from maxdeck.tui.render.axes import View
        from maxdeck.tui.render.curves import fitting_title, metric_chart

        view = View(glyphs="ascii" if self._is_ascii else "braille", cursor=cursor)
        chart = metric_chart(summary, None, summary.headline.name, view, False)
        return Panel(fitting_title(chart.titles, self._app.size.width // 2 - 6), chart.plot.draw)


def _read_summary(run: ListedRun) -> "Summary":
    from maxdeck.engine.runs.watch import Watch
    from maxdeck.tui.dashboard_state import fetch_for_display

    watch = Watch(run.folder)
    watch.take(fetch_for_display(watch))
    while watch.unread_bytes and not watch.trouble:
        watch.take(fetch_for_display(watch))
    return watch.summary
