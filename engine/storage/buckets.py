"""Paths that may be in a bucket, and the few ways of reading that are cheap there as well as on a disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.storage.files import local_path

_EXTRAS = {"gs": "gcs", "s3": "s3"}


def any_path(text: str) -> Path:
    """A bucket's path is no Path, but has its interface."""
    scheme, separator, _ = text.partition("://")
    if not separator:
        return local_path(text)
    if scheme not in _EXTRAS:
        raise InputError(f"{text} is neither a local path nor gs:// or s3://.")
    from upath import UPath

    try:
        path = UPath(text.rstrip("/"), use_listings_cache=False)  # A live run changes under its reader.
        path.fs  # noqa: B018 (loads the client)
    except ImportError as error:
        raise InputError(f"{scheme}:// paths need an extra: pip install '.[{_EXTRAS[scheme]}]'.") from error
    except Exception as error:
        raise InputError(f"Cannot open {text}: {first_line(error)}.") from error
    return cast(Path, path)


def in_bucket(path: Path) -> bool:
    return not isinstance(path, Path)


@contextmanager
def failures_as_os_errors(path: Path) -> Iterator[None]:
    """Each cloud client has exceptions of its own, for credentials and for the network."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError | InputError) or not in_bucket(path):
            raise
        raise OSError(first_line(error)) from error


def file_sizes(folder: Path) -> dict[str, int]:
    """Every file below a folder, by relative name: one request in a bucket. A missing folder is empty."""
    sizes: dict[str, int] = {}
    with failures_as_os_errors(folder), suppress(FileNotFoundError, NotADirectoryError):
        if in_bucket(folder):
            remote: Any = folder
            prefix = remote.path.rstrip("/") + "/"
            found = remote.fs.find(prefix, detail=True).items()
            return {name.removeprefix(prefix): info["size"] for name, info in found if name.startswith(prefix)}
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                sizes |= {f"{entry.name}/{name}": size for name, size in file_sizes(folder / entry.name).items()}
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
    return sizes


def read_range(path: Path, start: int, end: int) -> bytes:
    with failures_as_os_errors(path):
        if in_bucket(path):
            remote: Any = path
            return remote.fs.cat_file(remote.path, start=start, end=end) if end > start else b""
        with path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)
