"""Finds the files of a job's data sets from its keys. It reads none of the data, and imports nothing heavy."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.config.data import DEFAULT_TFDS_NAME, weighted_paths
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.readers.paths import (
    HUB,
    PYTHON_STDLIB,
    Files,
    as_files,
    data_among,
    data_path,
    find_files,
    folder_contents,
    matching,
)
from maxdeck.engine.data.readers.splits import has_card_with_splits, repository_splits, saved_splits, split_named_in
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import is_hub_id
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import in_bucket
from maxdeck.engine.storage.files import local_path, read_json

ALL_SPLITS = "all"
_READERS = ("parquet", "arrow", "json", "csv", "text")  # To `datasets`, these mean "the files that are named".


class DatasetFiles(NamedTuple):
    """Holds one data set's files, and its weight in the mixture."""

    name: str
    files: Files
    validation: Files = {}  # The files of its validation split, if it has one.
    weight: float = 1.0


def training_data(config: Config, *, quiet: bool = False) -> list[DatasetFiles]:
    """Returns each training set of the mixture, without the files that are named for evaluation."""
    data = config.data
    if data.dataset_path not in ("", PYTHON_STDLIB) and data.data_key != "dataset_path" and not quiet:
        notice(f"dataset_path has no effect, since {data.data_key} is set.")
    if data.data_key.startswith("hf_"):
        found = [_of_repository(config, data.train_split, data.hf_train_files, "hf_train_files")]
    else:
        found = [
            _locate(config, "dataset_path", path, data.train_split, data.dataset_name, quiet)._replace(weight=weight)
            for path, weight in _mix(config)
        ]
    if len({each.name for each in found}) < len(found):
        raise InputError(f"{data.data_key} names a data set twice. Name it once, with the sum of its weights.")
    if wrong := [step for step, weights in data.mixture_weights if len(weights) != len(found)]:
        raise InputError(f"mixture_weights needs {len(found)} weight(s) at step {wrong[0]}: one for each data set.")
    if evaluated := evaluation_data(config, quiet=True):
        found = [_without_evaluation_files(each, evaluated, quiet) for each in found]
    return found


def evaluation_data(config: Config, *, quiet: bool = False) -> DatasetFiles | None:
    """Returns the evaluation set that the keys name, or None if they name none."""
    data = config.data
    split = config.data.hf_eval_split or config.data.eval_split
    if not data.names_evaluation_data:
        return None
    if data.eval_dataset_path:
        return _locate(config, "eval_dataset_path", data.eval_dataset_path, split, data.eval_dataset_name, quiet)
    if data.hf_path or data.hf_eval_files:
        return _of_repository(config, split, data.hf_eval_files, "hf_eval_files")
    name = data.dataset_name if data.eval_dataset_name == DEFAULT_TFDS_NAME else data.eval_dataset_name
    return _locate(config, "eval_split", _mix(config)[0][0], split, name, quiet)


def _token(config: Config) -> str:
    return config.model.hf_access_token.get_secret_value()


def _mix(config: Config) -> list[tuple[str, float]]:
    if not (path := config.data.grain_train_mixture_config_path):
        return weighted_paths(config.data.dataset_path)
    entries: list[tuple[Any, Any]] = [
        (x.get("path"), x.get("weight")) if isinstance(x, dict) else (x, None)
        for x in read_json(local_path(path)).values()
    ]
    are_valid = all(isinstance(x, str) and type(weight) in (int, float) and 0 <= weight < 1e30 for x, weight in entries)
    if not are_valid or not any(weight for _, weight in entries):
        raise InputError(f'{path} should be like {{"web": {{"path": "web/*.jsonl", "weight": 0.7}}, "code": ...}}.')
    return entries


def _locate(config: Config, key: str, path: str, split: str, tfds_name: str, quiet: bool) -> DatasetFiles:
    token = _token(config)
    named = f"{path.rstrip('/')}/{tfds_name.replace(':', '/')}"
    if re.fullmatch(f"{HUB}datasets/[^/]+/[^/]+/?", path):
        return _split(path, split, config.data.hf_name, token)
    sizes = {} if path.startswith(HUB) else folder_contents(named, token)
    if sizes:
        path = named if "dataset_info.json" in sizes else f"{named}/{_newest_version(named, sizes)}"
    elif tfds_name != DEFAULT_TFDS_NAME:
        raise InputError(f"There is no {named}. For dataset_name, dataset_path is the folder that holds TFDS's sets.")
    sizes = folder_contents(path, token)
    saved = saved_splits(sizes)
    name = path if "://" in path else os.path.normpath(path)
    if split == ALL_SPLITS and not saved:
        return DatasetFiles(name, find_files(path, key, quiet=quiet, token=token, listed=sizes))
    is_usual = split == {"dataset_path": "train", "eval_dataset_path": "validation"}.get(key)
    if saved or not is_usual or has_card_with_splits(data_path(path, token), sizes):
        only = min(saved) if len(saved) == 1 and key == "eval_dataset_path" else split
        return _split(path, only, "" if saved else config.data.hf_name, token)
    if key == "dataset_path":
        return _training_files(name, path, sizes, token, quiet)
    files = find_files(path, key, quiet=quiet, token=token, listed=sizes)
    by_split = _by_split(files)
    return _split(path, split, "", token) if sizes and "train" in by_split else DatasetFiles(name, files)


