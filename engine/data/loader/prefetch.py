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


class Source(Protocol):
    """Where the loop gets its batches: any pytree with the example axis first."""

    waits_for: str  # The name under which the time in `next` is logged.

    def next(self, state: Any) -> Any | None:
        """None when the data has ended. A source that generates its data reads the weights in `state`."""

    def is_ready(self) -> bool:
        """Whether `next` would return at once."""

    def position(self) -> dict[str, Any]:
        """As of the last batch that `next` returned."""

    def restore(self, position: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def to_devices(batch: Any, layout: Layout, microbatches: int, rows: int = 0) -> Any:
    """Adds empty rows until every device has as many in each microbatch, so that any batch runs on any mesh.

    With `rows`, the batch is this host's part of one that has so many, the empty ones included.
    """

    def place(x: np.ndarray) -> jax.Array:
        if not rows and (extra := layout.plan.padded_rows(len(x), microbatches) - len(x)):
            x = np.concatenate([x, np.zeros((extra, *x.shape[1:]), x.dtype)])
        shape = (rows or len(x), *x.shape[1:])
        if hosts.count() > 1:
            return jax.make_array_from_process_local_data(layout.by_example(shape), x, shape)
        return jax.device_put(x, layout.by_example(shape))

    return jax.tree.map(place, batch)


class Feed:
    """A `Source` over fixed batches. An error in the reading thread is raised by `next`, in its turn."""

    waits_for = "data_seconds"

    def __init__(self, batches: Batches, layout: Layout, microbatches: int, rows: int = 0) -> None:
        self._batches = batches
        self._placing = (layout, microbatches, rows)
        self._position = batches.position()
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._fill, name="prefetch", daemon=True)

    def next(self, state: Any) -> Any | None:
        if self._thread.ident is None:
            self._thread.start()
        if self._ready.empty():
            self._wake.set()
        item = self._ready.get()
        if item is None or isinstance(item, BaseException):
            self._ready.put(item)  # The end, or the error, stands for later calls too.
            if item:
                raise item
            return None
        batch, position = item
        if position.get("epoch") and not self._position.get("epoch"):
            notice("The data has run out, and repeats from here on. Each step's `epoch` counts the passes from 0.")
        self._position = position
        return batch

    def is_ready(self) -> bool:
        if is_empty := self._ready.empty():
            self._wake.set()
        return not is_empty

    def position(self) -> dict[str, Any]:
        return self._position

    def restore(self, position: dict[str, Any]) -> None:
        self._batches.restore(position)
        self._position = self._batches.position()

    def close(self) -> None:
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
                while self._ready.qsize() >= PREFETCHED_BATCHES and not self._closing:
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
