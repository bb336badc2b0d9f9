"""Reads local text files in the encodings that editors save, and writes files atomically."""

import codecs
import json
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError

# Other code pages are not guessed: in a short file, one passes for another.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def local_path(text: str) -> Path:
    """Parses a path that must be local, and expands `~`. Raises an InputError for a URL."""
    if "://" in text:
        raise InputError(
            f"{text}: only runs, models, configs and data can be in a bucket. Mount it, or copy this to a local folder."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def encoding_of(first_bytes: bytes) -> str:
    """Guesses an encoding: UTF-8, unless the bytes are not that and do decode well in another known one."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(first_bytes)
    if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"  # A few damaged bytes must not turn all its other letters into mojibake.
    from charset_normalizer import from_bytes

    found = from_bytes(first_bytes, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    return found.encoding if found else "utf-8"


def read_text(path: Path, limit_bytes: int = 2**26) -> str:
    """Reads a small text file, without its byte-order mark and with Unix line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
        if len(data) > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes // 2**20} MiB for this kind of file.")
        return data.decode(encoding_of(data)).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object, or raises an InputError."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Writes a temporary file and renames it to `path`. With `durable`, the data is synced first."""
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_folder(folder: Path) -> None:
    """Syncs a folder to the disk. Only then does a new name in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(source: Path, target: Path) -> None:
    """Renames a file or folder, and syncs the target's parent."""
    source.rename(target)
    flush_folder(target.parent)


def nearest_existing(path: Path) -> tuple[Path, bool]:
    """Returns the path or its nearest existing ancestor, and whether that is a writable folder."""
    path = Path(os.path.realpath(path))
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110 (never raises)
    return nearest, nearest.is_dir() and os.access(nearest, os.W_OK)


def cache_folder() -> Path:
    """Returns maxdeck's folder in XDG_CACHE_HOME or ~/.cache, without creating it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maxdeck"


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Creates a temporary folder in the cache, since /tmp may be in memory.

    The folders of processes that were killed are deleted first.
    """
    parent = cache_folder() / "scratch"
    host = socket.gethostname()
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.iterdir():
        owner, pid, *_ = *folder.name.split("@"), ""
        if owner == host and pid.isdecimal() and not _is_running(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"{host}@{os.getpid()}@", dir=parent, ignore_cleanup_errors=True)


def _is_running(pid: int) -> bool:
    import psutil

    return psutil.pid_exists(pid)
