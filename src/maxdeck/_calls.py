"""Converts Python values to settings, and notices to log records, for the Python interface."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from maxdeck.engine import notices


def as_setting(value: Any) -> Any:
    """Converts paths, tuples and arrays within a value to the plain data that keys take."""
    if isinstance(value, Mapping):
        return {name: as_setting(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [*map(as_setting, value)]
    if isinstance(value, os.PathLike):
        return str(value) if "://" in str(value) else os.fspath(value)  # A bucket's path has only its text.
    return value.tolist() if hasattr(value, "tolist") else value


def as_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Converts keyword arguments to settings. None means a key's default, as an empty value does after `key=`."""
    return {name: "" if x is None else as_setting(x) for name, x in keys.items()}


@contextmanager
def logged_notices() -> Iterator[None]:
    """Sends each distinct notice within the block to the logger `maxdeck`."""
    with notices.listening(cache(logging.getLogger("maxdeck").warning)):
        yield
