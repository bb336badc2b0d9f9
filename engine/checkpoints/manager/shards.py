"""Chooses which host saves each shard, and copies a host's shards from its devices within a limit of memory."""

import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from maxdeck.engine.checkpoints.batching import batched_by_size
from maxdeck.engine.checkpoints.reader import Shape, Slices, bounded
from maxdeck.engine.layers.state import Arrays

_BATCH_BYTES = 4 * 2**30
_BATCHES_AT_ONCE = 2  # The second keeps the connections busy while the first one's last files finish.


class Shard(NamedTuple):
    """Holds one region of an array, on a device or on the host."""

    key: str
    region: Slices
    values: jax.Array | np.ndarray


def shards_to_save(arrays: Arrays, *, is_shared: bool) -> list[Shard]:
    """Returns the shards that this host saves, each once.

    If the checkpoint `is_shared`, a shard that several hosts hold goes to the one that has the least to write so far.
    Every host computes the same assignment. Otherwise this host saves all that it holds.
    """
    assigned_bytes = Counter[int]()
    shards = []
    for key, array in arrays.items():
        local = {str(shard.index): shard for shard in array.addressable_shards}
        size = array.addressable_shards[0].data.nbytes
        for index, processes in _holders(array.sharding, array.shape).items():
            writer = min(processes, key=assigned_bytes.__getitem__)
            assigned_bytes[writer] += size
            if index in local and (writer == jax.process_index() or not is_shared):
                shards.append(Shard(key, bounded(local[index].index, array.shape), local[index].data))
    return shards


@lru_cache(1024)
def _holders(sharding: Any, shape: Shape) -> dict[str, list[int]]:
    """Returns the processes that hold each distinct shard, by the text of its index."""
    holders = defaultdict(list)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[str(index)].append(device.process_index)
    return holders


class ShardQueue:
    """Passes shards from the training thread to the writing thread, in batches.

    At most `limit_bytes` of them are in host memory at once, or one shard if that is larger.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.batch_bytes = min(_BATCH_BYTES, limit_bytes // (_BATCHES_AT_ONCE + 1))
        self._limit = limit_bytes
        self._batches: queue.SimpleQueue[tuple[list[Shard], int] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._held_bytes = 0
        self._is_complete = False
        self._is_cancelled = False

    def put_all(self, shards: Sequence[Shard]) -> None:
        """Copies the shards to the host. When the limit is reached, it waits for earlier ones to be written."""
        try:
            for batch in batched_by_size(shards, lambda shard: shard.values.nbytes, self.batch_bytes):
                size = sum(shard.values.nbytes for shard in batch)
                if not self._reserve(size):
                    return
                self._batches.put((_on_host(batch), size))
            self._is_complete = True
        finally:
            self._batches.put(None)

    def write_all(self, write: Callable[[list[Shard]], None]) -> None:
        """Calls `write` on each batch as it arrives. It returns or raises only when no call is still running."""

        def write_and_release(batch: list[Shard], size: int) -> None:
            try:
                if not self._is_cancelled:
                    write(batch)
            except BaseException:
                self.cancel()
                raise
            finally:
                batch.clear()
                self._release(size)

        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "checkpoint") as threads:
            for outcome in [threads.submit(write_and_release, *item) for item in iter(self._batches.get, None)]:
                outcome.result()
        if not self._is_complete:
            raise OSError("the arrays could not be copied from the devices")

    def cancel(self) -> None:
        """Makes `put_all` return without copying the remaining shards."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify()

    def _reserve(self, size: int) -> bool:
        with self._changed:
            while self._held_bytes and self._held_bytes + size > self._limit and not self._is_cancelled:
                self._changed.wait()
            self._held_bytes += size
            return not self._is_cancelled

    def _release(self, size: int) -> None:
        with self._changed:
            self._held_bytes -= size
            self._changed.notify()


def _on_host(shards: list[Shard]) -> list[Shard]:
    # An array keeps its host copy for as long as it lives, so the copy is made through a short-lived alias.
    aliases = [_alias(shard.values) for shard in shards]
    for alias in aliases:
        alias.copy_to_host_async()
    copies = (
        # NumPy would share an offloaded array's memory, which the next step could then not donate.
        np.array(alias, copy=True if alias.sharding.memory_kind == "pinned_host" else None)
        for alias in aliases
    )
    return [shard._replace(values=copy) for shard, copy in zip(shards, copies, strict=True)]


def _alias(array: jax.Array | np.ndarray) -> jax.Array:
    assert isinstance(array, jax.Array)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