def _by_split(files: Files) -> dict[str | None, Files]:
    """Groups files by the split that is named in the part of their paths in which they differ."""
    shared = len(os.path.commonprefix([str(path) for path in files]).rpartition("/")[0])  # noqa: RUF071
    found: dict[str | None, Files] = {}
    for path, size in files.items():
        found.setdefault(split_named_in(str(path)[shared:]), {})[path] = size
    return found


def _training_files(name: str, path: str, sizes: dict[str, int], token: str, quiet: bool) -> DatasetFiles:
    """Returns a folder without its validation and test files. A glob loses them if it has a training file."""
    if sizes:
        splits = {file: split_named_in(file) for file in sizes}
        validation = data_among(file for file in sizes if splits[file] == "validation")
        left_out = data_among(file for file in sizes if splits[file] in ("validation", "test"))
        kept = {file: size for file, size in sizes.items() if splits[file] not in ("validation", "test")}
        if left_out and not data_among(kept):
            raise InputError(
                f"{path} has only evaluation files: {short_list(left_out)}. To train on them, set train_split=all."
            )
        named = data_among(file for file in kept if splits[file] == "train")
        if named and {*named}.isdisjoint(data_among(kept)):  # Notes in a likelier format must not take their place.
            kept = {file: size for file, size in kept.items() if splits[file] == "train"}
        files = find_files(path, quiet=quiet, token=token, listed=kept or sizes)
        located = DatasetFiles(name, files, as_files(data_path(path, token), validation, sizes))
    else:
        files = find_files(path, quiet=quiet, token=token, listed=sizes)
        by_split = _by_split(files)
        apart = by_split.get("validation", {}) | by_split.get("test", {}) if "train" in by_split else {}
        left_out = [file.name for file in apart]
        validation_files = by_split.get("validation", {}) if apart else {}
        located = DatasetFiles(
            name, {file: size for file, size in files.items() if file not in apart}, validation_files
        )
    if left_out and not quiet:
        notice(
            f"Not training on {short_list(left_out, 3)} in {name}, which are for evaluation. "
            "train_split=all reads them."
        )
    return located


def _without_evaluation_files(located: DatasetFiles, evaluated: DatasetFiles, quiet: bool) -> DatasetFiles:
    """Removes the evaluation files, unless none would be left, as in a test of overfitting."""
    identities = {_identity(path) for path in evaluated.files}
    kept = {path: size for path, size in located.files.items() if _identity(path) not in identities}
    if len(kept) < len(located.files) and not quiet:
        notice(
            f"Not training on the files of {evaluated.name}, which are for evaluation."
            if kept
            else f"The job evaluates on {located.name}, which it also trains on."
        )
    return located._replace(files=kept or located.files)


def _identity(path: Path) -> str:
    return str(path) if in_bucket(path) else os.path.realpath(path)


def _newest_version(folder: str, sizes: dict[str, int]) -> str:
    versions = [found[1] for name in sizes if (found := re.fullmatch(r"(\d+\.\d+\.\d+)/dataset_info\.json", name))]
    if not versions:
        raise InputError(f"{folder} holds no TFDS data set. Name it as NAME/CONFIG:VERSION, such as c4/en:3.1.0.")
    return max(versions, key=lambda version: [*map(int, version.split("."))])


def _of_repository(config: Config, split: str, patterns: str, key: str) -> DatasetFiles:
    data = config.data
    token = _token(config)
    if data.hf_path in ("", *_READERS):
        if not patterns:
            raise InputError(f"hf_path={data.hf_path} reads the files that {key} names. Set that.")
        return DatasetFiles(patterns, find_files(patterns, key, token=token))
    is_local = os.path.exists(os.path.expanduser(data.hf_path))  # noqa: PTH110, PTH111
    on_hub = not is_local and is_hub_id(data.hf_path.partition("@")[0])
    prefix = f"{HUB}datasets/" if on_hub else ""
    path = "/".join(filter(None, (prefix + data.hf_path.rstrip("/"), data.hf_data_dir.strip("/"))))
    if not patterns:
        return _split(path, split, data.hf_name, token)
    sizes = folder_contents(path, token)
    if not (files := as_files(data_path(path, token), matching(sizes, patterns), sizes)):
        raise InputError(f"{key}={patterns} matches no file in {path}. Give a glob from there, such as data/*.parquet.")
    return DatasetFiles(f"{path}/{patterns}", files)


def _split(path: str, split: str, subset: str, token: str) -> DatasetFiles:
    folder = data_path(path, token)
    sizes = folder_contents(path, token)
    splits = saved_splits(sizes) or repository_splits(folder, sizes, subset)
    if not any(splits.values()):
        hint = " Write OWNER/NAME; a private one needs HF_TOKEN." if not sizes else ""
        raise InputError(f"{path} is no folder or hub data set with files of data.{hint}")
    if not splits.get(split):
        raise InputError(f"{path} has no split {split}, only: {short_list(splits)}. Name a whole one.")
    files, validation = (as_files(folder, splits.get(name, ()), sizes) for name in (split, "validation"))
    return DatasetFiles(
        " ".join(filter(None, (path, subset, f"({split})"))), files, {} if files == validation else validation
    )
