"""Computes digests of files' content, by which a run recognises its inputs whatever their names and dates.

A digest is written `METHOD:VALUE`, and two of them can be compared only if their methods are the same.

- `sha256`: local files are read whole if together they have at most 4 GiB.
- `sampled`: of more than that, each file's size and evenly spaced blocks are read, about 64 MiB in all.
- `stored`: in a bucket or on the hub, the store's own checksum or ETag is used, and nothing is read.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import client, failures_as_bad_input, in_bucket, object_info

WHOLE_BYTES = 4 * 2**30
_SAMPLED_BLOCKS = 4096
_BLOCK_BYTES = 2**14
_FILES_WORTH_A_LISTING = 16
OBJECT_CHECK_SECONDS = 5
_STABLE_SECONDS = 2  # A file that is written twice within one tick of the file system's clock keeps its times.


class _Version(NamedTuple):
    size: int
    modified: int
    inode: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> "_Version":
        return _Version(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


class _CachedDigest(NamedTuple):
    digest: str
    blocks: int | None  # None if the whole file was read.
    is_stable: bool


_digest_cache: dict[tuple[Path, _Version], _CachedDigest] = {}


def digest_of(value: Any) -> str:
    """Returns a short digest of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def combined(digests: Iterable[str]) -> str:
    """Returns one digest for a sequence of them."""
    digests = [*digests]
    methods = sorted({method_of(digest) for digest in digests})
    return f"{'+'.join(methods)}:{digest_of(digests)}"


def method_of(digest: str) -> str:
    """Returns the part of a digest before the colon, which says how it was computed."""
    return digest.partition(":")[0]


def are_known_to_differ(first: str | None, second: str | None) -> bool:
    """Returns whether both digests exist, were computed by the same method, and differ."""
    return bool(first and second and method_of(first) == method_of(second) and first != second)


def file_digests(paths: Iterable[Path], *, whole: bool = False) -> dict[Path, str]:
    """Returns each file's digest. With `whole`, local files are never sampled."""
    paths = [*paths]
    found = _stored_digests([path for path in paths if in_bucket(path)])
    sizes = {}
    for path in paths:
        if not in_bucket(path):
            with failures_as_bad_input(path):
                sizes[path] = path.stat().st_size
    total = sum(sizes.values())

    def local_digest(path: Path) -> str:
        is_sampled = total > WHOLE_BYTES and not whole
        blocks = max(2, _SAMPLED_BLOCKS * sizes[path] // total) if is_sampled else None
        with failures_as_bad_input(path):
            return _local_digest(path, blocks)

    with ThreadPoolExecutor(8) as threads:
        found |= dict(zip(sizes, threads.map(local_digest, sizes), strict=True))
    return {path: found[path] for path in paths}


def require_unchanged(digests: Mapping[Path, str]) -> None:
    """Raises if one of these files no longer has the content for which this process took its digest."""
    current = _stored_digests([path for path in digests if in_bucket(path)])
    for path, digest in digests.items():
        if not in_bucket(path):
            with failures_as_bad_input(path):
                current[path] = _local_digest(path, _sampled_blocks(digest))
        if current[path] != digest:
            raise _changed(path)


class FileGuard:
    """Stops a reader from using a local file's new content at offsets that it found in the old."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with failures_as_bad_input(path):
            self._version = _Version.of(path.stat())

    def check(self, status: os.stat_result) -> None:
        """Raises unless the file has its old content. `status` is the file's, taken after the read."""
        version = _Version.of(status)
        if version == self._version:
            return
        if cached := _digest_cache.get((self._path, self._version)):  # It may only have been touched, or copied back.
            is_same = version.size == self._version.size and _local_digest(self._path, cached.blocks) == cached.digest
        else:
            is_same = (version.size, version.modified) == (self._version.size, self._version.modified)
        if not is_same:
            raise _changed(self._path)
        self._version = version


class ObjectGuard:
    """Stops a reader of an object in a bucket soon after the object has been replaced."""

    def __init__(self, path: Path, info: Mapping[str, Any]) -> None:
        self._path = path
        self._digest = _stored_digest(info)
        self._checked_at = time.monotonic()

    def check(self, *, at_once: bool = False) -> None:
        """Raises unless the object has its old content. It asks the store only every `OBJECT_CHECK_SECONDS`."""
        if at_once or time.monotonic() - self._checked_at >= OBJECT_CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if _stored_digest(object_info(self._path)) != self._digest:
                raise _changed(self._path)


def _changed(path: Path) -> InputError:
    return InputError(
        f"{path} changed while it was being read. Put the old content back, or leave the new; then run the same "
        "command again."
    )


def _sampled_blocks(digest: str) -> int | None:
    method, _, value = digest.partition(":")
    return int(value.partition("-")[0]) if method == "sampled" else None


def _local_digest(path: Path, blocks: int | None) -> str:
    with path.open("rb") as file:
        version = _Version.of(os.fstat(file.fileno()))
        cached = _digest_cache.get((path, version))
        if cached and cached.blocks == blocks and cached.is_stable:
            return cached.digest
        is_stable = time.time() - version.changed / 1e9 > _STABLE_SECONDS
        if blocks is None:
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        else:
            sample = hashlib.sha256(str(version.size).encode())
            last_start = max(0, version.size - _BLOCK_BYTES)
            for number in range(blocks):
                sample.update(os.pread(file.fileno(), _BLOCK_BYTES, last_start * number // (blocks - 1)))
            digest = f"sampled:{blocks}-{sample.hexdigest()}"
    _digest_cache[path, version] = _CachedDigest(digest, blocks, is_stable)
    return digest


def _stored_digests(paths: list[Path]) -> dict[Path, str]:
    by_folder: dict[Path, list[Path]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path)
    found = {}
    for folder, files in by_folder.items():
        store, root = client(folder)
        listed = {}
        with failures_as_bad_input(folder):
            if len(files) > _FILES_WORTH_A_LISTING:
                listed = {info["name"]: info for info in store.ls(root, detail=True)}
        for path in files:
            name = client(path)[1]
            with failures_as_bad_input(path):
                found[path] = _stored_digest(listed.get(name) or object_info(path))
    return found


def _stored_digest(info: Mapping[str, Any]) -> str:
    """Prefers a checksum of the content to an ETag, which Cloud Storage changes at every upload."""
    names = ("md5Hash", "crc32c", "blob_id", "ETag", "etag", "generation")
    checksum = next((str(info[name]).strip('"') for name in names if info.get(name)), "")
    return f"stored:{info['size']}-{checksum}"
