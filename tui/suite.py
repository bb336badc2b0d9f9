"""A suite's jobs as a live table in a terminal, or as a line each in a pipe."""

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from maxdeck.engine.text import duration, one_line
from maxdeck.engine.tools.suite.results import Outcome, Results
from maxdeck.tui.live import LiveOrPlain

_STYLES = {"passed": "green", "failed": "bold red", "timed out": "bold red", "running": "cyan", "waiting": "dim"}


def cells(job: Outcome) -> tuple[str, str, str, str]:
    return job.name, job.state, duration(job.seconds) if job.seconds else "", one_line(job.reason or job.progress)


class SuiteTable(LiveOrPlain):
    """Use as a context manager, and call it with a job whenever that changes."""

    def __init__(self, console: Console, results: Results) -> None:
        self._results = results
        self._told = set[tuple[str, str]]()
        super().__init__(console, self._render)

    def __call__(self, job: Outcome) -> None:
        if not self._is_live and (job.name, job.state) not in self._told:
            self._told.add((job.name, job.state))
            self._print("  ".join(filter(None, cells(job))))

    def _render(self) -> RenderableType:
        jobs = self._results.jobs
        room = max(1, self._console.height - 3)
        current = next((n for n, job in enumerate(jobs) if job.state in ("running", "waiting")), len(jobs))
        first = max(0, min(current - room // 2, len(jobs) - room))
        table = Table(box=None, show_header=False, pad_edge=False, expand=True)
        for ratio in (None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio)
        for name, state, time, news in map(cells, jobs[first : first + room]):
            table.add_row(Text(name), Text(state, _STYLES.get(state, "yellow")), Text(time), Text(news))
        table.caption = Text(self._results.tally())
        table.caption_justify = "left"
        return table
