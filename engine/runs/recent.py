"""Remembers the folders and buckets in which this user has lately started or opened runs.

Each has a small file in the cache, whose modification time is that of the last use. So writers need no lock.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from maxdeck.engine.storage.buckets import in_bucket
from maxdeck.engine.storage.files import cache_folder, write_atomically

MAX_FOLDERS = 10
MAX_AGE_SECONDS = 30 * 86400


def full_name(directory: Path | str) -> str:
    """Returns a folder's name in a form that means the same in any working directory."""
    name = str(directory)
    is_remote = "://" in name if isinstance(directory, str) else in_bucket(directory)
    return name.rstrip("/") if is_remote else os.path.realpath(os.path.expanduser(name))  # noqa: PTH111


def cache_name(directory: Path | str) -> str:
    """Returns a file name that stands for a folder."""
    return hashlib.sha256(os.fsencode(full_name(directory))).hexdigest()[:16]


def remember_folder(directory: Path | str) -> None:
    """Records a use of a folder of runs. A cache that cannot be written is no error."""
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        write_atomically(_folder() / cache_name(directory), os.fsencode(full_name(directory)), durable=False)


def forget_folder(directory: Path | str) -> None:
    """Removes a folder from the recent ones, and leaves the folder itself as it is."""
    with suppress(OSError):
        (_folder() / cache_name(directory)).unlink()


def recent_folders() -> list[str]:
    """Returns the names of the recent folders, the latest first. It does not check that they still exist."""
    found = []
    for path in _folder().glob("[0-9a-f]*"):
        with suppress(OSError):
            found.append((path.stat().st_mtime, os.fsdecode(path.read_bytes())))
    newest = sorted(found, reverse=True)[:MAX_FOLDERS]
    return [name for used, name in newest if time.time() - used < MAX_AGE_SECONDS]


def _folder() -> Path:
    return cache_folder() / "recent"
