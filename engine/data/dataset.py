"""Opens a job's data, and settles the automatic keys that depend on it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from maxdeck.engine.config.schema import Config, DataConfig
from maxdeck.engine.data.batches import Annotated, Batch, Batches, PackedBatches, SyntheticBatches, WithKnown
from maxdeck.engine.data.chats import Chats
from maxdeck.engine.data.corpus import Corpus, Texts
from maxdeck.engine.data.pairs import Pairs
from maxdeck.engine.data.paths import find_files
from maxdeck.engine.data.prompts import Prompts
from maxdeck.engine.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

MAX_HELD_OUT, MAX_STREAMS = 256, 256
SYNTHETIC_STEPS = 150_001  # MaxText's default.
_SURVEYED_DOCUMENTS, _SURVEYED_TOKENS, _COUNTED_TOKENS = 200, 400_000, 2_000_000


@dataclass(frozen=True)
class Dataset:
    config: Config  # With every data key, `steps` and `eval_interval` settled.
    train: Corpus | None  # None for synthetic data.
    held_out: Corpus | None
    known: Callable[[Batch], Any] | None = None  # What a frozen model said of a batch, ahead of the run.

    def batches(self, part: Sequence[int] | None = None) -> Batches:
        """Of files, `part` picks the rows that one host needs."""
        batches = self._plain_batches(part)
        return Annotated(batches, self.known) if self.known else batches

    def _plain_batches(self, part: Sequence[int] | None = None) -> Batches:
        config = self.config
        assert config.batch.global_batch_size and config.model.vocab_size
        if self.train is None:
            return SyntheticBatches(config.data, config.batch.global_batch_size, config.model.vocab_size)
        return PackedBatches(self.train, config.data, config.batch.global_batch_size, part)

    def _in_order(self, corpus: Corpus | None) -> Iterator[Batch]:
        once = self.config.updated(num_epoch=1, data_streams=1, enable_data_shuffling=False)
        return itertools.islice(Dataset(once, corpus, None).batches(), 1 if corpus is None else None)

    def evaluation_batches(self) -> Iterator[Any]:
        """The same at every call. A student is scored without its teacher."""
        limit, known = self.config.run.eval_steps, self.known if self.config.data.use_dpo else None
        if self.held_out is None:
            batches = itertools.islice(self._plain_batches(), max(limit, 1))
        else:
            batches = itertools.islice(self._in_order(self.held_out), limit if limit > 0 else None)
        return (WithKnown(batch, known(batch)) if known else batch for batch in batches)

    def every_document(self, *, with_held_out: bool) -> Iterator[Batch]:
        yield from self._in_order(self.train)
        if with_held_out and self.held_out is not None:
            yield from self._in_order(self.held_out)

    def identity(self) -> list[int]:
        return [n for x in (self.train, self.held_out) if x is not None for n in (len(x), x.fingerprint)]


def open_dataset(config: Config, tokenizer: Tokenizer | None) -> Dataset:
    """`config` must have its row length and global batch."""
    run, schedule_steps = config.run, config.optimizer.learning_rate_schedule_steps
    steps = run.steps if run.steps and run.steps > 0 else schedule_steps if schedule_steps > 0 else None
    if config.rl.num_batches and not (run.steps and run.steps > 0):
        steps = config.rl.num_batches * config.rl.num_iterations
    config = config.updated(num_epoch=config.data.num_epoch or (-1 if steps else 1))
    config = config.updated(packing=False) if config.data.use_dpo or config.rl.use_rl else config
    if config.data.dataset_type == "synthetic":
        train, held_out = None, _open_evaluation_files(config, tokenizer)
        config = config.updated(max_segments_per_seq=1, data_streams=1)
        if config.data.use_sft:
            notice("Synthetic data has no conversations, so every token is trained on.")
        steps = steps or SYNTHETIC_STEPS
    else:
        train, held_out = _open_files(config, tokenizer)
        lengths = _sample_lengths(train, config.data.dataset_path)
        config = _with_packing(config.updated(dataset_type="grain"), len(train), lengths)
        if config.checkpoint.load_full_state_path and not steps:
            raise InputError("With load_full_state_path, set steps. It counts from the start of the earlier run.")
        steps = steps or _count_steps(Dataset(config, train, None), lengths)
    if 0 < schedule_steps < steps:
        notice(f"The learning rate is 0 from step {schedule_steps} on. Raise learning_rate_schedule_steps.")
    automatic_interval = max(50, steps // 10) if held_out is not None else -1
    interval = automatic_interval if run.eval_interval is None else run.eval_interval or -1
    return Dataset(config.updated(steps=steps, eval_interval=interval), train, held_out)


def _corpus(config: Config, key: str, tokenizer: Tokenizer | None, min_pieces: int = 1) -> Corpus:
    assert config.model.vocab_size
    data, name = config.data, getattr(config.data, key)
    fields = (data.eval_data_columns if key == "eval_dataset_path" else ()) or data.train_data_columns
    if config.rl.use_rl:
        if tokenizer is None:
            raise InputError("Rewards need text. Name a model that has a tokenizer, or set tokenizer_path.")
        prompts = Prompts(find_files(name, key), () if fields == ("text",) else fields, config, tokenizer)
        prompts.report(name)
        return prompts
    if not data.is_chat:
        return Texts(find_files(name, key), fields[0], data, tokenizer, config.model.vocab_size, min_pieces)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise InputError("This job needs a tokenizer. Name a model in load_parameters_path, or set tokenizer_path.")
    if data.use_sft and not (data.add_bos and data.add_eos):
        notice("add_bos and add_eos have no effect in SFT, where the chat template writes those tokens.")
    paths, named = find_files(name, key), () if fields == ("text",) else fields
    chats = Pairs(paths, named, config, tokenizer) if data.use_dpo else Chats(paths, named, data, tokenizer)
    chats.report(name)
    return chats


def _open_evaluation_files(config: Config, tokenizer: Tokenizer | None) -> Corpus | None:
    data, interval = config.data, config.run.eval_interval
    if not data.eval_dataset_path:
        return None
    if interval is not None and interval <= 0:
        notice(f"eval_dataset_path has no effect, since eval_interval={interval}.")
        return None
    corpus = _corpus(config, "eval_dataset_path", tokenizer)
    _sample_lengths(corpus, data.eval_dataset_path)
    return corpus


def holds_out(config: Config) -> bool:
    """Whether evaluation takes some of the training files' documents."""
    interval = config.run.eval_interval
    is_wanted = bool(config.model.load_parameters_path) if interval is None else interval > 0
    return is_wanted and not config.data.eval_dataset_path


