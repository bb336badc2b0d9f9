"""Results go to stdout; progress, notices and errors go to stderr. Users' text is never read as markup."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.engine.notices import without_tokens
from maxdeck.tui.text import printable

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
JobArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A .yml file or a template's name, then overrides."),
]
OutputDirectory = Annotated[str, typer.Option("--dir", help="The folder that holds the runs.")]


@cache
def stderr_console() -> "Console":
    from rich.console import Console

    class Patient(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True  # Rich would exit, in the middle of a job.

    return Patient(stderr=True, highlight=False, markup=False, emoji=False)


def tell(label: str, text: str, style: str) -> None:
    text = printable(without_tokens(text))
    with contextlib.suppress(OSError):
        if sys.stderr.isatty():
            from rich.text import Text

            stderr_console().print(Text.assemble((label, style), " ", text), soft_wrap=True)
        else:
            print(label, text, file=sys.stderr, flush=True)


def say(text: object = "") -> None:
    print(printable(text))


def print_json(value: Any) -> None:
    """NaN and infinity become null, which every parser reads."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: finite(inner) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut short, so that they also serve `grep` and `awk`."""
    lines = [[" ".join(printable("-" if cell is None else cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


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
