"""Locks a folder for one job. The kernel holds the lock, so it ends with its process, after `kill -9` too.

Some network file systems have no `flock`. There the lock file's record of its holder is checked instead.
"""

import fcntl
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from maxdeck.engine.errors import InputError

_HOLDER = re.compile(r"process (\d{1,9}) on (.+)")


@contextmanager
def exclusive(folder: Path, shown: Path | None = None, instead: str = "") -> Iterator[bool]:
    """Holds the folder, and yields whether the file system enforces that.

    `shown` is the name by which users know the folder. `instead` is the option that names another, if this is no run.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+")
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Set {instead or 'base_output_directory'}."
        ) from error
    with file:
        is_enforced = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise in_use(shown or folder, _holder(file), instead) from error
        except OSError as error:
            is_enforced = False
            if _is_holder_running(file):
                raise in_use(shown or folder, _holder(file), instead) from error
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        try:
            yield is_enforced
        finally:
            with suppress(OSError):  # The folder may have been moved or deleted.
                file.truncate(0)
                if [path.name for path in folder.glob("*")] == [".lock"]:  # A job that never started leaves nothing.
                    (folder / ".lock").unlink()
                    folder.rmdir()


def in_use(folder: Path, holder: str, instead: str = "") -> InputError:
    """Returns the error for a folder that another job holds. `instead` is the option that names another folder."""
    return InputError(f"{folder} is in use by {holder}. Stop that job, or choose another {instead or 'run_name'}.")


def _holder(file: IO[str]) -> str:
    file.seek(0)
    return file.read(200).strip() or "another process"


def _is_holder_running(file: IO[str]) -> bool:
    """Returns whether the lock file names a live process of this host."""
    import psutil

    holder = _HOLDER.fullmatch(_holder(file))
    if not holder or holder[2] != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(holder[1]))
        # A process that started after the file was written has only reused the id.
        is_older = process.create_time() <= os.fstat(file.fileno()).st_mtime + 1
        return is_older and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
