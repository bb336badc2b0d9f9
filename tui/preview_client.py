"""Gets previews of a job from `maxdeck preview-server`, so that the UI loads neither JAX nor a tokenizer."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from maxdeck.engine.program import PROGRAM

DEBOUNCE_SECONDS = 0.3
STALE_SECONDS = 4  # A stale request gets this long to finish, since a new server takes about as long to start.
MAX_REPLY_BYTES = 2**26
Update = dict[str, Any]
Request = dict[str, str]


class PreviewClient:
    """Keeps one server, and has it answer the latest request. `on_update` gets each part of that answer."""

    def __init__(self, on_update: Callable[[Update], object]) -> None:
        self._on_update = on_update
        self._request: Request | None = None
        self._changed_at = 0.0
        self._is_changed = asyncio.Event()

    def ask(self, request: Request | None) -> None:
        """Replaces the request. No more is heard of the one before."""
        self._request = request
        self._changed_at = time.monotonic()
        self._is_changed.set()

    async def run(self) -> None:
        """Serves requests until it is cancelled, and then ends the server."""
        while True:
            try:
                async with _server() as (process, replies):
                    await self._serve(process, replies)
            except (EOFError, OSError, asyncio.LimitOverrunError):
                self._is_changed.clear()
                problem = "The preview's process ended, perhaps for lack of memory. The job can still be started."
                self._on_update({"done": True, "problems": [problem], "notes": []})
                await self._is_changed.wait()

    async def _serve(self, process: Popen[bytes], replies: asyncio.StreamReader) -> None:
        """Sends the server each request. Returns when it is too slow with a stale one, and has to be replaced."""
        assert process.stdin
        await _next_update(replies)  # It says that it is ready.
        while True:
            await self._is_changed.wait()
            while (remaining := self._changed_at + DEBOUNCE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            self._is_changed.clear()
            if self._request is None:
                continue
            process.stdin.write(json.dumps(self._request).encode() + b"\n")
            process.stdin.flush()
            try:
                await self._relay(replies)
            except TimeoutError:
                return

    async def _relay(self, replies: asyncio.StreamReader) -> None:
        """Passes on one answer while its request is the latest. Raises TimeoutError if it stays stale for long."""

        async def limit_once_stale() -> None:
            await self._is_changed.wait()
            limit.reschedule(asyncio.get_running_loop().time() + STALE_SECONDS)

        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(limit_once_stale())
            try:
                update: Update = {}
                while "done" not in update:
                    update = await _next_update(replies)
                    if not self._is_changed.is_set():
                        self._on_update(update)
            finally:
                watcher.cancel()


@asynccontextmanager
async def _server() -> AsyncIterator[tuple[Popen[bytes], asyncio.StreamReader]]:
    """Runs a server within the block. Ending it awaits nothing, since an app that quits does not wait for that."""
    with Popen([*PROGRAM, "preview-server"], stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process, ExitStack() as ending:
        ending.callback(process.kill)
        replies = asyncio.StreamReader(MAX_REPLY_BYTES)
        protocol = asyncio.StreamReaderProtocol(replies)
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, process.stdout)
        ending.callback(pipe.close)
        yield process, replies


async def _next_update(replies: asyncio.StreamReader) -> Update:
    return json.loads(await replies.readuntil())
