"""Moves tensors through memory a few blocks at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from maxdeck.engine.checkpoints.reader import FLOATS, Reader, Slices, TensorInfo, as_contiguous, pattern
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

Advance = Callable[[int], None]  # Reports progress: it is called with each block's size in bytes.
_BLOCKS_IN_FLIGHT = 4
T = TypeVar("T")


class RetypedReader:
    """Lists some of a reader's tensors with other dtypes, to which a writer then casts them."""

    def __init__(self, reader: Reader, dtypes: dict[str, str]) -> None:
        self.read = reader.read
        self._tensors = {
            name: TensorInfo(shape, dtypes.get(name, dtype)) for name, (shape, dtype) in reader.list().items()
        }

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors with their new dtypes."""
        return self._tensors


class AveragedReader:
    """Reads the mean of several models that have the same tensors."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self.list = readers[0].list

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Returns the mean of a slice in float32. It is summed in float64."""
        total = self._readers[0].read(name, slices).astype(np.float64)
        for reader in self._readers[1:]:
            total += reader.read(name, slices).astype(np.float32, copy=False)
        return (total / len(self._readers)).astype(np.float32)


def as_stored(name: str, block: np.ndarray, dtype: str) -> np.ndarray:
    """Casts a block to a dtype in C order. Raises on overflow, and gives a notice if the source is not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = as_contiguous(block, dtype)
        if dtype in FLOATS and not _is_finite(result):
            if np.isinf(result).sum() > np.isinf(block).sum():
                raise InputError(f"{name} has values beyond what {dtype} can hold. Use a wider --dtype.")
            notice(
                f"The source has NaN or infinity in {pattern(name)}, which is copied. `inspect --stats` counts them."
            )
    return result


def _is_finite(block: np.ndarray) -> bool:
    """Returns whether all values are finite, by comparing bits, which is far faster for the 16-bit types.

    Apart from the sign, only NaN and infinity have bits as large as infinity's.
    """
    infinity = np.array(np.inf, block.dtype).view(f"u{block.itemsize}")
    bits = block.reshape(-1).view(infinity.dtype)
    signed = bits.view(f"i{block.itemsize}")
    return bool(signed.max(initial=0) < infinity and bits.max(initial=0) < infinity + (1 << 8 * block.itemsize - 1))


def raw(block: np.ndarray) -> memoryview:
    """Returns the bytes of a contiguous block, without a copy."""
    return block.reshape(-1).view(np.uint8).data


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Runs jobs in a few threads, and yields their results in order.

    The caller's thread makes each job, and so does all the reading. The other threads cast, checksum and write.
    """
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(_BLOCKS_IN_FLIGHT) as threads:
        for job in jobs:
            pending.append(threads.submit(job))
            if len(pending) >= _BLOCKS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
