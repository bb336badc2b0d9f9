"""Remembers the metrics that the user has pinned. They apply to every run that logs them."""

import json
from contextlib import suppress
from pathlib import Path

from maxdeck.engine.storage.files import cache_folder, write_atomically


def read_pins() -> list[str]:
    """Returns the pinned metrics' names, or none if their file is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        stored = json.loads(_path().read_bytes())
        if isinstance(stored, list):
            return list(dict.fromkeys(name for name in stored if isinstance(name, str)))
    return []


def write_pins(names: list[str]) -> None:
    """Stores the pinned metrics' names. Raises an OSError if it cannot."""
    _path().parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_path(), json.dumps(names).encode(), durable=False)


def _path() -> Path:
    return cache_folder() / "pinned_metrics.json"
