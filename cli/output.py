"""Results go to stdout; progress, notices and errors go to stderr. Users' text is never read as markup."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from maxdeck.engine.notices import without_tokens
from maxdeck.engine.text import one_line, printable, size, with_finite_numbers

if TYPE_CHECKING:
    from rich.console import Console

_PLAIN_LINE_SECONDS = 10
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
JobArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A .yml file, a template or a run; then keys, which win."),
]
OutputDirectory = Annotated[str, typer.Option("--dir", help="The folder that holds the runs.")]


@cache
def stderr_console() -> "Console":
    from rich.console import Console

    class Patient(Console):
        def on_broken_pipe(self) -> None:
            discard(sys.stderr)

    return Patient(stderr=True, highlight=False, markup=False, emoji=False)


def discard(stream: TextIO) -> None:
    """Its reader has gone, as `head` does. That is no failure, and must not stop a job."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write_line(text: str, stream: TextIO | None = None) -> None:
    try:
        print(text, file=stream or sys.stdout, flush=True)
    except BrokenPipeError:
        discard(stream or sys.stdout)


def tell(label: str, text: str, style: str) -> None:
    text = printable(without_tokens(text))
    with contextlib.suppress(OSError):
        if sys.stderr.isatty():
            from rich.text import Text

            stderr_console().print(Text.assemble((label, style), " ", text), soft_wrap=True)
        else:
            write_line(f"{label} {text}", sys.stderr)


def say(text: object = "") -> None:
    write_line(printable(text))


def print_json(value: Any) -> None:
    """NaN and infinity become null, which every parser reads."""
    write_line(json.dumps(with_finite_numbers(value, lambda _: None)))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], *, keeps_spaces: bool = False) -> None:
    """Aligned columns that are never cut short, so that they also serve `grep` and `awk`."""
    clean = (lambda cell: re.sub(r"\s", " ", printable(cell))) if keeps_spaces else one_line
    lines = [[clean("-" if cell is None else cell) for cell in row] for row in ([header] if header else []) + [*rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        write_line("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner, in a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    with Live(Spinner("line", what), console=stderr_console(), transient=True, redirect_stdout=False):
        yield


@contextlib.contextmanager
def counted(what: str) -> Iterator[Callable[[str, int, int], None]]:
    """For work in stages. Each tells its name, how many of its items are done, and how many it has."""
    from rich import progress

    columns = progress.SpinnerColumn("line"), "{task.description}", progress.BarColumn(24), "{task.fields[count]}"
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "disable": not sys.stderr.isatty()}
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=stderr_console(), **options) as bar:
        task, printed_at = bar.add_task(what, total=None, count=""), time.monotonic()

        def show(stage: str, done: int, total: int) -> None:
            nonlocal printed_at
            if not done:
                bar.reset(task, total=total, description=stage, count="")
            bar.update(task, total=total, completed=done, count=f"{done} of {total}")
            if bar.disable and time.monotonic() - printed_at > _PLAIN_LINE_SECONDS:
                printed_at = time.monotonic()
                write_line(f"{stage}: {done} of {total}", sys.stderr)

        yield show


@contextlib.contextmanager
def metered(what: str, total: int, then: str = "") -> Iterator[Callable[[int], None]]:
    """Progress in bytes: a bar in a terminal, and a line now and then in a pipe. `then` is what follows the last."""
    done, printed_at = 0, time.monotonic()
    if not sys.stderr.isatty():

        def advance(count: int) -> None:
            nonlocal done, printed_at
            done += count
            if time.monotonic() - printed_at > _PLAIN_LINE_SECONDS:
                printed_at = time.monotonic()
                write_line(f"{what}: {size(done)} of {size(total)}", sys.stderr)

        yield advance
        return
    from rich import progress

    columns = (
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    label = (progress.SpinnerColumn("line", finished_text=" "), "{task.description}", progress.BarColumn(24))
    with progress.Progress(*label, *columns, console=stderr_console(), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=total)

        def show(count: int) -> None:
            bar.advance(task, count)
            if bar.finished and then:
                bar.update(task, description=then)

        yield show
