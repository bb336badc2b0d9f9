"""Counts the server's requests, tokens and latencies, for Prometheus."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from maxdeck.engine.serve import responses
from maxdeck.engine.serve.worker import Ticket

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


@dataclass(eq=False)
class Measurement:
    """Tracks how much of one request has been counted."""

    ticket: Ticket
    began: float = field(default_factory=time.monotonic)
    counted_tokens: int = 0
    has_first_token: bool = False

    @property
    def running(self) -> int:
        """Returns the number of choices that have tokens and have not finished."""
        return sum(bool(reply.tokens) and not reply.finish_reason for reply in self.ticket.replies)


class Metrics:
    """Holds one server's metrics. Only the event loop may use it."""

    def __init__(self) -> None:
        self._open: set[Measurement] = set()
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"maxdeck_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"maxdeck_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests for completions.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self._cached_tokens = counter("cached_prompt_tokens", "Tokens in prompts that the prefix cache held.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated.")
        self._first_token = histogram("time_to_first_token", "Time from queueing a request to its first token.")
        self._latency = histogram("request_duration", "Time from queueing a request to its last token.")
        self._running = Gauge("maxdeck_requests_running", "Choices that are being decoded.", registry=registry)
        self._waiting = Gauge("maxdeck_requests_waiting", "Choices that await their first token.", registry=registry)

    def count_request(self, route: str, status: int) -> None:
        """Counts a request that has ended."""
        self._requests.labels(route, status).inc()

    @contextmanager
    def measuring(self, ticket: Ticket) -> Iterator[Measurement]:
        """Measures a request while it is with the decoder."""
        measurement = Measurement(ticket)
        self._open.add(measurement)
        try:
            yield measurement
        finally:
            self._open.remove(measurement)
            self.update(measurement)
            usage = responses.usage(ticket.replies)
            self._prompt_tokens.inc(usage["prompt_tokens"])
            self._cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
            if not ticket.unfinished:
                self._latency.observe(time.monotonic() - measurement.began)

    def update(self, measurement: Measurement) -> None:
        """Counts a request's new tokens, and times its first."""
        tokens = sum(len(reply.tokens) for reply in measurement.ticket.replies)
        self._generated_tokens.inc(max(0, tokens - measurement.counted_tokens))
        measurement.counted_tokens = tokens
        if tokens and not measurement.has_first_token:
            measurement.has_first_token = True
            self._first_token.observe(time.monotonic() - measurement.began)

    def exposition(self) -> bytes:
        """Returns the current values in Prometheus's text format."""
        for measurement in self._open:
            self.update(measurement)
        running = sum(measurement.running for measurement in self._open)
        self._running.set(running)
        self._waiting.set(max(0, sum(measurement.ticket.unfinished for measurement in self._open) - running))
        return generate_latest(self._registry)
