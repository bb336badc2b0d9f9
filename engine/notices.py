"""Things that users should know and that stop nothing. The command line prints them; a job also logs them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], None]] = []
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def without_tokens(text: str) -> str:
    """A token pasted into the wrong key must not travel on inside a message."""
    return _HUB_TOKEN.sub("hf_***", text)


def notice(text: str) -> None:
    for listener in tuple(_listeners):
        listener(without_tokens(text))


@contextmanager
def unheard() -> Iterator[None]:
    """For work on a scratch model, whose notices would read as if they were about the user's."""
    kept = [*_listeners]
    _listeners[:] = []
    try:
        yield
    finally:
        _listeners[:] = kept


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
