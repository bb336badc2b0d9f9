"""One job a folder. The kernel holds the lock, so it ends with its process, after `kill -9` too."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maxdeck.engine.errors import InputError


@contextmanager
def exclusive(folder: Path, shown: Path | None = None, instead: str = "") -> Iterator[None]:
    """`shown` is the name by which users know the folder. `instead` names another one, if this is no run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+")
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Set {instead or 'base_output_directory'}."
        ) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            file.seek(0)
            holder = file.read(200).strip() or "another process"
            raise InputError(
                f"{shown or folder} is in use by {holder}. Stop that job, or choose another {instead or 'run_name'}."
            ) from error
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        try:
            yield
        finally:
            if [path.name for path in folder.glob("*")] == [".lock"]:  # A job that never started leaves nothing.
                (folder / ".lock").unlink()
                with suppress(OSError):
                    folder.rmdir()
