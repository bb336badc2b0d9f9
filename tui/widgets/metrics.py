"""Defines the Metrics tab, for any logged scalar, text sample or table, and the Compare tab, for several runs."""

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.fuzzy import FuzzySearch
from textual.widgets import OptionList

from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.text import one_line
from maxdeck.tui.dashboard_state import FollowedRun
from maxdeck.tui.render import curves, reports, status
from maxdeck.tui.render.plot import Line, Plot
from maxdeck.tui.screens.dialogs import ChooseRun
from maxdeck.tui.widgets.chart import Chart, ChartPane
from maxdeck.tui.widgets.drawing import Page
from maxdeck.tui.widgets.pane import FILTER_KEYS, Filter


class Metrics(ChartPane):
    """Lists everything that the run logged, and shows the selected item."""

    TITLE = "Metrics"
    BINDINGS = [
        *FILTER_KEYS,
        Binding("up", "choose(-1)", show=False),  # While the filter has the focus.
        Binding("down", "choose(1)", show=False),
    ]
    _listed: tuple[str, ...] = ()
    _filtered_by = ""

    def compose(self) -> ComposeResult:
        """Yields the filter, the list, and a chart and a page, of which one is shown."""
        yield Filter("metric")
        with Horizontal():
            yield OptionList(classes="main", compact=True)
            with Vertical():
                yield Chart()
                yield Page()

    def names(self) -> list[str]:
        """Returns the names to list: scalars first, then text samples and tables."""
        summary = self.state.current.watch.summary
        texts = [*(f"text: {name}" for name in summary.samples), *(f"table: {name}" for name in summary.tables)]
        return [*sorted(summary.series, key=_order), *texts]

    def draw(self) -> None:
        """Updates the list with the fuzzy filter applied, and draws the selected item."""
        names = self.names()
        query = self.query_text
        options = self.query_one(OptionList)
        if query:
            scores = {name: FuzzySearch().match(query, name)[0] for name in names}
            names = sorted((name for name in names if scores[name]), key=lambda name: -scores[name])
        if tuple(names) != self._listed:
            chosen = self._listed[options.highlighted] if self._listed and options.highlighted is not None else ""
            options.set_options(Text(name) for name in names)
            options.highlighted = names.index(chosen) if chosen in names and query == self._filtered_by else 0
        self._listed = tuple(names)
        self._filtered_by = query
        self.draw_metric(names[options.highlighted or 0] if names else "")

    def draw_metric(self, name: str) -> None:
        """Draws a scalar as a chart, or samples and tables as a page."""
        run = self.state.current
        chart = self.query_one(Chart)
        page = self.query_one(Page)
        summary = run.watch.summary
        (kind, _, label) = name.partition(": ")
        chart.display = name in summary.series
        page.display = name not in summary.series
        if name in summary.series:
            chart.metric = name
            chart.show_plot(
                *curves.metric_chart(summary, run.detail, name, self.state.view, name in self.state.log_scaled)
            )
        elif kind == "text":
            page.show(lambda *_: reports.samples_report(summary.samples[label]))
        elif kind == "table":
            page.show(lambda *_: reports.table_report(summary.tables[label]))
        else:
            page.show(lambda *_: Text("No metric matches." if self.query_text else "Nothing is logged yet.", "dim"))

    def on_option_list_option_highlighted(self) -> None:
        """Draws the newly selected item."""
        self.draw()

    def action_choose(self, direction: int) -> None:
        """Moves the selection down (1) or up (-1)."""
        options = self.query_one(OptionList)
        if direction > 0:
            options.action_cursor_down()
        else:
            options.action_cursor_up()


class Compare(Metrics):
    """Plots one metric for all followed runs, above the config keys in which they differ."""

    TITLE = "Compare"
    BINDINGS = [Binding("a", "add", "add run", tooltip="Add a run from the same folder")]
    needs = "settings"

    @property
    def shown(self) -> list[FollowedRun]:
        """Returns all followed runs."""
        return self.state.runs

    def names(self) -> list[str]:
        """Returns the scalar metrics that any of the runs logged."""
        return sorted(dict.fromkeys(name for run in self.shown for name in run.watch.summary.series), key=_order)

    def draw_metric(self, name: str) -> None:
        """Draws one lettered line per run, and the table of config differences."""
        chart = self.query_one(Chart)
        view = self.state.view
        lines = []
        labels = []
        values = []
        for index, run in enumerate(self.shown):
            colour = curves.COLOURS[index % len(curves.COLOURS)]
            letter = chr(ord("A") + index % 26)
            summary = run.watch.summary
            series = curves.series_of(summary, run.detail, name)
            lines.append(Line(tuple(series.spans), colour, has_extremes=False, marker=letter))
            labels.append(Text(f"{letter} {one_line(run.watch.run.path.name)}", f"not dim bold {colour}"))
            values.append(Text(f"  {letter} {curves.readout(name, series, summary.latest(name), view.cursor)}", colour))
        chart.metric = name
        is_log = name in self.state.log_scaled
        end = curves.last_step([run.watch.summary for run in self.shown])
        title = Text.assemble((name, "bold"), " (log)" if is_log else "", *values)
        chart.show_plot(title, Plot(lines, view, end, log_y=is_log, is_share=status.is_share(name)))
        settings = [run.settings for run in self.shown]
        hint = Text("Press a to add a run to this chart.", "dim")
        self.query_one(Page).show(
            lambda *_: reports.differences_report(labels, settings) if len(settings) > 1 else hint, key=settings
        )

    def action_add(self) -> None:
        """Asks for another run to add to the comparison."""

        def add(run: RunFolder | None) -> None:
            if run:
                self.state.add(run)

        self.app.push_screen(ChooseRun([run.watch.run for run in self.shown]), add)


def _order(name: str) -> tuple[bool, bool]:
    return name not in ("loss", "eval/loss"), "/" in name
