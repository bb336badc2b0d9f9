"""Implements `maxdeck data stats`: how much data a job has, how long its documents are, and the steps of an epoch."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from maxdeck.engine import notices
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.loader.batches import PackedBatches, rows_and_known
from maxdeck.engine.data.loader.shards import Shards
from maxdeck.engine.data.loader.streams import shuffled
from maxdeck.engine.data.readers.documents import BadRowError

SAMPLED_TOKENS = 4_000_000
_NAMED_BAD_ROWS = 20
_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
Show = Callable[[str, int, int], None]


def data_stats(dataset: Dataset, show: Show, *, reads_all: bool) -> dict[str, Any]:
    """Returns the statistics of each training set. Without `reads_all`, large ones are estimated from a sample."""
    config = dataset.config
    total = sum(weight for _, weight in dataset.mixture)
    sets: list[dict[str, Any]] = [
        {"path": shards.name, "weight": weight / total} | _of_one(shards, config, show, reads_all)
        for shards, weight in dataset.mixture
    ]
    for found in sets:
        rows = config.batch.global_batch_size * found["weight"]
        if len(sets) > 1 or not found["is_exact"]:
            found["steps_per_epoch"] = math.ceil(found["rows"] / rows) if rows else None
    shape = {"global_batch_size": config.batch.global_batch_size, "max_target_length": config.data.max_target_length}
    return shape | {"held_out_documents": dataset.held_out_documents, "data_sets": sets}


def _of_one(shards: Shards, config: BatchedConfig, show: Show, reads_all: bool) -> dict[str, Any]:
    lengths, bad_rows, share = _lengths(shards, show, math.inf if reads_all else SAMPLED_TOKENS)
    sizes, counts = np.array(sorted((+lengths).items()) or [(0, 0)]).T
    ranks = np.cumsum(counts)
    rows, steps, padding = _packed(shards, config, reads_all=share == 1)
    targets = int((sizes - 1) @ counts) / share
    length = config.data.max_target_length
    return {
        "is_exact": share == 1,
        "documents": round(int(ranks[-1]) / share),
        "tokens": round(int(sizes @ counts) / share),
        "lengths": {name: int(sizes[np.searchsorted(ranks, q * ranks[-1])]) for name, q in _QUANTILES.items()},
        "longer_than_a_row": int(counts[sizes > length + 1].sum()) / max(1, int(ranks[-1])),
        "padding": padding,
        "rows": rows if share == 1 else round(targets / length / (1 - padding)),
        "steps_per_epoch": steps,
        "bad_rows": round(bad_rows.total() / share),
        "first_bad_rows": [*filter(None, bad_rows)],
    }


def _lengths(shards: Shards, show: Show, most_tokens: float) -> tuple[Counter[int], Counter[str], float]:
    """Returns how many documents have each length, the bad rows, and the share of the data that was read."""
    lengths = Counter[int]()
    bad_rows = Counter[str]()
    tokens = 0
    for number in range(len(shards)):
        corpus = shards[number]
        for done in range(len(corpus)):
            if tokens > most_tokens:
                return lengths, bad_rows, (number + done / len(corpus)) / shards.scale
            if done % 1000 == 0:
                show(f"reading {number + 1} of {len(shards)}" if len(shards) > 1 else "reading", done, len(corpus))
            try:
                size = len(corpus[done if most_tokens == math.inf else shuffled(done, len(corpus), 0)])
                lengths[size] = lengths[size] + (size > 0)
                tokens = tokens + size
            except BadRowError as error:
                bad_rows[str(error) if len(bad_rows) < _NAMED_BAD_ROWS else ""] += 1
    return lengths, bad_rows, 1.0


def _packed(shards: Shards, config: BatchedConfig, *, reads_all: bool) -> tuple[int, int, float]:
    """Returns the rows, steps and share of padding as the job packs them. A sample uses one data stream."""
    once = config.updated(num_epoch=1, max_bad_rows=2**31 - 1).reset(["mixture_weights"])
    rows_each = config.batch.global_batch_size
    length = config.data.max_target_length
    if not reads_all:
        once = once.updated(data_streams=1, enable_rampup_batch_size=False)
        shards = Shards(shards.name, shards.first)
    rows = steps = filled = 0
    with notices.suppressed():
        sample = None if reads_all else math.ceil(max(256, SAMPLED_TOKENS / 4 / length) / rows_each)
        for batch, _ in map(rows_and_known, itertools.islice(PackedBatches([(shards, 1)], once), sample)):
            held = np.count_nonzero(batch.segments.reshape(rows_each, -1), 1)
            rows += int(np.count_nonzero(held))
            steps += 1
            filled += held.sum() / batch.segments[0].size
    return int(rows), steps, 1 - float(filled) / max(1, int(rows))
