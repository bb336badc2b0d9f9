"""Follows every folder of runs that the deck lists. Each is read on its own, so a slow bucket delays no other."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.index import RunEntry, RunIndex
from maxdeck.engine.runs.recent import forget_folder, full_name, recent_folders, remember_folder
from maxdeck.tui.background import in_background

BUCKET_SECONDS = 6
FOLDERS_SECONDS = 30  # How often it looks for new suites and for newly used folders.
_SLICE_SECONDS = 0.3  # While it reads many runs, the list is redrawn this often.


class ListedRun(NamedTuple):
    """Holds a run's entry, with the index of its folder."""

    index_of_folder: RunIndex
    entry: RunEntry

    @property
    def key(self) -> tuple[str, str]:
        """Returns the location of the run's folder, and the run's name."""
        return self.index_of_folder.location, self.entry.name

    @property
    def path(self) -> str:
        """Returns the run's path as a command takes it: relative, if the run is below the working directory."""
        return f"{short_name(self.index_of_folder.location)}/{self.entry.name}"

    @property
    def folder(self) -> RunFolder:
        """Returns the run's folder."""
        index = self.index_of_folder
        return index.run(self.entry.name) if index.is_remote else RunFolder(Path(self.path))

    def setting(self, key: str) -> Any:
        """Returns the run's value of a config key, or None."""
        return self.index_of_folder.setting(self.entry, key)


def short_name(location: str) -> str:
    """Returns a folder's name relative to the working directory, if it is below that."""
    here = os.getcwd()  # noqa: PTH109 (this runs for each row of a filter)
    if location == here:
        return "."
    relative = location.removeprefix(f"{here}/")
    return f"./{relative}" if relative.startswith(("-", "~")) or "=" in relative.partition("/")[0] else relative


class RunCatalog:
    """Lists the runs of the deck's own folder, of suites, and of recently used folders and buckets."""

    def __init__(self, directory: Path | str, on_change: Callable[[], None]) -> None:
        self.own = RunIndex(full_name(directory))
        self.indexes = {self.own.location: self.own}
        self._on_change = on_change
        self._is_loaded = False
        self._refreshes: dict[str, asyncio.Task[None]] = {}
        self._refreshed_at: dict[str, float] = {}
        self._looked_at = -math.inf
        self._runs: list[ListedRun] = []
        self._runs_of: object = None
        self.starting: set[tuple[str, str]] = set()  # The runs that a task is resuming, by folder and name.

    def runs(self) -> Sequence[ListedRun]:
        """Returns the live runs, in an order that does not change as they train, and then the others, newest first."""
        if not self._is_loaded:  # Here, so that the first frame has the cached runs.
            self._is_loaded = True
            self.own.load()
        versions = [(index, index.version) for index in self.indexes.values()]
        if (versions, self.starting) != self._runs_of:
            self._runs_of = (versions, self.starting.copy())
            runs = (ListedRun(index, entry) for index in self.indexes.values() for entry in index.entries.values())
            self._runs = sorted(map(self._as_shown, runs), key=_rank)
        return self._runs

    def _as_shown(self, run: ListedRun) -> ListedRun:
        """Returns a run as "starting" as soon as it is resumed. Its log says so only once the job is built."""
        is_starting = self.starting and run.key in self.starting and not run.entry.is_live
        return run._replace(entry=replace(run.entry, state="starting")) if is_starting else run

    @property
    def status(self) -> str:
        """Returns what is still being read, or else the first folder that cannot be."""
        indexes = self.indexes.values()
        if unread := sum(index.unread for index in indexes):
            return f"reading {unread:,} more"
        waiting = (f"listing {short_name(index.location)}" for index in indexes if not index.is_listed)
        return next((index.trouble for index in indexes if index.trouble), "") or next(waiting, "")

    async def add(self, location: str) -> RunIndex:
        """Lists another folder, now and at later starts."""
        await in_background(partial(remember_folder, location))
        location = full_name(location)
        index = self.indexes.setdefault(location, RunIndex(location))
        await self.follow()
        return index

    async def finish_starting(self, key: tuple[str, str]) -> None:
        """Shows a run's logged state again, once a refresh that began after its start has read it."""
        location, name = key
        while location in self._refreshes and not self._refreshes[location].done():
            await asyncio.wait([self._refreshes[location]])
        if index := self.indexes.get(location):
            self._refreshes[location] = asyncio.create_task(self._refresh(index, [name]))
            await asyncio.wait([self._refreshes[location]])
        self.starting.discard(key)
        self._on_change()

    def forget(self, location: str) -> None:
        """Stops listing a folder, now and at later starts."""
        forget_folder(location)
        self.indexes.pop(location, None)
        self._on_change()

    async def follow(self, urgent: Collection[ListedRun] = ()) -> None:
        """Starts a refresh of each folder that is due, and does not wait for it. `urgent` runs are checked first."""
        self.runs()
        if time.monotonic() - self._looked_at > FOLDERS_SECONDS:
            self._looked_at = time.monotonic()
            for location in await in_background(_other_folders):
                self.indexes.setdefault(location, RunIndex(location))
        for location, index in self.indexes.items():
            is_running = location in self._refreshes and not self._refreshes[location].done()
            waited = time.monotonic() - self._refreshed_at.get(location, -math.inf)
            if not is_running and (waited > BUCKET_SECONDS or not index.is_remote):
                names = [run.entry.name for run in urgent if run.index_of_folder is index]
                self._refreshes[location] = asyncio.create_task(self._refresh(index, names))

    async def _refresh(self, index: RunIndex, urgent: Collection[str]) -> None:
        if index is not self.own and not index.is_listed:
            await in_background(index.load)
            self._on_change()
        work = index.refresh(urgent)
        is_done = False
        while not is_done:
            before = (index.version, index.unread, index.trouble, index.is_listed)
            is_done = await in_background(partial(_advance, work))
            if before != (index.version, index.unread, index.trouble, index.is_listed):
                self._on_change()
        self._refreshed_at[index.location] = time.monotonic()


def _rank(run: ListedRun) -> tuple[bool, float]:
    entry = run.entry
    return not entry.is_live, -((entry.began if entry.is_live else entry.updated) or 0)


def _advance(work: Iterator[None]) -> bool:
    """Does a slice of the work, and returns whether that was all of it."""
    deadline = time.monotonic() + _SLICE_SECONDS
    return all(time.monotonic() < deadline for _ in work)


def _other_folders() -> list[str]:
    """Returns the recent folders, and those in which the suites of this working directory keep their runs."""
    from maxdeck.engine.suite.results import HOME, RESULTS_FILE, read_results  # It is slow to import.

    found = recent_folders()
    for path in HOME.glob(f"*/*/{RESULTS_FILE}"):
        with suppress(InputError):
            trained = (job.output for job in read_results(path.parent).jobs if job.state != "waiting")
            found += {full_name(output.rpartition("/")[0]) for output in trained if "://" in output}
            found.append(full_name(path.parent / "runs"))
    return found
