"""Follows a run: its stored summary, then whatever the log has gained. It writes nothing and takes no lock."""

import math
import re
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from maxdeck.engine.runs import alert_commands, health, liveness
from maxdeck.engine.runs.events import MAIN_WRITER, MAX_LINE_BYTES, Event, Segment, as_segments, decode, segments
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.records import Alert, HostSample
from maxdeck.engine.runs.scores import by_step, read_scores
from maxdeck.engine.runs.summary import LogFileProgress, Summary
from maxdeck.engine.storage.buckets import failures_as_os_errors, file_sizes, in_bucket, read_range

HOSTS_SECONDS = 4
_HOST_TAIL_BYTES = 2**14
_MAX_PARALLEL_READS = 32
_ENDING_BYTES = 16


class EventChunk(NamedTuple):
    """Holds the events read from one log file up to the offset `end`, with a checksum of the last bytes."""

    file: str
    end: int
    ending: int
    events: list[Event | None]


@dataclass
class WatchUpdate:
    """Holds the result of one poll of the run's folder."""

    summary: Summary | None = None  # If set, it replaces the watcher's summary.
    chunks: list[EventChunk] = field(default_factory=list)
    hosts: dict[int, HostSample] | None = None
    scores: dict[str, Event | None] = field(default_factory=dict)
    unread_bytes: int = 0
    trouble: str | None = None

    @property
    def events(self) -> list[Event]:
        """Returns the undamaged events of all chunks, in order."""
        return [event for chunk in self.chunks for event in chunk.events if event]


