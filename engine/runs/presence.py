"""Empty files in a run's folder, by which hosts see each other before they are connected."""

import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from maxdeck.engine.storage.buckets import entries, failures_as_bad_input, in_bucket, remove
from maxdeck.engine.storage.staging import write_file

FRESH_SECONDS = 30
SYNC_SECONDS = 5  # A network file system may show a new file late.
_WAITING = re.compile(r"\.host([0-9]+)-at-([0-9]+)")


@contextlib.contextmanager
def _mark(path: Path) -> Iterator[str]:
    with failures_as_bad_input(path.parent, "write to"):
        write_file(path, [b""])
    try:
        yield path.name
    finally:
        with contextlib.suppress(OSError):
            remove(path)
            if not in_bucket(path):
                path.parent.rmdir()  # If it holds nothing else.


@contextlib.contextmanager
def waiting(folder: Path, host: int, hosts: int) -> Iterator[Callable[[], list[int]]]:
    """Yields a function that lists the hosts that are not waiting. A mark has a date, since a kill leaves it behind."""
    with contextlib.ExitStack() as marks:

        def absent() -> list[int]:
            marks.close()
            now = int(time.time())
            with contextlib.suppress(Exception):  # The check of the folder reports this, once the hosts have met.
                marks.enter_context(_mark(folder / f".host{host}-at-{now}"))
            found = filter(None, map(_WAITING.fullmatch, entries(folder)))
            return sorted({*range(hosts)} - {host} - {int(x[1]) for x in found if now - int(x[2]) < FRESH_SECONDS})

        absent()
        yield absent


def proof(folder: Path) -> contextlib.AbstractContextManager[str]:
    return _mark(folder / f".shared-{uuid.uuid4().hex}")


def appears(folder: Path, name: str) -> bool:
    deadline = time.monotonic() + SYNC_SECONDS
    while not (is_there := (folder / name).exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return is_there
