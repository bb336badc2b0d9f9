"""Passes requests from the event loop to the decoder thread and, on several hosts, from host 0 to the others."""

import asyncio
import itertools
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.parallel import hosts
from maxdeck.engine.serve.served_models import Post, ServedModels

_IDLE_SECONDS = 1  # Idle hosts meet this often, so that each learns when another stops.


@dataclass(eq=False)
class Ticket:
    """Tracks one HTTP request's decoder requests and replies between the event loop and the decoder thread."""

    requests: Sequence[GenerationRequest]
    post: Post | None = None
    loop: asyncio.AbstractEventLoop | None = None  # Only host 0 has one.
    streams: bool = True
    number: int = field(default_factory=itertools.count().__next__)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    replies: Sequence[GenerationReply] = ()  # Once the scheduler has them.

    @property
    def unfinished(self) -> int:
        """Returns the number of requests that have not finished."""
        return len(self.requests) - sum(bool(reply.finish_reason) for reply in self.replies)

    def wake(self) -> None:
        """Tells the event loop, from the decoder thread, that the replies have changed."""
        if self.loop:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self.changed.set)


class Inbox:
    """Queues tickets for the decoder thread. Each comes twice: to begin, and to end."""

    def __init__(self) -> None:
        self._queue = queue.SimpleQueue[Ticket]()

    def put(self, ticket: Ticket) -> None:
        """Adds a ticket, from any thread."""
        self._queue.put(ticket)

    def take(self, waits: bool) -> list[Ticket] | None:
        """Returns the tickets that have come, or None once the decoder is to end. With `waits`, it waits a while."""
        tickets = []
        with suppress(queue.Empty):
            tickets.append(self._queue.get(waits, _IDLE_SECONDS))
            while True:
                tickets.append(self._queue.get_nowait())
        return tickets


class SharedInbox(Inbox):
    """Gives every host the tickets of host 0 before the same step, so that all the schedulers make the same calls."""

    def __init__(self, models: ServedModels) -> None:
        super().__init__()
        self.asks_to_stop = False  # Any host may set it. Host 0 then calls `on_stop`.
        self.on_stop: Callable[[], None] = lambda: None
        self.is_closed = False  # Host 0 sets it after its last response.
        self._models = models
        self._open: dict[int, Ticket] = {}

    def take(self, waits: bool) -> list[Ticket] | None:
        """Meets the other hosts, and returns the tickets that host 0 has got."""
        if not hosts.is_first():
            news = hosts.exchange(self.asks_to_stop or None, topic="requests").get(0, [])
            return None if news == "closed" else [self._ticket_of(message) for message in news]
        tickets = None if self.is_closed else super().take(waits)
        news = "closed" if tickets is None else [self._message_of(ticket) for ticket in tickets]
        senders = hosts.exchange(news or None, topic="requests").keys()
        if self.asks_to_stop or senders - {0}:
            self.on_stop()
        return tickets

    def _message_of(self, ticket: Ticket) -> list[Any]:
        if self._open.pop(ticket.number, None):
            return [ticket.number]
        self._open[ticket.number] = ticket
        post = ticket.post
        assert post is not None
        # Reading the body again would draw another seed, and a chat template may write the host's date.
        prompts = [request.prompt for request in ticket.requests[:: post.body.n]]
        return [ticket.number, post.path, post.content.decode(), ticket.requests[0].seed, prompts]

    def _ticket_of(self, message: list[Any]) -> Ticket:
        if len(message) == 1:
            return self._open.pop(message[0])
        number, path, content, seed, prompts = message
        post = self._models.read(path, content.encode())
        requests = enumerate(post.prepared.requests)
        self._open[number] = Ticket([replace(x, seed=seed, prompt=prompts[n // post.body.n]) for n, x in requests])
        return self._open[number]
