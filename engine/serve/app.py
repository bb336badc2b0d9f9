"""Defines the server's routes, with their API key check, size limits and error responses."""

import asyncio
import hmac
import json
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.serve import metrics, responses
from maxdeck.engine.serve.request_bodies import ApiError
from maxdeck.engine.serve.responses import Json
from maxdeck.engine.serve.served_models import BODIES, Post, ServedModels
from maxdeck.engine.serve.worker import DecodeWorker
from maxdeck.engine.text import with_finite_numbers

BODY_SECONDS = 60
GRACE_SECONDS = 10
_CLIENT_LEFT = 499  # As nginx counts it.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    """Parses requests, hands them to the worker, and streams the responses."""

    models: ServedModels
    worker: DecodeWorker
    max_body_bytes: int
    log: Callable[[str], None]
    api_key: str = field(default="", repr=False)
    _began: int = field(default_factory=lambda: int(time.time()))
    # Long texts are tokenized off the loop, and one at a time, which bounds their memory.
    _reader: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 1))

    @cached_property
    def _metrics(self) -> metrics.Metrics:
        return metrics.Metrics(self.worker)

    @cached_property
    def _server(self) -> uvicorn.Server:
        options: Json = {"log_config": None, "log_level": "critical", "lifespan": "off", "ws": "none"}
        return uvicorn.Server(uvicorn.Config(self.app(), timeout_graceful_shutdown=GRACE_SECONDS, **options))

    def app(self) -> Starlette:
        """Builds the Starlette application."""
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/metrics", self._report_metrics),
            *(Route(path, partial(self._complete, path), methods=["POST"]) for path in BODIES),
        ]
        kinds = (ApiError, InputError, HTTPException, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, self._error_response))

    def run(self, listener: socket.socket) -> None:
        """Serves until a signal, which is then re-raised, or until the decoder fails."""
        server = self._server
        self.worker.on_failure = self.stop
        if not self.worker.failure:
            server.run([listener])
        if self.worker.failure:
            self.worker.join()

    def stop(self) -> None:
        """Makes `run` return once the running requests have finished. Any thread may call it."""
        self._server.should_exit = True

    async def _health(self, _: Request) -> Response:
        return _json({"requests": self.worker.load, "capacity": self.worker.capacity})

    async def _report_metrics(self, http: Request) -> Response:
        self._check_key(http)
        return Response(self._metrics.exposition(), media_type=metrics.CONTENT_TYPE)

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        if name := http.path_params.get("name"):
            return _json(self._card(name))
        return _json({"object": "list", "data": [self._card(name) for name in self.models.by_name]})

    def _card(self, name: str) -> Json:
        model = self.models.find(name)
        card: Json = {"id": name, "object": "model", "created": self._began, "owned_by": "maxdeck"}
        return card | {"max_model_len": model.context, "parent": self.models.base_name if model.adapter else None}

    async def _complete(self, path: str, http: Request) -> ASGIApp:
        self._check_key(http)
        content = await self._content(http)
        post = await asyncio.get_running_loop().run_in_executor(self._reader, self.models.read, path, content)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            async with aclosing(self._chunks(post)) as chunks:
                first = await anext(chunks)  # An error up to here can still set the HTTP status.
                await (_stream(first, chunks, send) if post.body.stream else _json(first)(scope, receive, send))

        return partial(_while_connected, respond)

    def _check_key(self, http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        if self.api_key and not is_right:
            raise ApiError(401, "Send this server's API key as 'Authorization: Bearer KEY'.", "invalid_api_key")

    async def _content(self, http: Request) -> bytes:
        content = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in http.stream():
                    content += piece
                    if len(content) > self.max_body_bytes:
                        raise ApiError(413, f"A request may have {self.max_body_bytes} bytes.", "request_too_large")
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"The request did not arrive whole within {BODY_SECONDS} seconds.") from None
        return bytes(content)

    async def _chunks(self, post: Post) -> Any:
        """Yields a stream's chunks, or else the one whole response."""
        path, _, body, prepared = post
        heading = responses.response_envelope(body, body.model or self.models.base_name)
        with self.worker.ticket(prepared.requests, post) as ticket, self._metrics.measuring(ticket) as measured:

            async def progress() -> None:
                await self.worker.progress(ticket)
                self._metrics.update(measured)
                # Even a whole response is woken at its first token, so that this is timed.
                ticket.streams = body.stream or not measured.has_first_token

            failure = None
            has_yielded = False
            try:
                while not ticket.replies or (ticket.unfinished and not body.stream):
                    await progress()
                tokenizer = self.models.find(body.model).chat.reader.tokenizer
                choices = [responses.Choice(n, x, body, prepared, tokenizer) for n, x in enumerate(ticket.replies)]
                while body.stream:
                    for news in filter(None, map(responses.Choice.next_chunk, choices)):
                        has_yielded = True
                        yield heading | {"choices": [news]}
                    if all(choice.has_ended for choice in choices):
                        break
                    await progress()
                if not body.stream or body.stream_options.include_usage:
                    whole = [] if body.stream else [choice.next_chunk() for choice in choices]
                    yield heading | {"choices": whole, "usage": responses.usage(ticket.replies)}
            except ApiError as error:
                failure = error.status
                raise
            finally:
                if has_yielded or not failure:  # Otherwise the error's response reports it.
                    self._report(path, failure or (_CLIENT_LEFT if ticket.unfinished else 200), measured)

    def _report(self, path: str, status: int, measured: metrics.Measurement) -> None:
        self._metrics.count_request(path, status)
        counts = "{prompt_tokens} + {completion_tokens} tokens".format_map(responses.usage(measured.ticket.replies))
        seconds = time.monotonic() - measured.began
        self.log(f"{'left' if status == _CLIENT_LEFT else status} {path}: {counts} in {seconds:.2f} s")

    async def _error_response(self, http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
            error = ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
        elif not isinstance(error, ApiError):
            error = ApiError(400 if isinstance(error, InputError) else 500, first_line(error))
        if http.url.path in BODIES:
            self._metrics.count_request(http.url.path, error.status)
        self.log(f"{error.status} {http.url.path[:100]}: {error.body['error']['message']}")
        return _json(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)


def _encoded(value: Json) -> bytes:
    """Encodes JSON. Like OpenAI, it writes -9999 for the log-probability of an impossible token."""
    return json.dumps(with_finite_numbers(value, lambda _: -9999.0), separators=(",", ":")).encode()


def _json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


async def _stream(first: Json, rest: AsyncIterator[Json], send: Send) -> None:
    async def event(data: bytes, *, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await event(_encoded(first))
        async for piece in rest:
            await event(_encoded(piece))
    except ApiError as error:
        await event(_encoded(error.body))
    await event(b"[DONE]", is_last=True)


async def _while_connected(respond: Callable[..., Any], scope: Scope, receive: Receive, send: Send) -> None:
    """Runs `respond`, and cancels it when the client disconnects. Starlette would notice only on a send."""
    responding = asyncio.create_task(respond(scope, receive, send))
    disconnect = asyncio.ensure_future(receive())  # The body has been read, so the next message is the last.
    try:
        await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if responding.done():
            responding.result()
    finally:
        responding.cancel()
        disconnect.cancel()
