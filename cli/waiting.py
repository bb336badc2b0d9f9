"""What a command shows while it works: redrawn in place in a terminal, and a line now and then in a pipe."""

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


def _now_and_then() -> Callable[[str], None]:
    """Prints a line, unless it has lately printed one."""
    printed_at = time.monotonic()

    def tell(line: str) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at > _PLAIN_LINE_SECONDS:
            printed_at = time.monotonic()
            write_line(line, sys.stderr)

    return tell


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner. A pipe is told nothing."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    with Live(Spinner("line", what), console=stderr_console(), transient=True, redirect_stdout=False):
        yield


@contextlib.contextmanager
def phases(first: str = "starting the compiler") -> Iterator[Callable[[str], None]]:
    """With a clock. A pipe is told of each."""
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
    """For work in stages. Each tells its name, how many of its items are done, and how many it has."""
    if not sys.stderr.isatty():
        tell = _now_and_then()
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
    """In bytes. `then` is what follows the last."""
    if not sys.stderr.isatty():
        done = 0
        tell = _now_and_then()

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
