"""Opens a job's files as texts, conversations, pairs or prompts, and sets some apart for evaluation."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.loader.shards import (
    SHARD_BYTES,
    ShardFiles,
    Shards,
    grouped,
    is_read_in_place,
    with_tables_split,
)
from maxdeck.engine.data.loader.streams import shuffled
from maxdeck.engine.data.readers.locations import DatasetFiles, evaluation_data, training_data
from maxdeck.engine.data.readers.paths import HUB, DataFile, Files
from maxdeck.engine.data.readers.prepared import check_prepared
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import client, failures_as_bad_input
from maxdeck.engine.storage.download_progress import progress_of
from maxdeck.engine.text import size

MAX_HELD_OUT = 256


def open_mixture(config: Config, tokenizer: Tokenizer | None) -> tuple[list[tuple[Shards, float]], list[Shards], int]:
    """Returns the training sets with their weights, the evaluation sets, and the number of held-out documents."""
    located = training_data(config)
    interval = config.run.eval_interval
    is_wanted = bool(config.model.load_parameters_path) if interval is None else interval > 0
    mixture = []
    evaluated = open_evaluation_data(config, tokenizer)
    held_out = 0
    for each in located:
        groups = _groups(config, each)
        first = None
        if is_wanted and not config.data.names_evaluation_data and each.validation:
            notice(f"Evaluating on the validation split beside {each.name}.")
            evaluated.append(_shards(config, DatasetFiles(each.name, each.validation), tokenizer))
        elif is_wanted and not config.data.names_evaluation_data:
            first, held = _split_for_evaluation(config, each.name, groups[0], tokenizer)
            evaluated = evaluated + ([Shards(each.name, held)] if held else [])
            held_out = held_out + len(held or ())
        mixture.append((_shards(config, each, tokenizer, groups, first), each.weight))
        if len(groups) > 1:
            notice(f"{each.name} has {size(sum(each.files.values()))}, and is streamed as {len(groups):,} shards.")
    return mixture, evaluated, held_out


def open_evaluation_data(config: Config, tokenizer: Tokenizer | None) -> list[Shards]:
    """Opens the evaluation data that the keys name. It is empty if there is none, or evaluation is off."""
    interval = config.run.eval_interval
    if (located := evaluation_data(config)) is None:
        return []
    if interval is not None and interval <= 0:
        named = "eval_dataset_path" if config.data.eval_dataset_path else located.name
        notice(f"{named} has no effect, since eval_interval={interval}.")
        return []
    columns = config.data.eval_data_columns or config.data.train_data_columns
    images = (
        config.data.train_image_column if config.data.eval_image_column == "image" else config.data.eval_image_column
    )
    return [_shards(config.updated(train_data_columns=columns, train_image_column=images), located, tokenizer)]


def _groups(config: Config, located: DatasetFiles) -> Sequence[ShardFiles]:
    limit = (config.data.stream_above_gb or 0) * 1e9
    files = located.files
    to_copy = sum(size for path, size in files.items() if not limit or not is_read_in_place(path))
    is_streamed = 0 <= limit < to_copy and not config.kind.generates_batches
    if not is_streamed:
        return [dict(_from_hub_cache(files).items())]
    split: ShardFiles = dict(files.items()) if config.data.split_shards is False else with_tables_split(files)
    return grouped(split, SHARD_BYTES)


def _from_hub_cache(files: Files) -> Files:
    """Downloads hub files that are not streamed to the hub's cache, and returns their local paths."""

    def cached(path: Path) -> Path:
        from huggingface_hub import hf_hub_download

        with failures_as_bad_input(path), progress_of(path.name) as bar:
            store, name = client(path)
            found = store.resolve_path(name)
            place = {"repo_type": found.repo_type, "revision": found.revision, "token": store.token}
            return Path(hf_hub_download(found.repo_id, found.path_in_repo, tqdm_class=bar, **place))

    return {cached(x) if str(x).startswith(HUB) and x.suffix != ".bin" else x: size for x, size in files.items()}


def _shards(
    config: Config,
    located: DatasetFiles,
    tokenizer: Tokenizer | None,
    groups: Sequence[ShardFiles] | None = None,
    first: Corpus | None = None,
) -> Shards:
    """Opens a data set. Pass `groups` and `first` if known, since finding them may ask the hub about every file."""
    check_prepared(located.files, tokenizer)
    groups = groups or _groups(config, located)
    first = _surveyed(config, located.name, groups[0], tokenizer) if first is None else first
    return Shards(located.name, first, groups, lambda files: open_corpus(config, files, tokenizer))


def open_corpus(config: Config, files: Iterable[DataFile], tokenizer: Tokenizer | None, min_pieces: int = 1) -> Corpus:
    """Opens the files as the job's kind reads them."""
    return config.kind.open_corpus([*files], tokenizer, min_pieces)


def _surveyed(config: Config, name: str, files: ShardFiles, tokenizer: Tokenizer | None, min_pieces: int = 1) -> Corpus:
    corpus = open_corpus(config, files, tokenizer, min_pieces)
    corpus.report(name)
    return corpus


def _split_for_evaluation(
    config: Config, name: str, files: ShardFiles, tokenizer: Tokenizer | None
) -> tuple[Corpus | None, Corpus | None]:
    """Returns the documents to train on and those to evaluate on, or two Nones if there are too few."""
    data = config.data
    enough = math.ceil(1 / data.eval_holdout_fraction)
    corpus = _surveyed(config, name, files, tokenizer, min_pieces=2 * enough)
    is_automatic = config.run.eval_interval is None and not data.is_mixture  # Resolving the key must change nothing.
    if len(corpus) < (enough if is_automatic else 2):
        if not is_automatic:
            raise InputError(f"{name} is too small to hold any out. Set eval_dataset_path or eval_interval=-1.")
        notice(f"{name} is too small to hold any out, so there is no evaluation.")
        return None, None
    count = min(max(1, int(len(corpus) * data.eval_holdout_fraction)), MAX_HELD_OUT)
    notice(f"Holding out {count} of {len(corpus):,} documents for evaluation. eval_interval=-1 trains on them all.")
    return corpus.split([shuffled(index, len(corpus), data.data_shuffle_seed) for index in range(count)])
