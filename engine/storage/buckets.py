"""Provides paths that may be in a bucket, and the few operations on them that are cheap there as well as on a disk."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.storage.files import local_path, write_atomically

_EXTRAS = {"gs": "gcs", "s3": "s3"}
_BUCKET_MOUNTS = {"fuse.gcsfuse", "fuse.s3fs", "mountpoint-s3"}  # A mount's type, or its device.


def any_path(text: str, *, is_lazy: bool = False) -> Path:
    """Parses a local, gs:// or s3:// path. A bucket's path is a UPath, which has the interface of a Path.

    Unless it `is_lazy`, it also starts the bucket's client, which may wait for credentials.
    """
    scheme, separator, rest = text.partition("://")
    if not separator:
        return local_path(text)
    if scheme not in _EXTRAS:
        raise InputError(f"{text} is neither a local path nor gs:// or s3://.")
    if not rest.partition("/")[0]:
        raise InputError(f"{text} names no bucket. Write {scheme}://BUCKET/FOLDER.")
    from upath import UPath

    import maxdeck.engine.storage.gcs_path  # noqa: F401 (registers its class)

    try:
        path = UPath(text.rstrip("/"), **_client_options(scheme))
        if not is_lazy:
            path.fs  # noqa: B018 (loads the client)
    except ImportError as error:
        raise InputError(f"{scheme}:// paths need an extra: pip install 'maxdeck[{_EXTRAS[scheme]}]'.") from error
    except Exception as error:
        raise InputError(f"Cannot open {text}: {first_line(error)}.") from error
    return cast(Path, path)


def _client_options(scheme: str) -> dict[str, Any]:
    from fsspec.config import conf

    options: dict[str, Any] = {"use_listings_cache": False}  # A live run changes under its reader.
    if scheme == "s3":  # Its client would have only ten requests in flight. The user's own settings win.
        options["config_kwargs"] = {"max_pool_connections": 64} | conf.get("s3", {}).get("config_kwargs", {})
    return options


def in_bucket(path: Path) -> bool:
    """Returns whether a path from `any_path` is in a bucket."""
    return not isinstance(path, Path)


def client(path: Path) -> tuple[Any, str]:
    """Returns the fsspec file system of a path in a bucket, and its name there."""
    remote: Any = path
    return remote.fs, remote.path.rstrip("/")


@contextmanager
def failures_as_os_errors(path: Path) -> Iterator[None]:
    """Converts the cloud clients' own credential and network exceptions to OSError, and a 403 to PermissionError."""
    try:
        yield
    except Exception as error:
        if type(error) is OSError and str(error).startswith("Forbidden"):  # As gcsfs reports it.
            raise PermissionError(errno.EACCES, "the store answered 403 Forbidden") from error
        if isinstance(error, OSError | InputError) or not in_bucket(path):
            raise
        raise OSError(first_line(error)) from error


@contextmanager
def failures_as_bad_input(path: Path, verb: str = "read") -> Iterator[None]:
    """Converts a failure to use the path into an InputError that says "Cannot <verb> <path>"."""
    try:
        with failures_as_os_errors(path):
            yield
    except OSError as error:
        hint = " Check the bucket's name and your credentials." if in_bucket(path) else ""
        raise InputError(f"Cannot {verb} {path}: {error.strerror or first_line(error).rstrip('.')}.{hint}") from error


def require_bucket(path: Path) -> None:
    """Raises an InputError if the path is in a bucket that does not exist."""
    if in_bucket(path):
        files, name = client(path)
        with failures_as_bad_input(path), suppress(PermissionError):  # Rights may cover one folder alone.
            try:
                entries(path) or files.info(name.partition("/")[0])
            except FileNotFoundError as error:
                raise InputError(f"The bucket of {path} does not exist. Check its name.") from error


def mounted_bucket(path: Path) -> str | None:
    """Returns the mount point, if a local path is in a bucket that is mounted as a file system."""
    import psutil

    mounts = {mount.mountpoint: mount for mount in psutil.disk_partitions(all=True)}
    path = Path(os.path.realpath(path))
    mount = next((mounts[str(folder)] for folder in (path, *path.parents) if str(folder) in mounts), None)
    return mount.mountpoint if mount and _BUCKET_MOUNTS & {mount.fstype, mount.device} else None


