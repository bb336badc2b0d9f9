"""A TCP proxy on loopback that delays each HTTP request as a distant server would, and counts the traffic."""

import contextlib
import multiprocessing
import socket
import threading
import time
from urllib.parse import urlsplit

_BUFFER_BYTES = 2**20


class Traffic:
    """Counts the requests, and the bytes in each direction. The proxy's process and the caller's share the counts."""

    def __init__(self, context):
        self._counts = context.Array("q", 3)

    def add(self, index, amount):
        with self._counts.get_lock():
            self._counts[index] += amount

    def take(self):
        """Returns the counts since the last call."""
        with self._counts.get_lock():
            counts = dict(zip(("requests", "uploaded", "downloaded"), self._counts, strict=True))
            self._counts[:] = [0, 0, 0]
        return counts


@contextlib.contextmanager
def delay_proxy(address, seconds):
    """Yields an address that leads to the server at `address`, and the traffic through it."""
    context = multiprocessing.get_context("spawn")  # In this process, the proxy would compete for the client's GIL.
    traffic = Traffic(context)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_serve, args=(listener, urlsplit(address).port, seconds, traffic), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", traffic
        finally:
            process.kill()
            process.join()


def _serve(listener, port, seconds, traffic):
    while True:
        threading.Thread(target=_connect, args=(listener.accept()[0], port, seconds, traffic), daemon=True).start()


def _connect(client, port, seconds, traffic):
    was_answered = threading.Event()  # The client's next bytes then start a new request.
    was_answered.set()

    def on_upload(size):
        if was_answered.is_set():
            was_answered.clear()
            traffic.add(0, 1)
            time.sleep(seconds)
        traffic.add(1, size)

    def on_download(size):
        was_answered.set()
        traffic.add(2, size)

    with client, socket.create_connection(("127.0.0.1", port)) as server:
        answers = threading.Thread(target=_forward, args=(server, client, on_download), daemon=True)
        answers.start()
        _forward(client, server, on_upload)
        answers.join()


def _forward(source, target, on_data):
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(buffer):
            on_data(size)
            target.sendall(buffer[:size])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
