"""The job's side of the event log."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from maxdeck.engine.runs import events
from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.summary import HEARTBEAT_SECONDS, fold, read_summary
from maxdeck.engine.storage.files import write_atomically

SEGMENT_BYTES = 8 * 2**20
Watcher = Callable[[Event], None]


class EventLog:
    """An event is in the file when `emit` returns, so a kill loses none that a checkpoint relies on.

    `watchers` hear each event at once and must be quick. `sinks`, the summary and the heartbeat are served by
    a thread, off the training loop, and through a long compile.
    """

    def __init__(self, run: RunFolder, watchers: Sequence[Watcher] = (), sinks: Sequence[Watcher] = ()) -> None:
        self._run, self._watchers, self._sinks = run, watchers, sinks
        self._folder = run.events / events.MAIN_WRITER
        self._folder.mkdir(parents=True, exist_ok=True)
        self._attempt = max((attempt for attempt, _, _ in events.segments(run.events)), default=-1) + 1
        self._sequence = 0
        self._file = self._open_segment()
        self._summary = read_summary(run)
        self._unserved: list[Event] = []
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_serving, name="events", daemon=True)
        self._thread.start()

    def emit(self, kind: str, /, **fields: Any) -> None:
        event = {"type": kind, **fields, "time": time.time()}
        with self._lock:
            if self._file.tell() > SEGMENT_BYTES:
                self._file.close()
                self._sequence += 1
                self._file = self._open_segment()
            self._file.write(events.encode(event))
            fold(self._summary, event)
            self._unserved.append(event)
        for watcher in self._watchers:
            watcher(event)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._serve()
        self._file.close()

    def _open_segment(self) -> Any:
        return (self._folder / events.segment_name(self._attempt, self._sequence)).open("xb", buffering=0)

    def _keep_serving(self) -> None:
        while not self._closing.wait(0.5):
            with contextlib.suppress(OSError):  # The loop meets a full disk too, and reports it.
                if time.time() - (self._summary.get("updated") or 0) > HEARTBEAT_SECONDS:
                    self.emit("heartbeat")
                self._serve()

    def _serve(self) -> None:
        with self._lock:
            unserved, self._unserved = self._unserved, []
            summary = events.encode(self._summary)
        if unserved:
            write_atomically(self._run.summary, summary, durable=False)
        for event in unserved:
            for sink in self._sinks:
                sink(event)
