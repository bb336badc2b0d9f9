"""Reads batches in worker processes. Each reads some of the data streams, so any number gives the same batches."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from maxdeck.engine import notices
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.dataset import Dataset, open_dataset
from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras, padding_share, rows_and_known
from maxdeck.engine.data.loader.positions import Position, merged
from maxdeck.engine.data.loader.processes import DataWorker, Message, serve, usable_cores
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError


class WorkerBatches:
    """Yields the same batches as `Dataset.batches(part)`, assembled from the workers' rows."""

    def __init__(self, dataset: Dataset, tokenizer: Tokenizer | None, part: Sequence[int]) -> None:
        data = dataset.config.data
        rows = dataset.config.batch.global_batch_size
        assert rows and data.data_streams and data.max_target_length
        rows_each = rows // data.data_streams
        asked = data.grain_worker_count
        streams = sorted({row // rows_each for row in part if row < rows})
        count = min(len(streams), asked if asked > 0 else math.ceil(usable_cores() / 2))
        if count < asked:
            notices.notice(f"This host reads {count} of the data_streams, so it starts {count} worker(s), not {asked}.")
        worker_of = {stream: number % count for number, stream in enumerate(streams)}
        self._places = [[n for n, row in enumerate(part) if worker_of.get(row // rows_each) == w] for w in range(count)]
        self._dataset = dataset
        self._part = part
        self._files = tokenizer.files() if tokenizer else {}
        self._row_shape = (*dataset.config.kind.example_shape, data.max_target_length)
        self._stored: Position = {"batches": 0}
        self._position = dataset.batches(part).position()
        self._workers: list[DataWorker] = []

    def __iter__(self) -> Iterator[Batch | BatchWithExtras]:
        self._workers = [DataWorker(__name__, self._dataset.config, self._files) for _ in self._places]
        for worker, places in zip(self._workers, self._places, strict=True):
            worker.ask(part=[self._part[n] for n in places], position=self._stored, identity=self._dataset.identity())
        blank = self._dataset.blank_media(len(self._part))
        while True:
            fields = np.zeros((len(Batch._fields), len(self._part), *self._row_shape), np.int32)
            positions = []
            media = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), blank)
            for worker, places in zip(self._workers, self._places, strict=True):
                position, payload = worker.reply()
                start = 0
                for array in (*fields, *jax.tree.leaves(media)):
                    own = np.frombuffer(payload, array.dtype, len(places) * array[0].size, start)
                    array[places] = own.reshape(-1, *array.shape[1:])
                    start = start + own.nbytes
                positions.append(position)
            batch = Batch(*fields)._replace(weights=fields[-1].astype(np.float32))
            whole = {
                "has_ended": all(x["has_ended"] for x in positions),
                "logged": {"padding": padding_share(batch.segments)},
            }
            self._position = merged(positions) | whole
            yield batch if media is None else BatchWithExtras(batch, media)

    def position(self) -> Position:
        """Returns the workers' merged position after the latest batch."""
        return self._position

    def restore(self, position: Position) -> None:
        """Sets the position from which the workers will start."""
        own = self._dataset.batches(self._part)
        own.restore(position)  # Done here, so that a change of the data is reported only once.
        self._position = self._stored = own.position()

    def close(self) -> None:
        """Ends the worker processes."""
        for worker in self._workers:
            worker.close()


def _read(config: Config, tokenizer: Tokenizer | None, requests: Iterator[Message]) -> Iterator[Message]:
    request, _ = next(requests)
    with notices.suppressed():
        dataset = open_dataset(BatchedConfig.of(config), tokenizer)
    if dataset.identity() != request["identity"]:
        raise InputError("The data changed while the job was starting. Leave data files unchanged in a run.")
    batches = dataset.batches(request["part"])
    batches.restore(request["position"])
    for rows, media in map(rows_and_known, batches):
        yield batches.position(), b"".join(x.tobytes() for x in (np.array(rows, np.int32), *jax.tree.leaves(media)))


if __name__ == "__main__":
    serve(_read)
