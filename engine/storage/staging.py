"""Writes a folder so that it appears whole or not at all, on a disk or in a bucket.

On a disk it is written under a hidden name and renamed. A bucket has no rename, so there the folder holds the marker
`.unfinished` until its last file is written, and readers skip a folder with that marker.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.storage import buckets
from maxdeck.engine.storage.buckets import client, entries, failures_as_os_errors, file_sizes, in_bucket
from maxdeck.engine.storage.files import flush_folder, rename_durably

UNFINISHED = ".unfinished"
_PIECE_BYTES = 16 * 2**20
Bytes = Any  # Whatever has the buffer protocol.


def write_file(path: Path, pieces: Iterable[Bytes]) -> None:
    """Streams pieces into a file, holding one at a time. For a bucket it needs no local disk."""
    if not in_bucket(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for piece in pieces:
                start = file.tell()
                file.write(piece)
                if hasattr(os, "posix_fadvise"):  # Starts the write-back now, so that `fsync` has little to wait for.
                    os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
            file.flush()
            os.fsync(file.fileno())
        return
    files, name = client(path)
    with failures_as_os_errors(path):
        upload = files.open(name, "wb", block_size=_PIECE_BYTES)
    try:
        for piece in pieces:
            with failures_as_os_errors(path):
                upload.write(piece)
        with failures_as_os_errors(path):
            upload.close()
    except BaseException:
        with suppress(Exception):  # Or its finalizer would commit the part that was written.
            upload.closed = True
            upload.discard()
        raise


def pieces_of(path: Path) -> Iterator[bytes]:
    """Yields a local file's content in pieces of 16 MiB."""
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes small files below a folder, by relative name."""
    buckets.for_each(lambda name: write_file(folder / name, [files[name]]), files)


def discard(folder: Path) -> None:
    """Deletes a folder, which is never seen half-deleted."""
    if not in_bucket(folder):
        shutil.rmtree(folder.rename(_hidden(folder, "partial")))
        return
    _mark_and_empty(folder)
    buckets.remove(folder)


def move(folder: Path, target: Path) -> None:
    """Renames a folder within its parent. In a bucket, whatever had the new name is replaced."""
    if not in_bucket(folder):
        rename_durably(folder, target)
        return
    _mark_and_empty(target)
    names = file_sizes(folder).keys() - {UNFINISHED}
    buckets.for_each(lambda name: buckets.copy_within_bucket(folder / name, target / name), names)
    buckets.remove(target / UNFINISHED)
    discard(folder)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields the folder to write in. What was at `target` stays until the block has ended without an error."""
    with (_in_a_bucket if in_bucket(target) else _on_a_disk)(target) as folder:
        yield folder


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yields the folder in which to write a file of `target`'s name. In a bucket, an upload is whole or nothing."""
    with nullcontext(target.parent) if in_bucket(target) else _on_a_disk(target, is_file=True) as folder:
        yield folder


def abandon(folder: Path) -> None:
    """Deletes a staging directory quickly, even while other threads still write in it.

    In a bucket it stays, marked as unfinished, for the next writer to empty.
    """
    for _ in range(0 if in_bucket(folder) else 3):
        shutil.rmtree(folder, ignore_errors=True)


def _hidden(folder: Path, suffix: str) -> Path:
    return folder.parent / f".{folder.name}.{suffix}"


def _mark_and_empty(folder: Path, token: bytes = b"") -> None:
    buckets.put(folder / UNFINISHED, token)
    buckets.for_each(lambda name: buckets.remove(folder / name), entries(folder).keys() - {UNFINISHED})


def _has_mark(folder: Path, token: bytes) -> bool:
    """Returns whether the folder is still this writer's. Another may have deleted it, or written it anew."""
    with suppress(FileNotFoundError):
        return buckets.read_whole(folder / UNFINISHED) == token
    return False


@contextmanager
def _in_a_bucket(target: Path) -> Iterator[Path]:
    present = file_sizes(target)
    folder = _hidden(target, "partial") if present and UNFINISHED not in present else target
    token = uuid.uuid4().hex.encode()
    _mark_and_empty(folder, token)
    try:
        yield folder
    except BaseException:
        with suppress(OSError):
            if _has_mark(folder, token):
                discard(folder)
        raise
    if not _has_mark(folder, token):
        raise OSError(f"another process deleted or replaced {folder} while it was being written")
    buckets.remove(folder / UNFINISHED)
    if folder != target:
        try:
            move(folder, target)
        except OSError as error:
            raise JobError(
                f"Could not finish replacing {target} ({first_line(error)}), and what was there may be gone. "
                "The source is as it was: run the command again."
            ) from error


@contextmanager
def _on_a_disk(target: Path, *, is_file: bool = False) -> Iterator[Path]:
    folder = _hidden(target, "partial")
    replaced = _hidden(target, "replaced")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another process is writing {target}. Wait for it, or choose another name.") from error
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        try:
            for name in entries(folder):  # From a process that was killed.
                buckets.remove(folder / name)
            yield folder
            for inner, _, _ in os.walk(folder):
                flush_folder(Path(inner))
            if is_file:
                rename_durably(folder / target.name, target)
                folder.rmdir()
                return
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if target.exists():
            buckets.remove(replaced)
            target.rename(replaced)
        rename_durably(folder, target)
        buckets.remove(replaced)
    finally:
        os.close(descriptor)
