"""Counts the server's requests, tokens and latencies, for Prometheus."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from maxdeck.engine.serve import responses
from maxdeck.engine.serve.inbox import Ticket
from maxdeck.engine.serve.worker import DecodeWorker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


@dataclass(eq=False)
class Measurement:
    """Tracks how much of one request has been counted."""

    ticket: Ticket
    began: float = field(default_factory=time.monotonic)
    counted_tokens: int = 0
    counted_preemptions: int = 0
    has_first_token: bool = False


class Metrics:
    """Holds one server's metrics. Only the event loop may use it."""

    def __init__(self, worker: DecodeWorker) -> None:
        self._worker = worker
        self._open: set[Measurement] = set()
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"maxdeck_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"maxdeck_{name}", text, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"maxdeck_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests for completions.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self._cached_tokens = counter("cached_prompt_tokens", "Tokens in prompts that the prefix cache held.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated.")
        self._preemptions = counter("preemptions", "Times that a choice gave up its KV-cache pages.")
        self._first_token = histogram("time_to_first_token", "Time from queueing a request to its first token.")
        self._latency = histogram("request_duration", "Time from queueing a request to its last token.")
        self._running = gauge("requests_running", "Choices that have a slot in the decoder.")
        self._waiting = gauge("requests_waiting", "Choices that wait for a slot or for pages.")
        self._cache_usage = gauge("kv_cache_usage_ratio", "The share of pages in use, with those of cached prefixes.")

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
        """Counts a request's new tokens and preemptions, and times its first token."""
        tokens = sum(len(reply.tokens) for reply in measurement.ticket.replies)
        self._generated_tokens.inc(max(0, tokens - measurement.counted_tokens))
        measurement.counted_tokens = tokens
        preemptions = sum(reply.preemptions for reply in measurement.ticket.replies)
        self._preemptions.inc(preemptions - measurement.counted_preemptions)
        measurement.counted_preemptions = preemptions
        if tokens and not measurement.has_first_token:
            measurement.has_first_token = True
            self._first_token.observe(time.monotonic() - measurement.began)

    def exposition(self) -> bytes:
        """Returns the current values in Prometheus's text format."""
        for measurement in self._open:
            self.update(measurement)
        scheduler = self._worker.scheduler
        unfinished = self._worker.load
        running = min(scheduler.running_requests, unfinished)  # The scheduler also counts the warm-up's requests.
        self._running.set(running)
        self._waiting.set(unfinished - running)
        slots = scheduler.slots
        free_pages = sum(tables.free_pages for tables in slots.pages)
        self._cache_usage.set(1 - free_pages / (slots.shards * slots.size.pages))
        return generate_latest(self._registry)
