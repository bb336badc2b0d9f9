"""A feed for one host of several. It reads only the streams that fill its own devices' rows."""

from typing import Any

from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.feed import Feed
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.layout import Layout


def open_feed(dataset: Dataset, layout: Layout, microbatches: int) -> Feed:
    if hosts.count() == 1 or dataset.train is None:
        return Feed(dataset.batches(), layout, microbatches)
    rows = layout.plan.padded_rows(dataset.config.batch.global_batch_size or 0, microbatches)
    shards = layout.by_example((rows,)).addressable_devices_indices_map((rows,)).values()
    mine = sorted({row for shard in shards if shard for row in range(rows)[shard[0]]})
    return SharedFeed(dataset.batches(mine), layout, microbatches, rows)


class SharedFeed(Feed):
    """A host whose streams have ended gives empty rows until all have. A bad row on one host stops them all."""

    _epoch = 0  # The furthest of any host's streams.

    def next(self, state: Any) -> Any | None:
        news: dict[str, Any] = {}
        try:
            batch = super().next(state)
        except InputError as error:
            batch, news["error"] = None, str(error)
        if self._position.get("has_ended"):
            news["has_ended"] = True
        if self._position["epoch"] > self._epoch:
            news["epoch"] = self._position["epoch"]
        heard = hosts.exchange(news or None)
        if errors := [f"On host{host}: {told['error']}" for host, told in heard.items() if "error" in told]:
            raise InputError(errors[0])
        self._epoch = max([self._epoch, *(told.get("epoch", 0) for told in heard.values())])
        return None if sum("has_ended" in told for told in heard.values()) == hosts.count() else batch

    def position(self) -> dict[str, Any]:
        return self._position | {"epoch": self._epoch}


def whole_position(position: dict[str, Any]) -> dict[str, Any]:
    """Every stream's cursor, as one host would store it. Hosts that share a stream have the same."""
    if hosts.count() == 1 or "streams" not in position:
        return position
    cursors = [next(filter(None, held)) for held in zip(*hosts.exchange(position["streams"]).values(), strict=True)]
    return {name: value for name, value in position.items() if name != "has_ended"} | {"streams": cursors}
