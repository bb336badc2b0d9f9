"""Documents to packed batches, in an order that does not depend on the hardware.

The data is a fixed number of streams. Each takes its share of every epoch's shuffled documents, packs them alone,
and fills its own rows of each batch.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grain
import numpy as np

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

PADDING = -1  # In a document, the weight of the places after the end of the shorter of two answers.


class Batch(NamedTuple):
    """Each [rows, length], or for pairs [rows, 2, length]. Padding is told by its segment, never by a token's id."""

    tokens: Any
    targets: Any
    positions: Any  # From 0 in each document.
    segments: Any  # 1, 2, ... for the documents of a row; 0 for padding.
    weights: Any  # Of each target in the loss.


class WithKnown(NamedTuple):
    rows: Batch
    known: Any  # What a frozen model made of them.


def rows_and_known(batch: Batch | WithKnown) -> tuple[Batch, Any]:
    return batch if isinstance(batch, WithKnown) else (batch, None)


class Batches(Protocol):
    """Batches on the host, in a fixed order. A position is plain JSON data."""

    def __iter__(self) -> Iterator[Any]: ...

    def position(self) -> dict[str, Any]: ...

    def restore(self, position: dict[str, Any]) -> None: ...


class Annotated:
    def __init__(self, batches: Batches, known: Callable[[Batch], Any]) -> None:
        self._batches, self._known = batches, known
        self.position, self.restore = batches.position, batches.restore

    def __iter__(self) -> Iterator[WithKnown]:
        return (WithKnown(batch, self._known(batch)) for batch in self._batches)


@dataclass
class SplitIntoRows(grain.experimental.FlatMapTransform):
    """Pairs each token with the next before cutting, so that no target is lost at a cut."""

    length: int

    def flat_map(self, document: np.ndarray) -> list[dict[str, np.ndarray]]:
        ids, weights = np.moveaxis(document, -1, 0) if document.ndim > 1 else (document, np.ones_like(document))
        pairs = np.stack([ids[:-1], ids[1:], weights[1:]], -1)  # With the target's weight.
        return [{"pairs": pairs[start : start + self.length]} for start in range(0, len(pairs), self.length)]


class Cursor(NamedTuple):
    """A stream's place. It is stored in our own terms, since Grain's may change between its versions."""

    epoch: int
    document: int  # With `piece`: where the rows now being given out began to be packed.
    piece: int = 0
    row: int = 0  # How many of those rows are gone.
    rows_in_epoch: int = 0


def epoch_seed(config: DataConfig, epoch: int) -> int:
    return (config.data_shuffle_seed * 1_000_003 + epoch) % 2**31


