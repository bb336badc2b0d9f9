"""What the Python calls share: values as keys take them, and notices as log records."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from maxdeck.engine import notices


def as_setting(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: as_setting(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [*map(as_setting, value)]
    if isinstance(value, os.PathLike):
        return str(value) if "://" in str(value) else os.fspath(value)  # A bucket's path has only its text.
    return value.tolist() if hasattr(value, "tolist") else value


def as_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """None is a key's default, as an empty value is after `key=`."""
    return {name: "" if x is None else as_setting(x) for name, x in keys.items()}


@contextmanager
def logged_notices() -> Iterator[None]:
    """Each once in a call."""
    with notices.listening(cache(logging.getLogger("maxdeck").warning)):
        yield
