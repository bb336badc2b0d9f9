"""Runs data workers as subprocesses, which exchange JSON and raw bytes with the job through stdin and stdout.

A worker never opens the accelerators, and ends when its stdin closes, so also when the job is killed. Grain's workers
are not used, because they run an unguarded user script again, and outlive `kill -9`.
"""

import json
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from maxdeck.engine import notices
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, tokenizer_in
from maxdeck.engine.errors import InputError, LoaderError, first_line
from maxdeck.engine.storage.files import scratch_folder
from maxdeck.engine.storage.staging import write_file
from maxdeck.engine.text import describe_exit

_SIZES = struct.Struct("<2Q")
_AHEAD = 16
Message = tuple[dict[str, Any], bytes]
Work = Callable[[Config, Tokenizer | None, Iterator[Message]], Iterator[Message]]


def usable_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _send(pipe: IO[bytes], fields: dict[str, Any], payload: bytes = b"") -> None:
    text = json.dumps(fields).encode()
    pipe.writelines((_SIZES.pack(len(text), len(payload)), text, payload))
    pipe.flush()


def _received(pipe: IO[bytes]) -> Iterator[Message]:
    while True:
        header = pipe.read(_SIZES.size)
        if len(header) != _SIZES.size:
            return
        sizes = _SIZES.unpack(header)
        text, payload = map(pipe.read, sizes)
        if (len(text), len(payload)) == sizes:
            yield json.loads(text), payload


class DataWorker:
    """Starts one worker, by running `module`, which must call `serve`.

    The hub's token goes through the pipe, so that no command line shows it.
    """

    def __init__(self, module: str, config: Config, tokenizer_files: dict[str, bytes]) -> None:
        alone = {"JAX_PLATFORMS": "cpu", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        self._process = subprocess.Popen([sys.executable, "-P", "-m", module], env=os.environ | alone, **pipes)
        assert self._process.stdin and self._process.stdout
        self._to = self._process.stdin
        self._from = self._process.stdout
        self._replies = _received(self._from)
        settings = config.flat() | {"hf_access_token": config.model.hf_access_token.get_secret_value()}
        self._opening = [(settings, b""), *(({"file": name}, x) for name, x in tokenizer_files.items()), ({}, b"")]

    def ask(self, **fields: Any) -> None:
        """Sends a request. The first one is preceded by the config and the tokenizer's files."""
        with suppress(OSError):  # `reply` reports a worker that has ended.
            for message in (*self._opening, (fields, b"")):
                _send(self._to, *message)
        self._opening = []

    def reply(self) -> Message:
        """Waits for the next reply, passing on the worker's notices. Raises its error, or one if it has ended."""
        for fields, payload in self._replies:
            if "notice" in fields:
                notices.notice(fields["notice"])
            elif "error" in fields:
                raise (InputError if fields["is_bad_input"] else LoaderError)(fields["error"])
            else:
                return fields, payload
        how = describe_exit(self._process.wait())
        raise LoaderError(f"A data worker {how}. Run the command again, perhaps with fewer of them.")

    def close(self) -> None:
        """Kills the worker, and closes its pipes."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._to, self._from):
            with suppress(OSError):
                pipe.close()


def serve(work: Work) -> None:
    """Runs a worker's side: passes the requests to `work`, and sends what it yields. It never returns."""
    for number in (signal.SIGTERM, signal.SIGINT):  # A scheduler signals every process, and the job needs time to save.
        signal.signal(number, signal.SIG_IGN)
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get into the pipe.
    incoming: queue.SimpleQueue[Message] = queue.SimpleQueue()
    outgoing: queue.Queue[Message] = queue.Queue(_AHEAD)

    def listen() -> None:
        for message in _received(sys.stdin.buffer):
            incoming.put(message)
        os._exit(0)

    def answer() -> None:
        requests = iter(incoming.get, None)
        try:
            with notices.listening(lambda text: outgoing.put(({"notice": text}, b""))):
                for message in work(Config.from_flat(next(requests)[0]), _tokenizer(requests), requests):
                    outgoing.put(message)
        except Exception as error:
            is_bad_input = isinstance(error, InputError)
            text = str(error) if is_bad_input else f"In a data worker, {type(error).__name__}: {first_line(error)}."
            outgoing.put(({"error": text, "is_bad_input": is_bad_input}, b""))

    for task in (listen, answer):
        threading.Thread(target=task, daemon=True).start()
    with suppress(OSError):
        while True:
            _send(pipe, *outgoing.get())
    os._exit(0)


def _tokenizer(messages: Iterator[Message]) -> Tokenizer | None:
    files = [(fields["file"], content) for fields, content in iter(messages.__next__, ({}, b""))]
    with scratch_folder() as folder:
        for name, content in files:
            write_file(Path(folder, name), [content])
        return tokenizer_in(Path(folder))
