"""Interrupts a call of the user's code that takes too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNAL = signal.SIGUSR2  # Libraries such as math-verify use SIGALRM, and only in the main thread.


class TimeLimitExceeded(BaseException):
    """Interrupts the block. Like KeyboardInterrupt, it passes through an `except Exception` in the user's code."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeLimitExceeded in the block after so many seconds. Python can interrupt only its main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise TimeLimitExceeded(f"it took over {seconds:g} seconds")

    previous = signal.signal(_SIGNAL, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), _SIGNAL))
    try:
        timer.start()
        yield
    finally:
        is_running = False
        timer.cancel()
        timer.join()
        signal.signal(_SIGNAL, previous)
