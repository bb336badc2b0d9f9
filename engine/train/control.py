"""What is asked of a running job, by commands and by signals. Every host acts on it at the same step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import FrameType

from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import Mirror
from maxdeck.engine.runs.control import Inbox, Request
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.profiler import Profiler


@dataclass
class StopRequest:
    reason: str | None = None
    signal_number: int | None = None

    def note_signal(self, number: int) -> None:
        if not self.signal_number:
            self.reason = signal.Signals(number).name
            self.signal_number = number


def quit_now(number: int, frame: FrameType | None = None) -> None:
    """For when nothing needs saving. An exception would not do: JAX's garbage-collection hook swallows those."""
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, b"\x1b[?25h\n")  # A live display hides the cursor.
    os._exit(128 + number)


@contextmanager
def tidied_on_signal(tidy: Callable[[], None]) -> Iterator[None]:
    """For work that is not worth finishing, and that would leave large files behind."""

    def leave(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            tidy()
        quit_now(number)

    with handled_by(leave):
        yield


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C quits at once; a repeated SIGTERM, which schedulers send, does not cut the save short."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal_number and number == signal.SIGINT:
            quit_now(number)  # A checkpoint in progress is still hidden, so nothing is left half-written.
        request.note_signal(number)

    with handled_by(note):
        yield request


@contextmanager
def handled_by(handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the job should go on.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers} if is_main else {}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclass
class Requests:
    signalled: StopRequest  # This host's own.
    inbox: Inbox
    log: EventLog
    profiler: Profiler
    mirror: Mirror | None = None
    _is_answered: bool = False

    @cached_property
    def stop(self) -> StopRequest:
        """With several hosts, a signal counts only once all have heard of it."""
        return self.signalled if hosts.count() == 1 else StopRequest()

    def poll(self, step: int, automatic_save: Request | None) -> list[Request]:
        """Applies pending stop and profile requests on all hosts. Returns the requests to save."""
        if self.mirror:
            self.mirror.raise_if_lost()
        own = self.inbox.take()
        if automatic_save:
            own.append(automatic_save)
        if hosts.is_first() and self.log.needs_new_folder():  # A save finds it one.
            own.append(Request("save", is_automatic=True, is_timed=True))
        requests = self._agreed(own)
        for request in requests:
            if not request.is_automatic:
                self.log.emit("request", action=request.action, step=step)
            if request.action == "stop":
                self.stop.reason = self.stop.reason or "requested"
            elif request.action == "profile":
                self.profiler.request(request.steps)
        return [request for request in requests if request.action == "save"]

    def answer_ctrl_c(self) -> None:
        """For another thread, since a step can take a minute, and someone who hears nothing presses it again."""
        if self.signalled.signal_number == signal.SIGINT and not self._is_answered:
            self._is_answered = True
            notice("Stopping when the steps under way have ended. Another Ctrl-C quits at once, without saving.")

    def is_stopping(self) -> bool:
        """For long work between two steps, which hears signals only."""
        self._agreed([])
        return bool(self.stop.reason)

    def _agreed(self, requests: list[Request]) -> list[Request]:
        number = self.signalled.signal_number
        heard = hosts.exchange((requests, number) if requests or number else None, topic="requests").values()
        for theirs in filter(None, (theirs for _, theirs in heard)):
            self.stop.note_signal(theirs)
        return [Request(*request) for asked, _ in heard for request in asked]
