"""What is asked of a running job, by commands and by signals. Every host acts on it at the same step."""

import signal
from dataclasses import dataclass
from functools import cached_property

from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import Mirror
from maxdeck.engine.runs.control import Inbox, Request
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.signals import StopRequest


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
