"""Local files: reading them as people save them, and writing them so that none is seen half-written."""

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

# Longest first: the UTF-32 mark begins like the UTF-16 one.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def local_path(text: str) -> Path:
    if "://" in text:
        raise InputError(
            f"{text}: only runs, models, configs and data can be in a bucket. Mount it, or copy this to a local folder."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def encoding_of(first_bytes: bytes) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS if first_bytes.startswith(mark)), "utf-8-sig")


def read_text(path: Path, limit_bytes: int = 2**26) -> str:
    """A small text file, with or without a byte-order mark, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
        if len(data) > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes // 2**20} MiB for this kind of file.")
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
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
    """A new name survives a power cut only once its folder is flushed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(source: Path, target: Path) -> None:
    source.rename(target)
    flush_folder(target.parent)


def nearest_existing(path: Path) -> tuple[Path, bool]:
    """The place in which `path` would be made, and whether it can be."""
    path = Path(os.path.realpath(path))
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110 (never raises)
    return nearest, nearest.is_dir() and os.access(nearest, os.W_OK)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maxdeck"


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """On a disk, which /tmp may not be. The folders of processes that were killed are cleared away first."""
    parent, host = cache_folder() / "scratch", socket.gethostname()
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.iterdir():
        owner, pid, *_ = *folder.name.split("@"), ""
        if owner == host and pid.isdecimal() and not _is_running(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"{host}@{os.getpid()}@", dir=parent, ignore_cleanup_errors=True)


def _is_running(pid: int) -> bool:
    import psutil

    return psutil.pid_exists(pid)
