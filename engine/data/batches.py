"""Documents to packed batches, in an order that does not depend on the hardware.

The data is a fixed number of streams. Each takes its share of every epoch's shuffled documents, packs them alone,
and fills its own rows of each batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grain
import numpy as np

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.errors import InputError


class Batch(NamedTuple):
    """Each [rows, length]. Padding is told by its segment, never by a token's id."""

    tokens: Any
    targets: Any
    positions: Any  # From 0 in each document.
    segments: Any  # 1, 2, ... for the documents of a row; 0 for padding.
    weights: Any  # Of each target in the loss.


class Batches(Protocol):
    """Batches on the host, in a fixed order. A position is plain JSON data."""

    def __iter__(self) -> Iterator[Batch]: ...

    def position(self) -> dict[str, Any]: ...

    def restore(self, position: dict[str, Any]) -> None: ...


@dataclass
class SplitIntoRows(grain.experimental.FlatMapTransform):
    """Pairs each token with the next before cutting, so that no target is lost at a cut."""

    length: int

    def flat_map(self, ids: np.ndarray) -> list[dict[str, np.ndarray]]:
        pairs = np.stack([ids[:-1], ids[1:]], -1)
        return [{"pairs": pairs[start : start + self.length]} for start in range(0, len(pairs), self.length)]


class Stream:
    def __init__(self, corpus: Corpus, config: DataConfig, number: int) -> None:
        self._corpus, self._config, self._number = corpus, config, number
        self._start_epoch(0)

    def _start_epoch(self, epoch: int) -> None:
        config, streams, length = self._config, self._config.data_streams, self._config.max_target_length
        assert streams and length and config.max_segments_per_seq
        seed = (config.data_shuffle_seed * 1_000_003 + epoch) % 2**31
        documents = grain.MapDataset.source(self._corpus)
        documents = documents.shuffle(seed) if config.enable_data_shuffling else documents
        mine = documents[self._number :: streams].to_iter_dataset(grain.ReadOptions(0, 0))
        rows = grain.experimental.FirstFitPackIterDataset(
            grain.experimental.FlatMapIterDataset(mine, SplitIntoRows(length)),
            length_struct={"pairs": length},
            num_packing_bins=max(16, 64 // streams),  # More bins leave less padding, and take longer to resume.
            seed=seed + self._number,
            shuffle_bins=config.enable_data_shuffling,
            max_sequences_per_bin=config.max_segments_per_seq if config.max_segments_per_seq > 0 else None,
        )
        self.epoch, self._rows = epoch, iter(rows)

    def next_row(self) -> dict[str, np.ndarray] | None:
        for _ in range(2):  # An epoch may have nothing for this stream.
            if (row := next(self._rows, None)) is not None:
                return row
            if 0 < (self._config.num_epoch or 1) <= self.epoch + 1:
                return None
            self._start_epoch(self.epoch + 1)
        return next(self._rows, None)

    def position(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "rows": self._rows.get_state()}

    def restore(self, position: dict[str, Any]) -> None:
        self._start_epoch(position["epoch"])
        self._rows.set_state(position["rows"])


class PackedBatches:
    """A stream that has ended leaves its rows empty until all have, so that the last documents are trained on too."""

    def __init__(self, corpus: Corpus, config: DataConfig, rows: int) -> None:
        assert config.data_streams and config.max_target_length
        if rows % config.data_streams or config.data_streams > len(corpus):
            raise InputError(
                f"data_streams={config.data_streams} must divide the global batch of {rows} rows, "
                f"and cannot exceed the {len(corpus)} documents."
            )
        self._shape, self._documents = (rows, config.max_target_length), len(corpus)
        self._streams = [Stream(corpus, config, number) for number in range(config.data_streams)]

    def __iter__(self) -> Iterator[Batch]:
        rows = self._shape[0]
        while True:
            tokens, targets, positions, segments = np.zeros((4, *self._shape), np.int32)
            for index in range(rows):
                if row := self._streams[index * len(self._streams) // rows].next_row():
                    tokens[index], targets[index] = row["pairs"].T
                    positions[index], segments[index] = row["pairs_positions"], row["pairs_segment_ids"]
            if not segments.any():
                return
            yield Batch(tokens, targets, positions, segments, (segments > 0).astype(np.float32))

    def position(self) -> dict[str, Any]:
        streams = [stream.position() for stream in self._streams]
        return {
            "epoch": max(stream.epoch for stream in self._streams),
            "documents": self._documents,
            "streams": streams,
        }

    def restore(self, position: dict[str, Any]) -> None:
        for stream, its_position in zip(self._streams, position["streams"], strict=True):
            stream.restore(its_position)


class SyntheticBatches:
    """One batch of random tokens, repeated, as in MaxText."""

    def __init__(self, config: DataConfig, rows: int, vocabulary: int) -> None:
        assert config.max_target_length
        shape = (rows, config.max_target_length)
        ids = np.random.RandomState(config.data_shuffle_seed).randint(
            vocabulary, size=(rows, shape[1] + 1), dtype=np.int32
        )
        positions = np.tile(np.arange(shape[1], dtype=np.int32), (rows, 1))
        self._batch = Batch(ids[:, :-1], ids[:, 1:], positions, np.ones(shape, np.int32), np.ones(shape, np.float32))

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self._batch

    def position(self) -> dict[str, Any]:
        return {}

    def restore(self, position: dict[str, Any]) -> None:
        """Every position is the same."""
