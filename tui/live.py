"""Defines the base of displays that are redrawn in place in a terminal, and printed as plain lines in a pipe."""

import contextlib
from collections.abc import Callable
from typing import Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from maxdeck.engine.text import printable


class LiveOrPlain:
    """Shows a Rich live display while it is entered, if the console is a capable terminal."""

    def __init__(self, console: Console, render: Callable[[], RenderableType]) -> None:
        self._console = console
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        self._live = Live(console=console, get_renderable=render, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError):  # A lost terminal must not stop the save that follows it.
            self._console.print(Text(printable(text)), soft_wrap=True)
