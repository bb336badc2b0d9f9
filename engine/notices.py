"""Passes on messages that users should see and that stop nothing. The CLI prints them, and a job also logs them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: list[Callable[[str], None]] = []
_muted: ContextVar[tuple[Callable[[str], None], ...]] = ContextVar("muted", default=())
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def without_tokens(text: str) -> str:
    """Masks Hugging Face tokens, so that one that was pasted into the wrong key appears in no message."""
    return _HUB_TOKEN.sub("hf_***", text)


def notice(text: str) -> None:
    """Sends a message to every listener."""
    for listener in tuple(_listeners):
        if listener not in _muted.get():
            listener(without_tokens(text))


@contextmanager
def suppressed() -> Iterator[None]:
    """Suppresses this thread's notices within the block, such as those about a scratch model, which would mislead."""
    token = _muted.set(tuple(_listeners))
    try:
        yield
    finally:
        _muted.reset(token)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Adds a listener for notices within the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
