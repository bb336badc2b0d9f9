"""Runs the scheduler in one thread, for requests that arrive on an asyncio event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.serve.inbox import Inbox, Ticket
from maxdeck.engine.serve.request_bodies import ApiError
from maxdeck.engine.serve.served_models import Post


class DecodeWorker:
    """Owns the decoder thread. `thread_context` is entered in that thread, since JAX's settings are thread-local.

    While no request is waiting, it compiles the shapes that later ones may need, and tells `on_warm_up` how far it is.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        inbox: Inbox,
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
        self._inbox = inbox
        self._thread = threading.Thread(target=self._work, args=(thread_context,), name="decoder", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """Returns the number of requests that are running or queued."""
        return sum(ticket.unfinished for ticket in self._open)

    @contextmanager
    def ticket(self, requests: Sequence[GenerationRequest], post: Post | None = None) -> Iterator[Ticket]:
        """Submits requests, or refuses them if the queue is full. On exit it frees their KV-cache slots."""
        if len(requests) > self.capacity:
            raise ApiError(400, f"This server holds {self.capacity} choices at a time. Ask for fewer.", param="n")
        if self.load + len(requests) > self.capacity:
            raise ApiError(429, f"The queue is full, at {self.capacity} requests. Try again shortly.", "queue_full")
        ticket = Ticket(requests, post, asyncio.get_running_loop())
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

    def join(self) -> None:
        """Waits until the decoder thread has ended, and raises if it has failed."""
        self._thread.join()
        if isinstance(self.failure, JobError):  # Another host has failed.
            raise self.failure
        if self.failure:
            raise JobError(f"The decoder failed: {first_line(self.failure)}") from self.failure

    def _work(self, thread_context: AbstractContextManager[None]) -> None:
        owners: dict[GenerationReply, Ticket] = {}
        try:
            warming = self.scheduler.warm_up()
            is_warm = False
            with thread_context:
                while (tickets := self._inbox.take(waits=is_warm and not self.scheduler.is_busy)) is not None:
                    for ticket in tickets:
                        self._receive(ticket, owners)
                    if self.scheduler.is_busy:
                        touched = self.scheduler.step()
                        for ticket in {owners[x] for x in touched if owners[x].streams or x.finish_reason}:
                            ticket.wake()
                    elif progress := next(warming, None):
                        self._on_warm_up(*progress)
                    else:
                        is_warm = True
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
