"""Writes a job's event log, heartbeat and summary."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from maxdeck.engine.errors import first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.runs import events
from maxdeck.engine.runs.backlog import Backlog
from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.liveness import HEARTBEAT_SECONDS
from maxdeck.engine.runs.summary import UNSAVED
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.files import write_atomically

# Segments are smaller in a bucket, where the open one is uploaded repeatedly.
SEGMENT_BYTES = 8 * 2**20
BUCKET_SEGMENT_BYTES = 2**20
SUMMARY_SECONDS = 10
_REPEAT_ALERT_SECONDS = 3600
DISPLACED_SECONDS = 30  # A network file system may be away for a moment.
Watcher = Callable[[Event], None]


class EventLog:
    """Appends a job's events to its run's log.

    An event is in the file when `emit` returns, so a kill loses none that a checkpoint relies on. While the disk is
    full, events wait in memory.

    `watchers` receive each event at once and must be fast. A thread does the rest, off the training loop and also
    during a long compile. It reads the log back as any monitor does, for the `sinks`, the summary and the health rules;
    it writes the heartbeat; and it calls each of `periodic_tasks` four times a second.

    `run` is the folder that the job writes to now. When that changes, each of `move_listeners` is called.
    """

    _file: BinaryIO
    _path: Path
    _sequence: int
    _first_line: bytes

    def __init__(
        self, run: RunFolder, watchers: Sequence[Watcher] = (), sinks: Sequence[Watcher] = (), host: int = 0
    ) -> None:
        self.periodic_tasks: list[Callable[[], None]] = []
        self.run = run
        self.move_listeners: list[Callable[[RunFolder], None]] = []
        self._start_line = b""
        self._segment_bytes = SEGMENT_BYTES if run == run.local else BUCKET_SEGMENT_BYTES
        self._run = run = run.local
        self._watchers = watchers
        self._sinks = list(sinks)
        self._folder = run.events / f"host{host}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._watch = Watch(run).catch_up() if host == 0 else None
        self._attempt = max((segment.attempt for segment in events.segments(self._folder)), default=-1) + 1
        self._backlog = Backlog()
        self._open_segment(0)
        self._displaced_at: float | None = None
        self._is_moved = False
        self._emitted_at = self._summarised_at = time.monotonic()
        self._alerted_at: dict[tuple[str, int | None], float] = {}
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="events", daemon=True)
        self._thread.start()

    def emit(self, kind: str, /, **fields: Any) -> None:
        """Logs an event of this type with the current time, and passes it to the watchers."""
        with self._lock:
            event = {"type": kind, **fields, "time": time.time()}
            if self._watch or kind != "step":  # The steps are the same on every host, so the first logs them.
                line = events.encode(event)
                if kind == "start":
                    self._start_line = line
                self._write(line)
                self._emitted_at = time.monotonic()
        for watcher in self._watchers:
            watcher(event)

    def needs_new_folder(self) -> bool:
        """Returns whether the run's folder has been moved, or gone for a while. It reads no file."""
        displaced_at = self._displaced_at
        return displaced_at is not None and (self._is_moved or time.monotonic() - displaced_at > DISPLACED_SECONDS)

    def moved_folder(self) -> Path | None:
        """Returns where the run's folder was moved to, as the open segment's path shows. None if it was deleted."""
        with self._lock, contextlib.suppress(psutil.Error):
            for found in psutil.Process().open_files():
                path = Path(found.path)
                if found.fd == self._file.fileno() and path.parts[-3:] == self._path.parts[-3:]:
                    return path.parents[2]
        return None

    def move_to(self, run: RunFolder) -> None:
        """Continues in another folder. One that lacks the log gets a copy of the open segment."""
        with self._lock:
            self.run = run
            self._run = run.local
            self._folder = self._run.events / self._folder.name
            self._path = self._folder / self._path.name
            if not self.is_in_place():
                self._copy_open_segment()
            self._displaced_at = None
            if self._watch:
                self._watch.run = self._run
        for follower in self.move_listeners:
            follower(run)

    def _copy_open_segment(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._sequence:
            (self._folder / events.segment_name(self._attempt, 0)).write_bytes(self._start_line)
        with self._file as lost:
            with contextlib.suppress(OSError):  # A network file system drops a deleted file's content.
                self._backlog.prepend(os.pread(lost.fileno(), lost.tell(), 0))
            self._open_segment(self._sequence)
        self._write(b"")

    def close(self) -> None:
        """Stops the thread, passes the last events to the sinks, and writes the final summary."""
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._process_new_events()
            self._process_new_events(is_last=True)  # With the alerts that the first one logged.
        self._file.close()

    def _write(self, line: bytes) -> None:
        was_clear = not self._backlog
        self._backlog.append(line)
        try:
            if was_clear and self._file.tell() > self._segment_bytes and self.is_in_place():
                full = self._file
                self._open_segment(self._sequence + 1)
                full.close()
            self._backlog.drain(self._write_to_segment)
        except OSError as error:
            if self._backlog.is_over_limit:
                raise
            if was_clear:
                notice(f"Cannot write to {self._folder}: {error.strerror}. The job continues, with its log in memory.")

    def _write_to_segment(self, data: bytearray) -> int:
        written = self._file.write(data)
        self._first_line = self._first_line or bytes(data[: min(written, 4096)])
        return written

    def _open_segment(self, sequence: int) -> None:
        path = self._folder / events.segment_name(self._attempt, sequence)
        self._file = path.open("xb+", buffering=0)
        self._path = path
        self._sequence = sequence
        self._first_line = b""

    def is_in_place(self) -> bool:
        """Returns whether the log is at its path. It compares content, since FUSE mounts may change inode numbers."""
        with self._lock:
            path = self._path
            line = self._first_line
        try:
            with path.open("rb") as file:
                is_in_place = file.read(len(line)) == line
        except OSError as error:
            is_in_place = not isinstance(error, FileNotFoundError | NotADirectoryError)
        self._is_moved = not is_in_place and self.moved_folder() is not None
        self._displaced_at = None if is_in_place else self._displaced_at or time.monotonic()
        return is_in_place

    def _run_thread(self) -> None:
        while not self._closing.wait(0.25):
            with contextlib.suppress(OSError):  # Such as a full disk, which `emit` reports.
                for chore in self.periodic_tasks if self.is_in_place() else ():
                    chore()
                if time.monotonic() - self._emitted_at > HEARTBEAT_SECONDS:
                    self.emit("heartbeat")
                self._process_new_events()

    def _process_new_events(self, is_last: bool = False) -> None:
        watch = self._watch
        if watch is None or not self.is_in_place():
            return
        watch.public_run = self.run
        while True:
            news = watch.fetch()
            watch.take(news)
            for sink in tuple(self._sinks):
                self._feed(sink, news.events)
            if not watch.unread_bytes:
                break
        has_read_this_attempt = events.segment_name(self._attempt, 0) in watch.summary.files
        if has_read_this_attempt and not watch.trouble:
            self._log_new_alerts(watch)
        if is_last or time.monotonic() - self._summarised_at > SUMMARY_SECONDS:
            write_atomically(self._run.summary, watch.summary.model_dump_json().encode(), durable=False)
            self._summarised_at = time.monotonic()

    def _feed(self, sink: Watcher, batch: list[Event]) -> None:
        try:
            for event in batch:
                sink(event)
        except Exception as error:  # A sink's failure must never end the run.
            self._sinks.remove(sink)
            name = type(sink).__name__.removesuffix("Sink")
            notice(f"Logging to {name} failed and is switched off; the run continues: {first_line(error)}")

    def _log_new_alerts(self, watch: Watch) -> None:
        for alert in watch.alerts:
            key = (alert.rule, alert.step)
            now = time.monotonic()
            is_new = key not in self._alerted_at
            is_due = is_new or (alert.step is None and now - self._alerted_at[key] > _REPEAT_ALERT_SECONDS)
            if is_due and alert.rule not in ("failed", UNSAVED):  # Those are in the log already.
                self._alerted_at[key] = now
                self.emit("alert", **alert.model_dump())