class Stream:
    def __init__(self, corpus: Corpus, config: DataConfig, number: int) -> None:
        self._corpus, self._config, self._number = corpus, config, number
        self._start_epoch(0)

    def _start_epoch(self, epoch: int) -> None:
        config, streams, length = self._config, self._config.data_streams, self._config.max_target_length
        assert streams and length and config.max_segments_per_seq
        seed = epoch_seed(config, epoch)
        documents = grain.MapDataset.source(self._corpus)
        documents = documents.shuffle(seed) if config.enable_data_shuffling else documents
        mine = documents[self._number :: streams]
        rows = grain.experimental.FirstFitPackIterDataset(
            grain.experimental.FlatMapIterDataset(mine.to_iter_dataset(grain.ReadOptions(0, 0)), SplitIntoRows(length)),
            length_struct={"pairs": length},
            num_packing_bins=max(16, 64 // streams),  # More bins leave less padding, and take longer to resume.
            seed=seed + self._number,
            shuffle_bins=config.enable_data_shuffling,
            max_sequences_per_bin=config.max_segments_per_seq if config.max_segments_per_seq > 0 else None,
        )
        self.epoch, self._documents, self._rows = epoch, len(mine), iter(rows)

    def next_row(self) -> dict[str, np.ndarray] | None:
        for _ in range(2):  # An epoch may have nothing for this stream.
            if (row := next(self._rows, None)) is not None:
                return row
            if 0 < (self._config.num_epoch or 1) <= self.epoch + 1:
                return None
            self._start_epoch(self.epoch + 1)
        return next(self._rows, None)

    def cursor(self) -> Cursor:
        packer = self._rows.get_state()
        splitter = packer["parent"]
        place = (splitter["parent"]["next_index"], splitter["next_index_in_buffer"], packer["next_row"])
        return Cursor(self.epoch, *place, packer["counter"])

    def restore(self, cursor: Cursor) -> None:
        self._start_epoch(cursor.epoch)
        splitter = {
            "parent": {"next_index": min(cursor.document, self._documents)},
            "next_index_in_buffer": cursor.piece,
        }
        self._rows.set_state({"parent": splitter, "next_row": cursor.row, "counter": cursor.rows_in_epoch})


class PackedBatches:
    """A stream that has ended leaves its rows empty until all have, so that the last documents are trained on too.

    With `part`, batches hold only those rows, and only their streams are read. Another host's may go on for longer,
    so these batches never end: the position says when they have nothing more.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, rows: int, part: Sequence[int] | None = None) -> None:
        assert config.data_streams and config.max_target_length
        if rows % config.data_streams or config.data_streams > len(corpus):
            raise InputError(
                f"data_streams={config.data_streams} must divide the global batch of {rows} rows, "
                f"and cannot exceed the {len(corpus)} documents."
            )
        self._places = {row: place for place, row in enumerate(range(rows) if part is None else part)}
        self._shape = (len(self._places), *[2] * config.use_dpo, config.max_target_length)
        self._stream_count, self._rows_each = config.data_streams, rows // config.data_streams
        self._is_part, self._has_ended = part is not None, False
        self._identity = {"path": os.path.normpath(config.dataset_path), "fingerprint": corpus.fingerprint}
        needed = sorted({row // self._rows_each for row in self._places if row < rows})
        self._streams = {number: Stream(corpus, config, number) for number in needed}

    def __iter__(self) -> Iterator[Batch]:
        while True:
            tokens, targets, positions, segments, weights = np.zeros((5, *self._shape), np.int32)
            rows = dict(self._next_rows())
            for number in rows.keys() & self._places.keys():
                index, row = self._places[number], rows[number]
                tokens[index], targets[index], weights[index] = row["pairs"].T
                positions[index], segments[index] = row["pairs_positions"], row["pairs_segment_ids"]
            if not rows and not self._is_part:
                return
            self._has_ended = not rows
            yield Batch(tokens, targets, positions, segments * (weights != PADDING), (weights > 0).astype(np.float32))

    def _next_rows(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        for number, stream in self._streams.items():
            for index in range(number * self._rows_each, (number + 1) * self._rows_each):
                if row := stream.next_row():
                    yield index, row

    def position(self) -> dict[str, Any]:
        cursors = [self._streams[n].cursor() if n in self._streams else None for n in range(self._stream_count)]
        epoch = max((cursor.epoch for cursor in cursors if cursor), default=0)
        ending = {"has_ended": True} if self._has_ended else {}
        return {"epoch": epoch, **self._identity, "streams": cursors, **ending}

    def restore(self, position: dict[str, Any]) -> None:
        cursors = [Cursor(*cursor) for cursor in position["streams"]]
        if position["fingerprint"] != self._identity["fingerprint"]:  # Moving or recompressing files keeps it.
            is_edited = position["path"] == self._identity["path"]
            cursors = [Cursor(c.epoch, c.document) if is_edited else Cursor(0, 0) for c in cursors]
            notice(
                "The data has changed since the checkpoint. This pass may repeat or skip some documents, and the "
                "held-out ones may differ."
                if is_edited
                else "This is other data than the checkpoint's, so it starts from its beginning."
            )
        for number, stream in self._streams.items():
            stream.restore(cursors[number])


class SyntheticBatches:
    """One batch of random tokens, repeated, as in MaxText."""

    def __init__(self, config: DataConfig, rows: int, vocabulary: int) -> None:
        assert config.max_target_length
        shape = (rows, *[2] * config.use_dpo, config.max_target_length)
        ids = np.random.RandomState(config.data_shuffle_seed).randint(
            vocabulary, size=(*shape[:-1], shape[-1] + 1), dtype=np.int32
        )
        positions = np.tile(np.arange(shape[-1], dtype=np.int32), (*shape[:-1], 1))
        self._batch = Batch(
            ids[..., :-1], ids[..., 1:], positions, np.ones(shape, np.int32), np.ones(shape, np.float32)
        )

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self._batch

    def position(self) -> dict[str, Any]:
        return {}

    def restore(self, position: dict[str, Any]) -> None:
        """Every position is the same."""
