"""Holds the dashboard's state: the runs that it follows and the chart view. Files are read in background threads."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.profiles.stored import ListedProfile, read_profiles
from maxdeck.engine.runs import folder
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.rollouts import stored_steps
from maxdeck.engine.runs.step_range import StepRange, read_step_range
from maxdeck.engine.runs.watch import Watch, WatchUpdate
from maxdeck.engine.storage.buckets import in_bucket
from maxdeck.tui.background import in_background
from maxdeck.tui.pins import read_pins
from maxdeck.tui.render.axes import View
from maxdeck.tui.terminal import DisplayOptions

DISK_SECONDS = 0.4
BUCKET_SECONDS = 3.0
HOLDINGS_SECONDS = 2.0
_STEPS_AROUND_ALERT = 100


def fetch_for_display(watch: Watch) -> WatchUpdate:
    """Fetches a run's new events, and reports an unreadable run as a problem instead of raising."""
    try:
        return watch.fetch()
    except InputError as error:  # A run from a newer maxdeck must not take the others down with it.
        return WatchUpdate(trouble=str(error))


@dataclass
class FollowedRun:
    """Holds what has been read of one run, and when it was read."""

    watch: Watch
    detail: StepRange | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    checkpoints: tuple[str, ...] = ()
    output: tuple[str, ...] = ()
    profiles: tuple[ListedProfile, ...] = ()
    rollouts: tuple[int, ...] = ()  # The steps of the stored batches.
    has_read: set[str] = field(default_factory=set)  # Which of the five fields above.
    polled_at: float = -math.inf
    listed_at: float = -math.inf
    settings_of: object = None  # The attempt that `settings` was read for.
    detail_of: object = None  # The window that `detail` was read for.

    async def read_events(self) -> bool:
        """Reads the run's new events. Returns whether anything changed."""
        news = await in_background(partial(fetch_for_display, self.watch))
        self.polled_at = time.monotonic()
        if news.summary:
            self.detail = self.detail_of = None
        if self.detail:
            self.detail.fold(news.events)
        return self.watch.take(news)

    async def read_files(self, wanted: str) -> bool:
        """Reads the files that the current tab needs, by their name in `has_read`. Returns whether they changed."""
        run = self.watch.run
        summary = self.watch.summary
        before = (self.settings, self.checkpoints, self.output, self.profiles, self.rollouts)
        attempt = (summary.began, summary.attempts, len(summary.changes))
        if wanted == "settings" and self.settings_of != attempt:
            self.settings = await in_background(partial(folder.read_settings, run))
            self.settings_of = attempt if self.settings else None
        elif wanted == "checkpoints":
            self.checkpoints = await in_background(partial(folder.read_checkpoints, run))
        elif wanted == "output":
            self.output = await in_background(partial(folder.read_output, run))
        elif wanted == "profiles":
            self.profiles = await in_background(partial(read_profiles, run, self.profiles))
        elif wanted == "rollouts":
            self.rollouts = await in_background(partial(stored_steps, run))
        self.listed_at = time.monotonic()
        is_first = wanted not in self.has_read
        self.has_read.add(wanted)
        return is_first or before != (self.settings, self.checkpoints, self.output, self.profiles, self.rollouts)

    async def read_detail(self, view: View, end: int) -> bool:
        """Reads full-resolution metrics for a zoomed window. Returns whether there is something new to draw."""
        summary = self.watch.summary
        (first, last) = view.window(end)
        names = frozenset(name for name, series in summary.series.items() if series.stride > 1)
        # A window that follows the run keeps its detail, until that is twice as long as the window.
        wanted = view.steps and names and (view.steps, names, (last,) if last < end else first // view.steps)
        if wanted == self.detail_of:
            return False
        self.detail_of = wanted
        self.detail = None
        if wanted:
            with contextlib.suppress(OSError):
                stretch = (first, last if last < end else math.inf)
                self.detail = await in_background(partial(read_step_range, self.watch.run, summary, names, *stretch))
        return bool(wanted)


class DashboardState:
    """Holds the followed runs and the view that all tabs share, and polls the runs for changes."""

    def __init__(self, watches: Sequence[Watch], display_options: DisplayOptions) -> None:
        self.runs = [FollowedRun(watch) for watch in watches]
        self.display_options = display_options
        self.current = self.runs[0]
        self.view = View(glyphs="ascii" if display_options.is_ascii else "braille")
        self.log_scaled: set[str] = set()
        self.pinned = read_pins()
        self.is_paused = False
        self._wake = asyncio.Event()

    def add(self, run: RunFolder) -> None:
        """Starts following another run."""
        self.runs.append(FollowedRun(Watch(run)))
        self.poll_now()

    def go_to_step(self, step: int, end: int) -> None:
        """Puts the cursor on a step, and zooms in around it far enough to read single steps."""
        is_long = end > _STEPS_AROUND_ALERT
        last = max(step + _STEPS_AROUND_ALERT // 2, _STEPS_AROUND_ALERT)
        steps = _STEPS_AROUND_ALERT if is_long else None
        self.set_view(replace(self.view, steps=steps, last=last if is_long else None, cursor=step))

    def set_view(self, view: View) -> None:
        """Changes the chart view, and wakes the polling loop to read the new window."""
        if (view.steps, view.last) != (self.view.steps, self.view.last):
            for run in self.runs:
                run.detail = run.detail_of = None  # The summary is shown until the new window is read.
        self.view = view
        self._wake.set()

    def poll_now(self) -> None:
        """Makes every run be read again now, without waiting for its polling interval."""
        for run in self.runs:
            run.listed_at = run.polled_at = -math.inf
        self._wake.set()

    async def update(self, shown: Sequence[FollowedRun], wanted: str, end: int) -> bool:
        """Polls the shown runs that are due. Returns whether there is something new to draw."""
        changes = []
        for run in shown:
            period = BUCKET_SECONDS if in_bucket(run.watch.run.path) else DISK_SECONDS / 2
            if not self.is_paused and (run.watch.is_behind or time.monotonic() - run.polled_at > period):
                changes.append(await run.read_events())
            if run.watch.trouble:
                continue
            if wanted and time.monotonic() - run.listed_at > max(period, HOLDINGS_SECONDS):
                changes.append(await run.read_files(wanted))
            if run.watch.is_behind:
                continue
            view = self.view
            changes.append(await run.read_detail(view, end))
            if (view.steps, view.last) != (self.view.steps, self.view.last):
                run.detail = run.detail_of = None  # The view changed during the read.
        return any(changes)

    async def wait_for_poll(self, shown: Sequence[FollowedRun]) -> None:
        """Waits for the next poll, unless a run still has unread events."""
        if self.is_paused or not any(run.watch.is_behind for run in shown):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), DISK_SECONDS)
        self._wake.clear()