def entries(folder: Path) -> dict[str, bool]:
    """Returns the names in a folder, each with whether it is a folder too. A missing folder is empty."""
    with failures_as_os_errors(folder), suppress(FileNotFoundError, NotADirectoryError):
        if not in_bucket(folder):
            return {entry.name: entry.is_dir() for entry in os.scandir(folder)}
        files, name = client(folder)
        found = {info["name"].rstrip("/"): info["type"] == "directory" for info in files.ls(name, detail=True)}
        return {path.removeprefix(f"{name}/"): is_folder for path, is_folder in found.items() if path != name}
    return {}


def has_files(folder: Path) -> bool:
    """Returns whether there is a file at any depth. Some stores keep the folders of objects that were deleted."""
    inside = entries(folder)
    return not all(inside.values()) or any(has_files(folder / name) for name in inside)


def file_sizes(folder: Path) -> dict[str, int]:
    """Returns the size of every file below a folder, by relative name. A missing folder is empty.

    In a bucket this takes one request.
    """
    sizes: dict[str, int] = {}
    with failures_as_os_errors(folder), suppress(FileNotFoundError, NotADirectoryError):
        if in_bucket(folder):
            files, name = client(folder)
            found = {path: info["size"] for path, info in files.find(f"{name}/", detail=True).items()}
            below = (path for path in found if path.startswith(f"{name}/") and not path.endswith("/"))
            return {path.removeprefix(f"{name}/"): found[path] for path in below}
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                sizes |= {f"{entry.name}/{name}": size for name, size in file_sizes(folder / entry.name).items()}
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
    return sizes


def object_info(path: Path) -> dict[str, Any]:
    """Returns what the store says of an object, such as its size and its checksum."""
    files, name = client(path)
    with failures_as_os_errors(path):
        return files.info(name)


def read_range(path: Path, start: int, end: int) -> bytes:
    """Reads a file's bytes from `start` up to `end`."""
    with failures_as_os_errors(path):
        if in_bucket(path):
            files, name = client(path)
            return files.cat_file(name, start=start, end=end) if end > start else b""
        with path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def read_whole(path: Path) -> bytes:
    """Reads all of a file, in one request in a bucket."""
    with failures_as_os_errors(path):
        if not in_bucket(path):
            return path.read_bytes()
        files, name = client(path)
        return files.cat_file(name)


def put(path: Path, data: bytes, *, only_if_new: bool = False) -> None:
    """Writes an object in a bucket atomically. Of several writers with `only_if_new`, one succeeds."""
    files, name = client(path)
    with failures_as_os_errors(path):
        files.pipe_file(name, data, mode="create" if only_if_new else "overwrite")


def write_whole(path: Path, data: bytes) -> None:
    """Writes a small file atomically. On a disk its folder is created, but not that folder's parent."""
    if in_bucket(path):
        put(path, data)
    else:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, data)


def for_each(request: Callable[[str], object], names: Iterable[str]) -> None:
    """Makes one request for each name, many at once, since each spends most of its time waiting."""
    with ThreadPoolExecutor(32) as threads:
        [*threads.map(request, names)]


def remove(path: Path) -> None:
    """Deletes a file or a whole folder, if it exists."""
    with failures_as_os_errors(path), suppress(FileNotFoundError):
        if not in_bucket(path):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            return
        files, name = client(path)

        def remove_object(below: str) -> None:
            with suppress(FileNotFoundError):
                files.rm_file(f"{name}/{below}")

        for_each(remove_object, file_sizes(path))  # By name, since fsspec's own `rm` reads a path as a glob.
        files.rm_file(name)


def copy_within_bucket(source: Path, target: Path) -> None:
    """Copies one object on the server, without downloading it."""
    files, name = client(source)
    with failures_as_os_errors(source):
        files.cp_file(name, client(target)[1])
