"""Opens a job's data, and resolves the automatic keys that depend on it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config, DataConfig
from maxdeck.engine.data.corpus import Corpus, surveyed
from maxdeck.engine.data.loader.batches import (
    Batch,
    Batches,
    BatchesWithExtras,
    PackedBatches,
    SelectedRows,
    SyntheticBatches,
)
from maxdeck.engine.data.loader.example_packing import RepackedBatches
from maxdeck.engine.data.loader.schedule import ramp
from maxdeck.engine.data.loader.shards import Shards
from maxdeck.engine.data.loader.skipping import require_named_documents
from maxdeck.engine.data.media.placeholders import blank_rows, towers_of
from maxdeck.engine.data.opening import open_evaluation_data, open_mixture
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.multimodal.towers import Media
from maxdeck.engine.notices import notice

MAX_STREAMS = 256
MAX_STREAMS_OF_SHARDS = 16  # Fewer, since each data stream then keeps a shard on the disk.
_DOCUMENTS_PER_STREAM = 256
_EVALUATED_DOCUMENTS_PER_STREAM = 64
STREAM_ABOVE_GB = 4.0
SYNTHETIC_STEPS = 150_001  # MaxText's default.
_SURVEYED_DOCUMENTS = 200
_SURVEYED_TOKENS = 400_000
_COUNTED_TOKENS = 2_000_000


@dataclass(frozen=True)
class Dataset:
    """Holds a job's training and evaluation data, and makes their batches."""

    config: BatchedConfig  # With every data key, `steps` and `eval_interval` resolved.
    mixture: Sequence[tuple[Shards, float]] = ()  # Each data set, and its first weight. Synthetic data has none.
    evaluated: Sequence[Shards] = ()
    held_out_documents: int = 0  # Those among them that were taken from the training files.
    extras: Callable[[Batch], Any] | None = None  # Looks up a frozen model's cached outputs for a batch.
    evaluates_with_extras: bool = False  # Whether evaluation batches need `extras` too.
    bos_id: int | None = None
    packer: Callable[[Any], Any] | None = None  # Lays a batch out anew, once it has its extras.

    @property
    def train(self) -> Corpus | None:
        """Returns the first shard of the first training set, which is often all there is."""
        return self.mixture[0][0].first if self.mixture else None

    @property
    def held_out(self) -> Corpus | None:
        """Returns the first shard of the first evaluation set, if there is one."""
        return self.evaluated[0].first if self.evaluated else None

    def batches(self, part: Sequence[int] | None = None) -> Batches:
        """Returns the training batches. For data from files, `part` picks the rows that one host needs."""
        return self.annotated(self._plain_batches(part))

    def annotated(self, batches: Batches) -> Batches:
        """Returns the batches with a frozen model's cached outputs attached, and repacked, where those apply."""
        batches = BatchesWithExtras(batches, self.extras) if self.extras else batches
        return RepackedBatches(batches, self.packer) if self.packer else batches

    def _plain_batches(self, part: Sequence[int] | None = None) -> Batches:
        config = self.config
        assert config.model.vocab_size
        if not self.mixture:
            batches = SyntheticBatches(config, config.model.vocab_size)
            media = self.blank_media(config.batch.global_batch_size)
            return batches if media is None else BatchesWithExtras(batches, lambda _: media)
        return PackedBatches(self.mixture, config, part, self.bos_id)

    def blank_media(self, rows: int) -> Media | None:
        """Returns empty media arrays for a batch, or None if the job trains on no media."""
        return blank_rows(towers_of(self.config), self.config.data, rows) if self.config.kind.trains_on_media else None

    def _in_order(self, shards: Shards, streams: int = 1, part: Sequence[int] | None = None) -> Batches:
        once = self.config.updated(num_epoch=1, data_streams=streams, enable_data_shuffling=False)
        once = once.reset(["mixture_weights", "enable_rampup_batch_size", "skip_documents"])
        return PackedBatches([(shards, 1)], once, part, self.bos_id)

    def evaluation_sets(self, part: Sequence[int]) -> list[Batches]:
        """Returns the rows `part` of each evaluation set's batches, which are the same at every call.

        Only the data streams of those rows are read, and their number does not depend on the hardware. A student is
        scored without its teacher.
        """
        rows = self.config.batch.global_batch_size
        data_sets = [
            self._in_order(shards, _stream_count(rows, [shards], _EVALUATED_DOCUMENTS_PER_STREAM), part)
            for shards in self.evaluated
        ]
        if not data_sets:
            synthetic = itertools.islice(self._plain_batches(), max(self.config.run.eval_steps, 1))
            data_sets = [SelectedRows(synthetic, part)]
        dataset = self if self.evaluates_with_extras else replace(self, extras=None)
        return [dataset.annotated(batches) for batches in data_sets]

    def every_document(self, *, with_held_out: bool) -> Iterator[Batch]:
        """Yields batches that cover each training document once, unshuffled, and optionally the rest."""
        if not self.mixture:
            yield next(iter(self._plain_batches()))
        for shards in (*(shards for shards, _ in self.mixture), *self.evaluated[: None if with_held_out else 0]):
            yield from self._in_order(shards)

    def identity(self) -> list[int | str]:
        """Returns counts and digests by which a worker process checks that it has opened the same data."""
        data_sets = (*(shards for shards, _ in self.mixture), *self.evaluated)
        return [n for shards in data_sets for n in (len(shards.first), shards.fingerprint, shards.digest)]


