"""Runs the scheduler in one thread, for requests that arrive on an asyncio event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.serve.request_bodies import ApiError


@dataclass(eq=False)
class Ticket:
    """Tracks one HTTP request's decoder requests and replies between the event loop and the decoder thread."""

    requests: Sequence[GenerationRequest]
    streams: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    replies: Sequence[GenerationReply] = ()  # Once the scheduler has them.

    @property
    def unfinished(self) -> int:
        """Returns the number of requests that have not finished."""
        return len(self.requests) - sum(bool(reply.finish_reason) for reply in self.replies)

    def wake(self) -> None:
        """Tells the event loop, from the decoder thread, that the replies have changed."""
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self.changed.set)


class DecodeWorker:
    """Owns the decoder thread. `thread_context` is entered in that thread, since JAX's settings are thread-local.

    While no request is waiting, it compiles the shapes that later ones may need, and tells `on_warm_up` how far it is.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        queue_length: int,
        thread_context: AbstractContextManager[None],
        on_warm_up: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.scheduler = scheduler
        self._on_warm_up = on_warm_up
        self.capacity = scheduler.slots.count + queue_length
        self.failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._open: set[Ticket] = set()
        self._inbox = queue.SimpleQueue[Ticket]()  # Each comes twice: to begin, and to end.
        threading.Thread(target=self._work, args=(thread_context,), name="decoder", daemon=True).start()

    @property
    def load(self) -> int:
        """Returns the number of requests that are running or queued."""
        return sum(ticket.unfinished for ticket in self._open)

    @contextmanager
    def ticket(self, requests: Sequence[GenerationRequest], streams: bool) -> Iterator[Ticket]:
        """Submits requests, or refuses them if the queue is full. On exit it frees their KV-cache slots."""
        if len(requests) > self.capacity:
            raise ApiError(400, f"This server holds {self.capacity} choices at a time. Ask for fewer.", param="n")
        if self.load + len(requests) > self.capacity:
            raise ApiError(429, f"The queue is full, at {self.capacity} requests. Try again shortly.", "queue_full")
        ticket = Ticket(requests, streams)
        self._open.add(ticket)
        self._inbox.put(ticket)
        try:
            yield ticket
        finally:
            self._open.remove(ticket)
            self._inbox.put(ticket)

    async def progress(self, ticket: Ticket) -> None:
        """Waits until a ticket's replies may have changed. Raises if the decoder has failed."""
        if not self.failure:
            await ticket.changed.wait()
            ticket.changed.clear()
        if self.failure:
            raise ApiError(500, "The decoder has failed, and the server is stopping. Its output says why.")

    def _work(self, thread_context: AbstractContextManager[None]) -> None:
        owners: dict[GenerationReply, Ticket] = {}
        try:
            warming = self.scheduler.warm_up()
            with thread_context:
                while True:
                    while not self._inbox.empty():
                        self._receive(self._inbox.get(), owners)
                    if not self.scheduler.is_busy:
                        if progress := next(warming, None):
                            self._on_warm_up(*progress)
                        else:
                            self._receive(self._inbox.get(), owners)
                        continue
                    touched = self.scheduler.step()
                    for ticket in {owners[x] for x in touched if owners[x].streams or x.finish_reason}:
                        ticket.wake()
        except Exception as error:  # The KV cache was donated to the failed call, so decoding cannot continue.
            self.failure = error
            for ticket in tuple(self._open):
                ticket.wake()
            self.on_failure()

    def _receive(self, ticket: Ticket, owners: dict[GenerationReply, Ticket]) -> None:
        if not ticket.replies:
            ticket.replies = [self.scheduler.submit(request) for request in ticket.requests]
            owners |= dict.fromkeys(ticket.replies, ticket)
            ticket.wake()
            return
        for reply in ticket.replies:
            self.scheduler.cancel(reply)
            del owners[reply]
