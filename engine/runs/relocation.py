"""Finds a running job a new folder when its own has been moved or deleted."""

import itertools
from contextlib import suppress
from pathlib import Path

from maxdeck.engine.errors import JobError
from maxdeck.engine.storage.files import cache_folder

GLOB_CHARACTERS = set("[*?")  # Orbax could not open the checkpoints, since it reads a path as a glob.


def make_replacement(path: Path) -> Path:
    """Creates an empty folder: at `path` if that is free, else beside it, else in the cache."""
    for parent in (path.parent, cache_folder() / "recovered"):
        numbered = (f"{path.name}-recovered{number or ''}" for number in itertools.count())
        with suppress(OSError):
            parent.mkdir(parents=True, exist_ok=True)
            for name in itertools.chain([path.name], numbered):
                with suppress(FileExistsError):
                    (parent / name).mkdir()
                    return parent / name
    raise JobError(
        f"{path} is gone, and no folder can be made in {path.parent} or {cache_folder()}, so the job cannot save."
    )