def open_dataset(config: BatchedConfig, tokenizer: Tokenizer | None) -> Dataset:
    """Opens the job's data, and resolves its data keys, `steps` and `eval_interval` in the result's config."""
    steps, epochs = asked_length(config)
    config = config.updated(num_epoch=epochs)
    config = config if config.kind.packs_documents else config.updated(packing=False)
    config = config.updated(stream_above_gb=STREAM_ABOVE_GB) if config.data.stream_above_gb is None else config
    mixture: list[tuple[Shards, float]]
    if config.data.dataset_type == "synthetic":
        mixture = []
        evaluated = open_evaluation_data(config, tokenizer)
        held_out = 0
        config = config.updated(max_segments_per_seq=1, data_streams=1)
        if config.batch.enable_rampup_batch_size:
            notice("enable_rampup_batch_size has no effect on synthetic data.")
        steps = steps or SYNTHETIC_STEPS
    else:
        mixture, evaluated, held_out = open_mixture(config, tokenizer)
        require_named_documents(config.data.skip_documents, [shards for shards, _ in mixture])
        lengths = [sample_lengths(shards, config.data) for shards, _ in mixture]
        config = _with_packing(config.updated(dataset_type="grain"), [shards for shards, _ in mixture], lengths)
        if config.checkpoint.load_full_state_path and not steps:
            raise InputError("With load_full_state_path, set steps. It counts from the start of the earlier run.")
        steps = steps or _count_steps(Dataset(config, mixture), lengths)
    for shards in () if held_out else evaluated:
        sample_lengths(shards, config.data)
    config = with_steps(config, steps, is_evaluated=bool(evaluated))
    return Dataset(config, mixture, evaluated, held_out, bos_id=tokenizer.bos_id if tokenizer else None)


def asked_length(config: Config) -> tuple[int, int]:
    """Returns the requested steps (0 if the data decides) and epochs (-1 for any number)."""
    asked = (config.run.steps or 0, config.kind.requested_steps(), config.optimizer.learning_rate_schedule_steps)
    steps = next((count for count in asked if count > 0), 0)
    epochs = config.data.num_epoch or (-1 if steps else 1)
    if epochs < 0 and not steps and config.data.dataset_type != "synthetic":
        raise InputError("num_epoch=-1 repeats the data for ever, so the run needs an end. Set steps.")
    return steps, epochs


