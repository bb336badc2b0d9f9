"""Serves a model that is spread over several hosts. Host 0 answers the clients, and the others decode beside it."""

import signal
import socket

from maxdeck.engine.serve.app import Service
from maxdeck.engine.serve.inbox import SharedInbox


def serve_together(service: Service, inbox: SharedInbox, listener: socket.socket | None) -> int:
    """Serves until any host gets a signal, and returns this host's exit code. Only host 0 has a `listener`."""
    code = 0

    def ask_to_stop(number: int, _: object) -> None:
        nonlocal code
        code = 128 + number
        inbox.asks_to_stop = True

    # A host that left at once would make JAX abort the others, with their clients still waiting.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask_to_stop)
    if listener:
        inbox.on_stop = service.stop
        service.run(listener)
        inbox.is_closed = True
    service.worker.join()
    return code
