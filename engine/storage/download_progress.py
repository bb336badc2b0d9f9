"""Reports the progress of hub downloads. The hub client's own bars would corrupt a live display in the terminal."""

import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from maxdeck.engine.notices import notice

MIN_SHOWN_BYTES = 2**23
NOTICE_SECONDS = 10
Show = Callable[[str, int, int], None]  # What is going on, how much of it is done, and how much there is.


@contextmanager
def _in_notices(_: str) -> Iterator[Show]:
    shown_at = -float("inf")

    def show(what: str, done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > NOTICE_SECONDS:
            shown_at = time.monotonic()
            notice(f"{what}: {done:,} of {total:,}.")

    yield show


display: Callable[[str], AbstractContextManager[Show]] = _in_notices  # A program with a terminal puts a bar here.


@contextmanager
def byte_progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes that is done. Nothing is shown for a small total."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if show:
            show(label, done // 10**6, total // 10**6)

    label = f"{what}, in MB"
    with display(label) if total >= MIN_SHOWN_BYTES else nullcontext() as show:
        yield advance


@contextmanager
def progress_of(name: str) -> Iterator[Any]:
    """Yields a `tqdm_class` for the hub's client. Nothing is shown for small or cached files."""
    from tqdm import tqdm

    what = f"Downloading {name}, in MB"
    lock = threading.Lock()
    bars = list[Any]()
    shown = list[Show]()

    class HiddenBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False, "gui": False})
            if self.unit == "B":
                bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            done, total = (int(max((getattr(bar, x) or 0 for bar in bars), default=0)) for x in ("n", "total"))
            with lock:
                if total >= MIN_SHOWN_BYTES and bars:
                    shown[:] = shown or [stack.enter_context(display(what))]
                    shown[0](what, min(done, total) // 10**6, total // 10**6)

    with ExitStack() as stack:
        try:
            yield HiddenBar
        finally:
            with lock:
                bars.clear()  # The client leaves some open, and they draw once more when they are collected.
