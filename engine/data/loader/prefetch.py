"""Moves batches to the devices ahead of the step that needs them."""

import queue
import threading
from typing import Any, Protocol

import jax
import numpy as np

from maxdeck.engine.data.loader.batches import Batches
from maxdeck.engine.errors import InputError, LoaderError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout

PREFETCHED_BATCHES = 8
_CLOSING_SECONDS = 5


class BatchSource(Protocol):
    """Supplies the training loop's batches, each any pytree with the example axis first."""

    waits_for: str  # The name under which the time in `next` is logged.

    def next(self, state: Any) -> Any | None:
        """Returns the next batch, or None at the end. A source that generates data reads the weights in `state`."""

    def is_ready(self) -> bool:
        """Returns whether `next` would return at once."""

    def position(self) -> dict[str, Any]:
        """Returns the position after the last batch that `next` returned, as JSON data."""

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a stored position. It is called before the first batch."""

    def close(self) -> None:
        """Stops any background work."""


def to_devices(batch: Any, layout: Layout, microbatches: int, rows: int = 0) -> Any:
    """Puts a batch on the devices, with empty rows added so that it divides evenly on any mesh.

    With `rows`, the batch is this host's part of one that has so many, the empty ones included.
    """

    def place(x: np.ndarray) -> jax.Array:
        extra = 0 if rows else layout.plan.padded_rows(len(x), microbatches) - len(x)
        if extra:
            x = np.concatenate([x, np.zeros((extra, *x.shape[1:]), x.dtype)])
        shape = (rows or len(x), *x.shape[1:])
        if hosts.count() > 1:
            return jax.make_array_from_process_local_data(layout.by_example(shape), x, shape)
        return jax.device_put(x, layout.by_example(shape))

    return jax.tree.map(place, batch)


class Prefetcher:
    """Reads batches and moves them to the devices in a thread. An error there is raised by `next`, in its turn."""

    waits_for = "data_seconds"

    def __init__(
        self, batches: Batches, layout: Layout, microbatches: int, rows: int = 0, depth: int = PREFETCHED_BATCHES
    ) -> None:
        self._depth = depth
        self._batches = batches
        self._placing = (layout, microbatches, rows)
        self._position = batches.position()
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._fill, name="prefetch", daemon=True)

    def next(self, state: Any) -> Any | None:
        """Waits for the next batch, or returns None at the end."""
        batch, position = self._take() or (None, self._position)
        self._move_to(position)
        return batch

    def _take(self) -> tuple[Any, dict[str, Any]] | None:
        """Waits for a batch and the position after it, or returns None at the end. The first call starts the thread."""
        if self._thread.ident is None:
            self._thread.start()
        if self._ready.empty():
            self._wake.set()
        item = self._ready.get()
        if item is None or isinstance(item, BaseException):
            self._ready.put(item)  # The end, or the error, stands for later calls too.
            if item:
                raise item
        return item

    def _move_to(self, position: dict[str, Any]) -> None:
        if position.get("epoch") and not self._position.get("epoch"):
            notice("The data has run out, and repeats from here on. Each step's `epoch` counts from 0.")
        self._position = position

    def is_ready(self) -> bool:
        """Returns whether a batch is waiting, and otherwise wakes the thread."""
        if is_empty := self._ready.empty():
            self._wake.set()
        return not is_empty

    def position(self) -> dict[str, Any]:
        """Returns the position after the last batch that `next` returned, not the last one prefetched."""
        return self._position

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a stored position. It must be called before `next`."""
        self._batches.restore(position)
        self._position = self._batches.position()

    def close(self) -> None:
        """Closes the batches, and waits a few seconds for the thread to end."""
        self._closing = True
        self._wake.set()
        self._batches.close()
        if self._thread.is_alive():
            self._thread.join(_CLOSING_SECONDS)  # It may be in a long download.

    def _fill(self) -> None:
        try:
            for batch in self._batches:
                if self._closing:
                    return
                self._ready.put((to_devices(batch, *self._placing), self._batches.position()))
                # Polls unless the loop is starved. Waking at each batch taken would seize the interpreter lock
                # just as the loop is dispatching its step.
                while self._ready.qsize() >= self._depth and not self._closing:
                    self._wake.wait(0.02)
                    self._wake.clear()
                if self._closing:
                    return
            self._ready.put(None)
        except (InputError, LoaderError, jax.errors.JaxRuntimeError) as error:
            self._ready.put(error)
        except BaseException as error:
            failure = LoaderError(f"Reading the data failed ({type(error).__name__}: {first_line(error)}).")
            failure.__cause__ = error
            self._ready.put(failure)
