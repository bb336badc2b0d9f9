"""Groups the arrays of a transfer into batches, and bounds how far the transfer runs ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yields runs of items whose sizes add up to at most `limit`. A larger item is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def started_ahead(transfers: Iterable[T], size_of: Callable[[T], int], ahead: int) -> Iterator[T]:
    """Yields transfers in order, each once later ones of at least the size `ahead` are under way.

    Taking an item from `transfers` must start it.
    """
    started = deque[tuple[T, int]]()
    held = 0
    for transfer in transfers:
        started.append((transfer, size_of(transfer)))
        held += started[-1][1]
        while held - started[0][1] >= ahead:
            held -= started[0][1]
            yield started.popleft()[0]
    while started:
        yield started.popleft()[0]
