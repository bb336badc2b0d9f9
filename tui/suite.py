"""Shows a suite's jobs as a live table in a terminal, or as one line per change of state in a pipe."""

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from maxdeck.engine.suite.results import JobOutcome, SuiteResults
from maxdeck.engine.text import duration, one_line
from maxdeck.tui.live import LiveOrPlain

_STYLES = {"passed": "green", "failed": "bold red", "timed out": "bold red", "running": "cyan", "waiting": "dim"}


def cells(job: JobOutcome) -> tuple[str, str, str, str]:
    """Returns a job's table row: its name, state, duration, and failure reason or progress."""
    return job.name, job.state, duration(job.seconds) if job.seconds else "", one_line(job.reason or job.progress)


class SuiteTable(LiveOrPlain):
    """Shows a suite's progress. Enter it as a context manager, and call it with a job whenever that changes."""

    def __init__(self, console: Console, results: SuiteResults) -> None:
        self._results = results
        self._printed = set[tuple[str, str]]()
        super().__init__(console, self._render)

    def __call__(self, job: JobOutcome) -> None:
        if not self._is_live and (job.name, job.state) not in self._printed:
            self._printed.add((job.name, job.state))
            self._print("  ".join(filter(None, cells(job))))

    def _render(self) -> RenderableType:
        jobs = self._results.jobs
        height = max(1, self._console.height - 3)
        current = next((n for n, job in enumerate(jobs) if job.state in ("running", "waiting")), len(jobs))
        first = max(0, min(current - height // 2, len(jobs) - height))
        table = Table(box=None, show_header=False, pad_edge=False, expand=True)
        for ratio in (None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio)
        for name, state, time, news in map(cells, jobs[first : first + height]):
            table.add_row(Text(name), Text(state, _STYLES.get(state, "yellow")), Text(time), Text(news))
        table.caption = Text(self._results.tally())
        table.caption_justify = "left"
        return table
