"""Prefetches batches whose data streams several hosts or workers read, and makes the hosts agree on data errors.

Each host reads only the streams that fill its own devices' rows.
"""

import shutil
import tempfile
from typing import Any, NamedTuple

from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.loader.batches import Batches
from maxdeck.engine.data.loader.positions import Position, bad_rows_by_stream, bad_rows_per_epoch, merged, to_store
from maxdeck.engine.data.loader.prefetch import PREFETCHED_BATCHES, Prefetcher
from maxdeck.engine.data.loader.workers import WorkerBatches
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError, LoaderError
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.host_flag import HostFlag
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.text import size


def rows_of_this_host(rows: int, layout: Layout, microbatches: int) -> tuple[list[int], int]:
    """Returns the rows of a batch that this host's devices hold, and the size of the batch with its padding rows.

    A single host gets every row and a size of 0, since it pads its batches as it moves them to the devices.
    """
    if hosts.count() == 1:
        return [*range(rows)], 0
    padded = layout.plan.padded_rows(rows, microbatches)
    shards = layout.by_example((padded,)).addressable_devices_indices_map((padded,)).values()
    return sorted({row for shard in shards if shard for row in range(padded)[shard[0]]}), padded


def open_prefetcher(dataset: Dataset, tokenizer: Tokenizer | None, layout: Layout, microbatches: int) -> Prefetcher:
    """Returns the prefetcher of this host's rows of the training batches, using worker processes if asked."""
    if not dataset.mixture:
        return Prefetcher(dataset.batches(), layout, microbatches)
    data = dataset.config.data
    rows = dataset.config.batch.global_batch_size or 0
    mine, padded = rows_of_this_host(rows, layout, microbatches)
    _require_scratch_space(dataset, mine)
    has_workers = data.grain_worker_count and mine[0] < rows
    batches = dataset.annotated(WorkerBatches(dataset, tokenizer, mine)) if has_workers else dataset.batches(mine)
    return DistributedPrefetcher(batches, layout, microbatches, padded, data.max_bad_rows)


def _require_scratch_space(dataset: Dataset, own_rows: list[int]) -> None:
    """Refuses streamed data whose open shards would fill TMPDIR, which might happen only hours into the run."""
    rows = dataset.config.batch.global_batch_size
    rows_each = rows // (dataset.config.data.data_streams or 1)
    streams = len({row // rows_each for row in own_rows if row < rows})
    needed = sum(shards.scratch_bytes(streams) for shards, _ in dataset.mixture) if streams else 0
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"This host's {streams} data stream(s) keep up to {size(needed)} of shards in {folder}, which has "
            f"{size(free)} free. Set TMPDIR to a larger disk, lower data_streams, or use smaller files."
        )


class _Read(NamedTuple):
    """Holds the result of reading one batch on this host."""

    batch: Any
    position: Position
    news: dict[str, Any]  # What the other hosts must know before the batch is used. It is usually empty.


class DistributedPrefetcher(Prefetcher):
    """Prefetches one host's rows, and agrees with the other hosts on errors, epochs and the end of the data.

    A host whose streams have ended gives empty rows until all have. A bad row on one host stops them all.

    Each host reads one batch ahead, and sets a `HostFlag` if it has news of it. So by the time that the batch is due,
    all know whether to exchange anything.
    """

    def __init__(
        self,
        batches: Batches,
        layout: Layout,
        microbatches: int,
        rows: int,
        max_bad_rows: int,
        depth: int = PREFETCHED_BATCHES,
    ) -> None:
        super().__init__(batches, layout, microbatches, rows, depth)
        self._epoch = 0  # The furthest of any host's streams.
        self._max_bad_rows = max_bad_rows
        self._bad_rows: dict[int, dict[str, list[int]]] = {}  # What each host last reported of its streams.
        self._has_ended = dict.fromkeys(range(hosts.count()), False)
        self._has_news = HostFlag(layout.mesh)
        self._ahead: _Read | None = None

    def next(self, state: Any) -> Any | None:
        """Returns the next batch, or None once every host's data has ended. Any host's error is raised on all."""
        batch, position, news = self._ahead or self._read()
        self._move_to(position)
        if self._has_news.receive():
            self._apply(hosts.exchange(news or None, topic="data"))
        if all(self._has_ended.values()):
            return None
        self._ahead = self._read() if hosts.count() > 1 else None
        return batch

    def _read(self) -> _Read:
        try:
            batch, position = self._take() or (None, self._position)
            read = _Read(batch, position, self._news(position, has_batch=batch is not None))
        except (InputError, LoaderError) as error:
            if hosts.count() == 1:
                raise
            read = _Read(None, self._position, {"error": str(error), "is_bad_input": isinstance(error, InputError)})
        self._has_news.send(bool(read.news))
        return read

    def _news(self, position: Position, *, has_batch: bool) -> dict[str, Any]:
        """Returns how a position differs from what the hosts have agreed on."""
        news: dict[str, Any] = {}
        has_ended = not has_batch or position.get("has_ended", False)
        if has_ended != self._has_ended[hosts.index()]:
            news["has_ended"] = has_ended
        if position.get("epoch", 0) > self._epoch:
            news["epoch"] = position["epoch"]
        if self._max_bad_rows:
            own = bad_rows_by_stream(position)
            if own != self._bad_rows.get(hosts.index(), {}):
                news["bad_rows"] = own
        return news

    def _apply(self, reports: dict[int, dict[str, Any]]) -> None:
        """Takes in every host's news. Raises the first host's error, or if all together have too many bad rows."""
        for host, report in reports.items():
            if "error" in report:
                raise (InputError if report["is_bad_input"] else LoaderError)(f"On host{host}: {report['error']}")
            self._epoch = max(self._epoch, report.get("epoch", 0))
            self._has_ended[host] = report.get("has_ended", self._has_ended[host])
            if "bad_rows" in report:
                self._bad_rows[host] = report["bad_rows"]
        if (most := max(self._skipped(), default=0)) > self._max_bad_rows > 0:
            raise InputError(
                f"{most} rows are bad, over max_bad_rows={self._max_bad_rows}. `maxdeck data stats` lists them."
            )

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