def with_steps(config: BatchedConfig, steps: int, *, is_evaluated: bool) -> BatchedConfig:
    """Returns the config with `steps`, and with the `eval_interval` that follows from them."""
    config.optimizer.report_idle_steps(steps)
    interval = config.run.eval_interval
    if interval is None and is_evaluated:
        interval = max(50, steps // 10)
    return config.updated(steps=steps, eval_interval=interval or -1)


def sample_lengths(shards: Shards, data: DataConfig) -> np.ndarray:
    """Returns the number of targets in some evenly spread documents.

    Most faults of a file show here, before anything is compiled.
    """
    lengths: list[int] = []
    corpus = shards.first
    sample = range(0, len(corpus), max(1, len(corpus) // _SURVEYED_DOCUMENTS))
    for document in surveyed(corpus.for_rows, corpus.reading_ahead(sample), data.max_bad_rows):
        lengths.append(max(0, len(document) - 1))
        if sum(lengths) > _SURVEYED_TOKENS:
            break
    if not any(lengths) and corpus.checks_own_rows:  # Its own survey was larger, and found some.
        rows = surveyed(corpus.__getitem__, range(len(corpus)), data.max_bad_rows)
        lengths.append(next((max(1, len(row) - 1) for row in rows if len(row)), 0))
    if not any(lengths):
        raise InputError(f"{shards.name} has nothing to learn from: its documents are empty, or one token long.")
    return np.array(lengths)


def _rows_needed(lengths: np.ndarray, data: DataConfig) -> float:
    assert data.max_target_length and data.max_segments_per_seq
    pieces = np.ceil(lengths / data.max_target_length).sum()
    by_count = pieces / data.max_segments_per_seq  # Negative, and so ignored, when there is no bound.
    return max(by_count, min(pieces, lengths.sum() / data.max_target_length / 0.9))  # Packing leaves some padding.


def _stream_count(rows: int, data_sets: Sequence[Shards], documents_each: int) -> int:
    """Returns the most data streams that divide a batch's rows and have at least `documents_each` documents.

    With few documents each, streams would end far apart and leave rows empty.
    """
    documents = min(int(len(shards.first) * shards.scale) for shards in data_sets)
    limit = MAX_STREAMS if max(map(len, data_sets)) == 1 else MAX_STREAMS_OF_SHARDS
    most = min(rows, limit, max(1, documents // documents_each))
    return max(n for n in range(1, most + 1) if rows % n == 0)


def _with_packing(config: BatchedConfig, data_sets: Sequence[Shards], lengths: Sequence[np.ndarray]) -> BatchedConfig:
    data = config.data
    rows = config.batch.global_batch_size
    length = config.data.max_target_length
    # cuDNN needs a bound on the documents in a row, and its memory grows with that bound.
    per_row = max(length * np.ceil(own / length).sum() / own.sum() for own in lengths)
    segments = (data.max_segments_per_seq or max(8, math.ceil(4 * per_row))) if data.packing else 1
    smallest = min(data_sets, key=lambda shards: len(shards.first) * shards.scale)
    documents = int(len(smallest.first) * smallest.scale)
    streams = data.data_streams or _stream_count(rows, data_sets, _DOCUMENTS_PER_STREAM)
    if rows % streams or streams > documents:
        raise InputError(
            f"data_streams={streams} must divide the global batch of {rows} rows, "
            f"and cannot exceed the {documents} documents of {smallest.name}."
        )
    return config.updated(max_segments_per_seq=segments, data_streams=streams)


def _count_steps(dataset: Dataset, lengths: Sequence[np.ndarray]) -> int:
    data = dataset.config.data
    rows = dataset.config.batch.global_batch_size
    assert dataset.train and rows and data.num_epoch
    if steps := dataset.config.kind.steps_for(len(dataset.train)):
        return steps
    if data.is_mixture:
        raise InputError("The data sets of a mixture run out at different times, so it needs an end. Set steps.")
    shards = dataset.mixture[0][0]
    (own,) = lengths
    scale = data.num_epoch * len(shards.first) * shards.scale / len(own)
    if scale * own.sum() <= _COUNTED_TOKENS:
        return sum(1 for _ in dataset.batches())
    left_empty = sum((rows - size) * steps for size, steps in ramp(dataset.config.batch))
    steps = math.ceil((scale * _rows_needed(own, data) + left_empty) / rows)
    notice(f"steps is not set. {data.num_epoch} epoch(s) take about {steps:,}, judging by a sample.")
    return steps
