"""Prefetches the evaluation batches, of which each host reads only its own devices' rows."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.loader.distributed import DistributedPrefetcher, rows_of_this_host
from maxdeck.engine.parallel.mesh import Layout

_PREFETCHED_BATCHES = 2  # The training batches that were prefetched are on the devices too.


def evaluation_batches(dataset: Dataset, layout: Layout, microbatches: int) -> Iterator[Any]:
    """Yields up to `eval_steps` batches on the devices. Every host must iterate, and a data error is raised on all."""
    config = dataset.config
    own_rows, padded = rows_of_this_host(config.batch.global_batch_size, layout, microbatches)
    given = 0
    for batches in dataset.evaluation_sets(own_rows):
        source = DistributedPrefetcher(
            batches, layout, microbatches, padded, config.data.max_bad_rows, _PREFETCHED_BATCHES
        )
        with closing(source):
            while (batch := source.next(None)) is not None:
                yield batch
                given += 1
                if given == config.run.eval_steps:
                    return
