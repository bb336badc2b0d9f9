"""Gets previews of a job from `maxdeck preview-server`, so that the UI loads neither JAX nor a tokenizer."""

import asyncio
import json
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable
from typing import Any

from maxdeck.engine.program import PROGRAM
from maxdeck.engine.text import describe_exit

DEBOUNCE_SECONDS = 0.3
STALE_SECONDS = 4  # A stale request gets this long to finish, since a new server takes about as long to start.
MAX_REPLY_BYTES = 2**26
Update = dict[str, Any]
Request = dict[str, str]


class PreviewClient:
    """Keeps one server, and has it answer the latest request. `on_update` gets each part of that answer."""

    def __init__(self, on_update: Callable[[Update], None]) -> None:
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
            server = await _start_server()
            has_died = False
            try:
                await self._serve(server)
            except (EOFError, ConnectionError, asyncio.LimitOverrunError):
                has_died = True
            finally:
                if not has_died and server.returncode is None:
                    server.kill()
                await server.communicate(b"")  # It closes stdin, at which a server that is still there exits.
            if has_died:
                self._is_changed.clear()
                problem = (
                    f"The preview's process {describe_exit(server.returncode or 0)}. The job can still be started."
                )
                self._on_update({"done": True, "problems": [problem], "notes": []})
                await self._is_changed.wait()

    async def _serve(self, server: asyncio.subprocess.Process) -> None:
        """Sends the server each request. Returns when it is too slow with a stale one, and has to be replaced."""
        assert server.stdin and server.stdout
        await _next_update(server.stdout)  # It says that it is ready.
        while True:
            await self._is_changed.wait()
            while (remaining := self._changed_at + DEBOUNCE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            self._is_changed.clear()
            if self._request is None:
                continue
            server.stdin.write(json.dumps(self._request).encode() + b"\n")
            await server.stdin.drain()
            try:
                await self._relay(server.stdout)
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


async def _start_server() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *PROGRAM, "preview-server", stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=MAX_REPLY_BYTES
    )


async def _next_update(replies: asyncio.StreamReader) -> Update:
    return json.loads(await replies.readuntil())