def _open_files(config: Config, tokenizer: Tokenizer | None) -> tuple[Corpus, Corpus | None]:
    data = config.data
    if not holds_out(config):
        return _corpus(config, "dataset_path", tokenizer), _open_evaluation_files(config, tokenizer)
    enough = math.ceil(1 / data.eval_holdout_fraction)
    corpus = _corpus(config, "dataset_path", tokenizer, min_pieces=2 * enough)
    if len(corpus) < (enough if config.run.eval_interval is None else 2):
        if config.run.eval_interval:
            raise InputError(
                f"{data.dataset_path} is too small to hold any out. Set eval_dataset_path or eval_interval=-1."
            )
        notice(f"{data.dataset_path} is too small to hold any out, so there is no evaluation.")
        return _corpus(config, "dataset_path", tokenizer), None
    count = min(max(1, int(len(corpus) * data.eval_holdout_fraction)), MAX_HELD_OUT)
    notice(f"Holding out {count} of {len(corpus):,} documents for evaluation. eval_interval=-1 trains on them all.")
    order = grain.MapDataset.range(len(corpus)).shuffle(data.data_shuffle_seed)
    return corpus.split([order[index] for index in range(count)])


def _sample_lengths(corpus: Corpus, name: str) -> np.ndarray:
    """Targets in some evenly spread documents. Most faults of a file show here, before anything is compiled."""
    lengths: list[int] = []
    for index in range(0, len(corpus), max(1, len(corpus) // _SURVEYED_DOCUMENTS)):
        lengths.append(max(0, len(corpus[index]) - 1))
        if sum(lengths) > _SURVEYED_TOKENS:
            break
    if not any(lengths) and isinstance(corpus, Chats | Prompts):  # Its own survey was larger, and found some.
        lengths.append(
            next((max(1, len(row) - 1) for row in map(corpus.__getitem__, range(len(corpus))) if len(row)), 0)
        )
    if not any(lengths):
        raise InputError(f"{name} has nothing to learn from: its documents are empty, or one token long.")
    return np.array(lengths)


def _rows_needed(lengths: np.ndarray, data: DataConfig) -> float:
    assert data.max_target_length and data.max_segments_per_seq
    pieces = np.ceil(lengths / data.max_target_length).sum()
    by_count = pieces / data.max_segments_per_seq  # Negative, and so passed over, when there is no bound.
    return max(by_count, min(pieces, lengths.sum() / data.max_target_length / 0.9))  # Packing leaves some padding.


def _with_packing(config: Config, documents: int, lengths: np.ndarray) -> Config:
    data, rows = config.data, config.batch.global_batch_size
    assert rows and data.max_target_length
    # cuDNN needs a bound on the documents in a row, and its memory grows with that bound.
    per_row = data.max_target_length * np.ceil(lengths / data.max_target_length).sum() / lengths.sum()
    segments = (data.max_segments_per_seq or max(8, math.ceil(4 * per_row))) if data.packing else 1
    # With few documents each, streams would end far apart and leave rows empty.
    streams = max(n for n in range(1, min(rows, MAX_STREAMS, max(1, documents // 256)) + 1) if rows % n == 0)
    return config.updated(max_segments_per_seq=segments, data_streams=data.data_streams or streams)


def _count_steps(dataset: Dataset, lengths: np.ndarray) -> int:
    data, rows = dataset.config.data, dataset.config.batch.global_batch_size
    assert dataset.train and rows and data.num_epoch
    if data.num_epoch < 0:
        raise InputError("num_epoch=-1 repeats the data for ever, so the run needs an end. Set steps.")
    if (rl := dataset.config.rl).use_rl:
        return math.ceil(data.num_epoch * len(dataset.train) * rl.num_generations / rows) * rl.num_iterations
    scale = data.num_epoch * len(dataset.train) / len(lengths)
    if scale * lengths.sum() <= _COUNTED_TOKENS:
        return sum(1 for _ in dataset.batches())
    steps = math.ceil(scale * _rows_needed(lengths, data) / rows)
    notice(f"steps is not set. {data.num_epoch} pass(es) over the data take about {steps:,}, judging by a sample.")
    return steps