class Watch:
    """Follows one run. `fetch` does all the I/O and may run in a thread; `take` then applies its result."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.public_run: RunFolder | None = None  # The run that alerts' commands name, if `run` is only its spool.
        self.summary = Summary()
        self.state = "reading"
        self.alerts: list[Alert] = []
        self.trouble: str | None = None  # Why the folder cannot be read now.
        self.unread_bytes = 0
        self._is_loaded = self._seemed_dead = False
        self._other_hosts: dict[int, HostSample] = {}
        self._host_files: dict[int, Segment] = {}
        self._scores: dict[str, Event | None] = {}
        self._hosts_read_at = self._scores_read_at = -math.inf

    @property
    def hosts(self) -> dict[int, HostSample]:
        """Returns the latest resource sample of each host in the current attempt."""
        facts = self.summary.facts
        began = facts.process.started if facts.process and self.summary.attempts > 1 else 0  # Of this attempt.
        others = {n: host for n, host in self._other_hosts.items() if n < facts.hosts and host.time > began}
        return ({0: self.summary.host} if self.summary.host else {}) | others

    @property
    def is_live(self) -> bool:
        """Returns whether the run's job is known to be running."""
        return self.state not in (*liveness.ENDED_STATES, "reading", "gone", "unreachable")

    @property
    def is_behind(self) -> bool:
        """Returns whether to fetch again at once: the log has more, or a crash needs confirming."""
        return not self.trouble and (self.unread_bytes > 0 or (self._seemed_dead and self.state != "crashed"))

    def situation(self) -> health.RunSnapshot:
        """Returns the input of the health rules, as of now."""
        is_in_bucket = in_bucket((self.public_run or self.run).path)
        return health.RunSnapshot(self.summary, self.hosts, self.state, time.time(), is_in_bucket)

    def with_command(self, alert: Alert) -> Alert:
        """Returns an alert with the shell command that helps with it in this run, if there is one."""
        has_died = self.state in ("failed", "crashed")
        return alert_commands.with_command(alert, self.public_run or self.run, self.summary.facts, has_died)

    def catch_up(self) -> "Watch":
        """Reads to the end of the log, and returns this watcher."""
        self.take(self.fetch())
        while self.is_behind:
            self.take(self.fetch())
        return self

    def fetch(self) -> WatchUpdate:
        """Reads what is new without changing what is shown. A failure is returned as `trouble`."""
        try:
            listed = segments(self.run.events / MAIN_WRITER)
            if not listed:
                with failures_as_os_errors(self.run.path):
                    return WatchUpdate(
                        trouble=None if self.summary.updated is None and self.run.events.is_dir() else "gone"
                    )
            news = WatchUpdate(
                None if self._is_loaded and self._matches_log(self.summary, listed) else self._stored_summary(listed)
            )
            summary = news.summary or self.summary
            self._read_more(summary, listed, news)
            may_have_hosts = summary.facts.hosts > 1 or not summary.attempts
            if may_have_hosts and time.monotonic() - self._hosts_read_at > HOSTS_SECONDS:
                news.hosts = self._read_hosts()
                self._hosts_read_at = time.monotonic()
            if news.summary or time.monotonic() - self._scores_read_at > HOSTS_SECONDS:
                known = () if news.summary else self._scores
                news.scores = read_scores(self.run, known)
                self._scores_read_at = time.monotonic()
            return news
        except OSError as error:
            return WatchUpdate(trouble=error.strerror or str(error))

    def take(self, news: WatchUpdate) -> bool:
        """Applies the result of `fetch`, and returns whether anything has changed."""
        before = (self.state, self.alerts, self.trouble)
        if news.summary:
            self.summary = news.summary
            self._is_loaded = True
            self._scores = {}
        for name, end, ending, events in news.chunks:
            covered = self.summary.files.setdefault(name, LogFileProgress())
            covered.bytes = end
            covered.ending = ending
            for event in events:
                self.summary.fold(event)
            if steps := [event["step"] for event in events if event and event["type"] in ("start", "step", "eval")]:
                covered.steps = (min([*steps, *(covered.steps or ())]), max([*steps, *(covered.steps or ())]))
        self._other_hosts |= news.hosts or {}
        self._scores |= news.scores
        if self._scores and (news.scores or news.chunks):
            self.summary.show_scores(by_step(self._scores.values()))
        self.unread_bytes = news.unread_bytes
        self.trouble = news.trouble
        self._update_state()
        has_news = news.summary or news.chunks or news.hosts or news.scores
        return bool(has_news) or before != (self.state, self.alerts, self.trouble)

    def _update_state(self) -> None:
        if self.trouble == "gone":
            self._is_loaded = False  # What takes its place may be another run.
            advice = "It was moved or deleted. What was read before is still shown."
            self.state = "gone"
            self.alerts = [Alert(rule="gone", level="error", text="The run's folder has gone.", advice=advice)]
        elif self.trouble:
            text = f"The run's folder cannot be read: {self.trouble}"
            advice = "Reading will be retried."
            self.state = "unreachable"
            self.alerts = [Alert(rule="unreachable", level="error", text=text, advice=advice)]
        elif self.unread_bytes:
            self.state = "reading"
            self.alerts = []
        else:
            state = liveness.true_state(self.summary, time.time())
            # A job may end, and say so, just after its log was read. So a crash is confirmed by a second poll.
            is_unconfirmed = state == "crashed" and not self._seemed_dead
            self._seemed_dead = state == "crashed"
            if not is_unconfirmed:
                self.state = state
                self.alerts = [*map(self.with_command, health.alerts(self.situation()))]

    def _matches_log(self, summary: Summary, listed: list[Segment]) -> bool:
        """Returns whether the summary was made from this log, and not from another run's or a longer copy."""
        if (newest := next(reversed(summary.files), None)) is None:
            return True
        covered = summary.files[newest]
        file = next((file for file in listed if file.name == newest), None)
        if file is None or file.size <= covered.bytes:
            return file is not None and file.size == covered.bytes
        return self._ending(file, covered.bytes) == covered.ending

    def _ending(self, file: Segment, end: int) -> int:
        return zlib.crc32(read_range(self.run.events / MAIN_WRITER / file.name, max(0, end - _ENDING_BYTES), end))

    def _stored_summary(self, listed: list[Segment]) -> Summary:
        with suppress(FileNotFoundError, IsADirectoryError), failures_as_os_errors(self.run.path):
            stored = self.run.summary.read_bytes()
            with suppress(ValueError):
                summary = Summary.model_validate_json(stored)
                if self._matches_log(summary, listed):
                    return summary
        return Summary()

    def _read_more(self, summary: Summary, listed: list[Segment], news: WatchUpdate) -> None:
        """Reads about one more MiB of the log, so that a display stays responsive while it catches up."""
        budget = MAX_LINE_BYTES
        for segment in listed:
            start = summary.files[segment.name].bytes if segment.name in summary.files else 0
            if start >= segment.size:
                continue
            if budget <= 0:
                news.unread_bytes += segment.size - start
                continue
            end = min(segment.size, start + MAX_LINE_BYTES)
            data = read_range(self.run.events / MAIN_WRITER / segment.name, start, end)
            is_finished = end == segment.size and segment != listed[-1]
            if not is_finished and (b"\n" in data or len(data) < MAX_LINE_BYTES):
                data = data[: data.rfind(b"\n") + 1]  # The rest is still being written, or is in the next piece.
            if data:
                ending = (
                    self._ending(segment, start + len(data))
                    if len(data) < _ENDING_BYTES
                    else zlib.crc32(data[-_ENDING_BYTES:])
                )
                news.chunks.append(
                    EventChunk(segment.name, start + len(data), ending, list(map(decode, data.splitlines())))
                )
            budget -= end - start
            news.unread_bytes += segment.size - end if data else 0

    def _read_hosts(self) -> dict[int, HostSample]:
        """Returns the latest resource sample of each other host whose log has grown."""
        sizes: dict[int, dict[str, int]] = {}
        for name, size in file_sizes(self.run.events).items():
            if match := re.fullmatch(r"host([1-9][0-9]*)/(.+)", name):
                sizes.setdefault(int(match[1]), {})[match[2]] = size
        found = {number: as_segments(sizes[number]) for number in sorted(sizes)}
        grown = {n: files[-1] for n, files in found.items() if files and files[-1] != self._host_files.get(n)}

        def latest(number: int) -> HostSample | None:
            path = self.run.events / f"host{number}" / grown[number].name
            size = grown[number].size
            for line in reversed(read_range(path, max(0, size - _HOST_TAIL_BYTES), size).splitlines()):
                event = decode(line)
                if event and event["type"] == "devices":
                    with suppress(ValueError):
                        return HostSample(**event)
            return None

        if in_bucket(self.run.path):
            with ThreadPoolExecutor(_MAX_PARALLEL_READS) as threads:
                hosts = list(threads.map(latest, grown))
        else:
            hosts = list(map(latest, grown))
        self._host_files |= grown
        return {number: host for number, host in zip(grown, hosts, strict=True) if host}


def read_summary(run: RunFolder) -> Summary:
    """Returns a run's summary, brought up to the end of its log."""
    return Watch(run).catch_up().summary
