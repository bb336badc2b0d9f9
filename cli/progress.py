"""Shows a command's progress: redrawn in place in a terminal, and as an occasional line in a pipe."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from maxdeck.cli.output import stderr_console, write_line
from maxdeck.engine.text import size

if TYPE_CHECKING:  # Rich is slow to import, and a pipe needs none of it.
    from rich.progress import Progress

_PLAIN_LINE_SECONDS = 10


def _bar(*columns: Any) -> "Progress":
    from rich.progress import Progress, SpinnerColumn

    label = SpinnerColumn("line", finished_text=" "), "{task.description}"
    return Progress(*label, *columns, console=stderr_console(), transient=True, redirect_stdout=False)


def _rate_limited_printer() -> Callable[[str], None]:
    """Returns a function that prints a line, unless it has printed one recently."""
    printed_at = time.monotonic()

    def tell(line: str) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at > _PLAIN_LINE_SECONDS:
            printed_at = time.monotonic()
            write_line(line, sys.stderr)

    return tell


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """Shows a spinner in a terminal, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    with Live(Spinner("line", what), console=stderr_console(), transient=True, redirect_stdout=False):
        yield


@contextlib.contextmanager
def phases(first: str = "starting the compiler") -> Iterator[Callable[[str], None]]:
    """Shows the current phase and the elapsed time. Yields a function that starts the next phase."""
    if not sys.stderr.isatty():
        started = time.monotonic()
        yield lambda phase: write_line(f"[{time.monotonic() - started:.0f}s] {phase}", sys.stderr)
        return
    from rich.progress import TimeElapsedColumn

    with _bar(TimeElapsedColumn()) as bar:
        task = bar.add_task(first)
        yield lambda phase: bar.update(task, description=phase)


@contextlib.contextmanager
def counted(what: str) -> Iterator[Callable[[str, int, int], None]]:
    """Shows a progress bar for work in stages. Yields a function of (stage, items done, total items)."""
    if not sys.stderr.isatty():
        tell = _rate_limited_printer()
        yield lambda stage, done, total: tell(f"{stage}: {done} of {total}")
        return
    from rich.progress import BarColumn, TimeRemainingColumn

    with _bar(BarColumn(24), "{task.fields[count]}", TimeRemainingColumn()) as bar:
        task = bar.add_task(what, total=None, count="")

        def show(stage: str, done: int, total: int) -> None:
            if not done:
                bar.reset(task, total=total, description=stage, count="")
            bar.update(task, total=total, completed=done, count=f"{done} of {total}")

        yield show


@contextlib.contextmanager
def metered(what: str, total: int, then: str = "") -> Iterator[Callable[[int], None]]:
    """Shows a progress bar in bytes. Yields a function that adds bytes. `then` is the label once all are done."""
    if not sys.stderr.isatty():
        done = 0
        tell = _rate_limited_printer()

        def advance(count: int) -> None:
            nonlocal done
            done += count
            tell(f"{what}: {size(done)} of {size(total)}")

        yield advance
        return
    from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

    with _bar(BarColumn(24), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task(what, total=total)

        def show(count: int) -> None:
            bar.advance(task, count)
            if bar.finished and then:
                bar.update(task, description=then)

        yield show
