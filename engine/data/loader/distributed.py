"""Prefetches batches whose data streams several hosts or workers read, and makes the hosts agree on data errors.

Each host reads only the streams that fill its own devices' rows.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.loader.batches import Batches
from maxdeck.engine.data.loader.positions import Position, bad_rows_by_stream, bad_rows_per_epoch, merged, to_store
from maxdeck.engine.data.loader.prefetch import Prefetcher
from maxdeck.engine.data.loader.workers import WorkerBatches
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError, LoaderError
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout

T = TypeVar("T")


def open_prefetcher(dataset: Dataset, tokenizer: Tokenizer | None, layout: Layout, microbatches: int) -> Prefetcher:
    """Returns the prefetcher of this host's rows of the training batches, using worker processes if asked."""
    if not dataset.mixture:
        return Prefetcher(dataset.batches(), layout, microbatches)
    data = dataset.config.data
    rows = dataset.config.batch.global_batch_size or 0
    mine = [*range(rows)]
    padded = 0
    if hosts.count() > 1:
        padded = layout.plan.padded_rows(rows, microbatches)
        shards = layout.by_example((padded,)).addressable_devices_indices_map((padded,)).values()
        mine = sorted({row for shard in shards if shard for row in range(padded)[shard[0]]})
    has_workers = data.grain_worker_count and mine[0] < rows
    batches = dataset.annotated(WorkerBatches(dataset, tokenizer, mine)) if has_workers else dataset.batches(mine)
    return DistributedPrefetcher(batches, layout, microbatches, padded, data.max_bad_rows)


class DistributedPrefetcher(Prefetcher):
    """Prefetches one host's rows, and agrees with the other hosts at each step.

    A host whose streams have ended gives empty rows until all have. A bad row on one host stops them all.
    """

    def __init__(self, batches: Batches, layout: Layout, microbatches: int, rows: int, max_bad_rows: int) -> None:
        super().__init__(batches, layout, microbatches, rows)
        self._epoch = 0  # The furthest of any host's streams.
        self._max_bad_rows = max_bad_rows
        self._bad_rows: dict[int, dict[str, list[int]]] = {}  # What each host last reported of its streams.

    def next(self, state: Any) -> Any | None:
        """Returns the next batch, or None once every host's data has ended. Any host's error is raised on all."""
        update: dict[str, Any] = {}
        try:
            batch = super().next(state)
        except (InputError, LoaderError) as error:
            if hosts.count() == 1:
                raise
            batch = None
            update = _as_message(error)
        reports = hosts.exchange(update | self._update() or None, topic="data")
        _raise_first_error(reports)
        self._epoch = max([self._epoch, *(report.get("epoch", 0) for report in reports.values())])
        self._bad_rows |= {host: report["bad_rows"] for host, report in reports.items() if "bad_rows" in report}
        if (most := max(self._skipped(), default=0)) > self._max_bad_rows > 0:
            raise InputError(
                f"{most} rows are bad, over max_bad_rows={self._max_bad_rows}. `maxdeck data stats` lists them."
            )
        return None if sum("has_ended" in report for report in reports.values()) == hosts.count() else batch

    def _update(self) -> dict[str, Any]:
        update: dict[str, Any] = {"has_ended": True} if self._position.get("has_ended") else {}
        if self._position["epoch"] > self._epoch:
            update["epoch"] = self._position["epoch"]
        if self._max_bad_rows:
            own = bad_rows_by_stream(self._position)
            if own != self._bad_rows.get(hosts.index(), {}):
                update["bad_rows"] = own
        return update

    def _skipped(self) -> list[int]:
        return bad_rows_per_epoch({name: x for report in self._bad_rows.values() for name, x in report.items()})

    def position(self) -> Position:
        """Returns this host's position, with the epoch and the count of bad rows of all hosts."""
        counted = {"bad_rows": sum(self._skipped())} if self._max_bad_rows else {}
        return self._position | {"epoch": self._epoch, "logged": self._position["logged"] | counted}


def whole_position(position: Position) -> Position:
    """Gathers every host's cursors into the position that a single host would store."""
    return (
        to_store(merged([*hosts.exchange(position, topic="data position").values()]))
        if "streams" in position
        else position
    )


@contextmanager
def sharing_data_errors() -> Iterator[None]:
    """Raises one host's data error on every host, so that all of them go on to save together."""
    message = None
    try:
        yield
    except (InputError, LoaderError) as error:
        if hosts.count() == 1:
            raise
        message = _as_message(error)
    _raise_first_error(hosts.exchange(message, topic="data error"))


def read_together(items: Iterable[T]) -> Iterator[T]:
    """Yields each item once every host has read it, so that no host enters a collective that another will miss."""
    remaining = iter(items)
    while True:
        with sharing_data_errors():
            item = next(remaining, None)
        if item is None:
            return
        yield item


def _as_message(error: InputError | LoaderError) -> dict[str, Any]:
    return {"error": str(error), "is_bad_input": isinstance(error, InputError)}


def _raise_first_error(reports: dict[int, dict[str, Any]]) -> None:
    for host, report in reports.items():
        if "error" in report:
            raise (InputError if report["is_bad_input"] else LoaderError)(f"On host{host}: {report['error']}")
