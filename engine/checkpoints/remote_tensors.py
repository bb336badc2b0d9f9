"""Fetches parts of tensors from files in a bucket or on the hub, by byte ranges."""

import atexit
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np

from maxdeck.engine.checkpoints.reader import Slices, TensorInfo, bounded, extent, in_reading_order, pattern
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import failures_as_bad_input, in_bucket, read_range
from maxdeck.engine.storage.hub_file import HubFile

File = Path | HubFile
FileOffset = tuple[File, int]
REQUESTS_IN_FLIGHT = 32
_REQUEST_BYTES = 8 * 2**20
_AHEAD_BYTES = 128 * 2**20  # For each kind of tensor.
_HELD_BYTES = 512 * 2**20

_this_thread = threading.local()


def is_remote(file: File) -> bool:
    """Returns whether a file is on the hub or in a bucket."""
    return isinstance(file, HubFile) or in_bucket(file)


def size_of(file: File) -> int:
    """Returns a file's size in bytes."""
    if isinstance(file, HubFile):
        return file.location().size
    with failures_as_bad_input(file):
        return file.stat().st_size


def read_bytes(file: File, start: int, stop: int) -> bytes:
    """Reads a range of a file, which must have all of it."""
    if isinstance(file, HubFile):
        return file.read(start, stop)
    with failures_as_bad_input(file):
        data = read_range(file, start, stop)
    if len(data) != stop - start:
        raise InputError(f"Cannot read {file}: it has changed since it was opened.")
    return data


@contextmanager
def reading_ahead() -> Iterator[None]:
    """Declares that this thread reads whole tensors in reading order, so that the next ones can be fetched early."""
    _this_thread.reads_ahead = True
    try:
        yield
    finally:
        _this_thread.reads_ahead = False


@cache
def _connections() -> ThreadPool:
    """Returns threads that do not delay an exit, as an executor's would while they wait out a rate limit."""
    threads = ThreadPool(REQUESTS_IN_FLIGHT)
    atexit.register(threads.terminate)
    return threads


class _Download:
    """Downloads a region that is contiguous in the file, in the background."""

    def __init__(self, info: TensorInfo, place: FileOffset, region: Slices) -> None:
        file, offset = place
        self._region = region
        self.values = np.empty(extent(region), info.dtype)
        raw = self.values.reshape(-1).view(np.uint8)
        first = sum(span.start * math.prod(info.shape[axis + 1 :]) for axis, span in enumerate(region))
        start = offset + first * self.values.itemsize

        def fetch(at: int) -> None:
            stop = min(at + _REQUEST_BYTES, len(raw))
            raw[at:stop] = np.frombuffer(read_bytes(file, start + at, start + stop), np.uint8)

        self._requests = [_connections().apply_async(fetch, (at,)) for at in range(0, len(raw), _REQUEST_BYTES)]

    def covers(self, region: Slices) -> bool:
        return all(x.start <= y.start and y.stop <= x.stop for x, y in zip(self._region, region, strict=True))

    def part(self, region: Slices) -> np.ndarray:
        for request in self._requests:
            request.get()
        within = tuple(slice(y.start - x.start, y.stop - x.start) for x, y in zip(self._region, region, strict=True))
        return self.values[within or ...]


class RemoteTensors:
    """Reads slices of remote tensors. Several threads may read at once, unless one is `reading_ahead`."""

    def __init__(self, tensors: Mapping[str, TensorInfo], places: Mapping[str, FileOffset]) -> None:
        self._tensors = tensors
        self._places = places
        self._recent = threading.local()
        self._ahead: dict[str, dict[str, _Download]] = {}  # By kind of tensor, with the latest last, and then by name.

    def read(self, name: str, slices: Slices) -> np.ndarray:
        """Reads a slice, by fetching the whole rows that it lies in."""
        region = bounded(slices, self._tensors[name].shape)
        if not math.prod(extent(region)):
            return np.empty(extent(region), self._tensors[name].dtype)
        reads_ahead = getattr(_this_thread, "reads_ahead", False)
        return (self._with_next_tensors(name) if reads_ahead else self._rows(name, region)).part(region)

    def _rows(self, name: str, region: Slices) -> _Download:
        """Keeps a thread's last two downloads, of values and their scales, since other columns are often read next."""
        recent: list[tuple[str, _Download]] = vars(self._recent).setdefault("downloads", [])
        for held, download in recent:
            if held == name and download.covers(region):
                return download
        del recent[:-1]
        single = len([*itertools.takewhile(lambda size: size == 1, extent(region))])
        recent.append((name, self._start(name, region[: single + 1])))
        return recent[-1][1]

    def _start(self, name: str, slices: Slices = ()) -> _Download:
        return _Download(self._tensors[name], self._places[name], bounded(slices, self._tensors[name].shape))

    @cached_property
    def _successors(self) -> dict[str, str]:
        """Maps each tensor to the same one of the next expert or layer."""
        kinds = defaultdict[str, list[str]](list)
        for name in in_reading_order(x for x in self._tensors if is_remote(self._places[x][0])):
            kinds[pattern(name)].append(name)
        return {name: after for names in kinds.values() for name, after in itertools.pairwise(names)}

    def _with_next_tensors(self, name: str) -> _Download:
        """Returns a whole tensor's download, and starts those of its successors."""
        window = [name]
        room = _AHEAD_BYTES
        while (after := self._successors.get(window[-1])) and len(window) <= REQUESTS_IN_FLIGHT:
            if (room := room - self._tensors[after].bytes) < 0:
                break
            window.append(after)
        kept = {x: download for x, download in self._ahead.pop(pattern(name), {}).items() if x in window}
        # The kind before this one always stays, since values alternate with their scales.
        while len(self._ahead) > 1 and self._held_bytes() > _HELD_BYTES - _AHEAD_BYTES:
            del self._ahead[next(iter(self._ahead))]
        downloads = self._ahead[pattern(name)] = {x: kept.get(x) or self._start(x) for x in window}
        return downloads[name]

    def _held_bytes(self) -> int:
        return sum(download.values.nbytes for kind in self._ahead.values() for download in kind.values())
