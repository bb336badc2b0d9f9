"""Finds the data sets that each tool's file names, and sets maxdeck's keys for them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxdeck.engine.config.importing.draft import Draft
from maxdeck.engine.config.importing.source import read_source
from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.formats.huggingface import is_hub_id
from maxdeck.engine.storage.files import read_json

_FILE_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".arrow", ".txt", ".gz", ".zst")
# The keys of an entry that say where its rows are, with DataSet's field for each.
_PLACE_KEYS = {"name": "subset", "subset": "subset", "data_dir": "folder", "folder": "folder", "revision": "revision"}


@dataclass
class DataSet:
    """Says where a data set is. `prefix` starts the names of its own settings in the draft."""

    prefix: str
    path: str
    is_on_hub: bool = False
    subset: str = ""
    folder: str = ""
    files: str = ""
    split: str = ""
    revision: str = ""

    @property
    def repository(self) -> str:
        """Returns the hub id, with its revision."""
        return f"{self.path}@{self.revision}" if self.revision else self.path

    @property
    def location(self) -> str:
        """Returns it as one path, which cannot name a subset or a split."""
        root = f"hf://datasets/{self.repository}" if self.is_on_hub else self.path
        return "/".join(filter(None, (root, self.folder, self.files)))


def import_data_sets(draft: Draft, *, is_replaced: bool) -> list[DataSet]:
    """Sets the training and evaluation data, and returns the former.

    `is_replaced` says that the user has named other training data on the command line.
    """
    training_keys = ("datasets", "pretraining_dataset", "dataset", "train_dataset", "dataset_name")
    name = next(filter(draft.is_on, training_keys), "")
    is_lookup = name in ("dataset", "train_dataset")
    found = _named_by(draft, name) if name and not (is_replaced and is_lookup) else []
    if is_replaced:
        draft.irrelevant("The command line names other data.", *training_keys, "dataset_dir")
    elif not found:
        raise InputError(f"{draft.source.path} names no data. Add dataset_path=FILE to this command.")
    elif len(found) == 1:
        _import_one(draft, name, found[0])
    else:
        _import_mixture(draft, name, found)
    draft.irrelevant(f"{name} names the data.", *training_keys, "dataset_config", "dataset_train_split")
    draft.irrelevant("There is one data set.", "mix_strategy", "interleave_probs")

    for name in filter(draft.is_on, ("test_datasets", "eval_dataset")):
        first, *others = _named_by(draft, name)
        draft.map(name, eval_dataset_path=first.location, **({"eval_split": first.split} if first.split else {}))
        _note_unread(draft, name, first, "subset")
        if others:
            draft.not_built(name, "Only the first is evaluated on.", changes_result=False)
        for key in [key for key in draft.spellings if key.startswith(f"{name}[")]:
            draft.irrelevant("Evaluation rows are read as the training rows are.", key)
    if draft.tool == "trl" and draft.is_on("eval_strategy") and not draft.is_on("test_split_size"):
        draft.values.setdefault("dataset_test_split", "test")
        draft.map("dataset_test_split", eval_split=draft.text("dataset_test_split"))
    draft.irrelevant("No split is evaluated on.", "dataset_test_split")
    return found


def _named_by(draft: Draft, name: str) -> list[DataSet]:
    if name == "dataset_name":
        entry = {"path": draft.text(name), "name": draft.text("dataset_config")}
        found = [_from_entry(draft, name, entry | {"split": draft.text("dataset_train_split")}, is_own=False)]
        draft.map("dataset_config", "dataset_train_split")
    elif draft.tool == "llama-factory":
        found = [_from_dataset_info(draft, name, each) for each in draft.names(name)]
    elif draft.tool == "llama-factory-v1":
        found = _from_listing(draft, name)
    else:
        given = draft.values[name]
        entries = [{"path": x} if isinstance(x, str) else x for x in (given if isinstance(given, list) else [given])]
        found = [_from_entry(draft, f"{name}[{index}]", entry) for index, entry in enumerate(entries)]
    if not found:
        raise InputError(f"In {draft.source.path}, {name} names no data set. Correct it.")
    return found


def _from_entry(draft: Draft, prefix: str, entry: Any, *, is_own: bool = True) -> DataSet:
    """Reads the arguments of `datasets.load_dataset`. With `is_own`, they are the user's, and each is accounted for."""
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise InputError(f"In {draft.source.path}, {prefix} has no path. Add one.")
    if is_own:
        draft.nested(prefix, entry)
        draft.map(*(f"{prefix}.{key}" for key in ("path", "split", "data_files", *_PLACE_KEYS)))
        draft.irrelevant("The files tell their format.", f"{prefix}.ds_type", f"{prefix}.trust_remote_code")
    path = entry["path"]
    files = entry.get("data_files") or []
    if isinstance(files, dict):
        files = files.get(entry.get("split") or "train") or []
    first, *others = [*map(str, files if isinstance(files, list) else [files])] or [""]
    if others:
        draft.not_built(f"{prefix}.data_files", "Only the first file is read. Name them all with a glob.")
    if first and (path in _FILE_BUILDERS or path.endswith(_FILE_SUFFIXES)):
        path = first
        first = ""
    is_on_hub = is_hub_id(path) and not path.endswith(_FILE_SUFFIXES) and not Path(path).exists()
    found = DataSet(prefix, path, is_on_hub, files=first)
    for key, field in _PLACE_KEYS.items():
        if entry.get(key):
            setattr(found, field, str(entry[key]))
    split = str(entry.get("split") or "")
    found.split = re.split(r"[\[+]", split)[0]
    if found.split != split:
        where = "dataset_train_split" if prefix == "dataset_name" else f"{prefix}.split"
        draft.not_built(where, f"The whole split {found.split} is read, and not {split}. Set steps to stop sooner.")
    return found


def _beside(draft: Draft, relative: str) -> Path | None:
    """Finds a path from the working directory, as the tool does, or else from a folder above the file."""
    paths = (folder / relative for folder in (Path(), *draft.source.path.resolve().parents))
    return next((path for path in paths if path.is_file()), None)


def _from_dataset_info(draft: Draft, key: str, name: str) -> DataSet:
    """Looks a name up in LLaMA-Factory's dataset_info.json."""
    folder = draft.text("dataset_dir", "data")
    draft.map("dataset_dir")
    prefix = f"{key}[{name}]"
    if folder == "ONLINE":
        return DataSet(prefix, name, is_on_hub=True)
    if folder.startswith("REMOTE:"):
        draft.not_built("dataset_dir", f"Its dataset_info.json is on the hub, so the file {name}.json is a guess.")
        return DataSet(prefix, folder.removeprefix("REMOTE:"), is_on_hub=True, files=f"{name}.json")
    fix = "Run this in LLaMA-Factory's folder, correct dataset_dir, or add dataset_path=FILE to this command."
    if not (file := _beside(draft, f"{folder}/dataset_info.json")):
        raise InputError(f"{folder}/dataset_info.json is missing, and it says where {name} is. {fix}")
    known = read_json(file)
    if not isinstance(info := known.get(name), dict):
        raise InputError(f"{file} has no data set {name}.{did_you_mean(name, known)} {fix}")
    if not (info.get("hf_hub_url") or info.get("file_name")):
        raise InputError(f"In {file}, {name} has no file_name or hf_hub_url. Add dataset_path=FILE to this command.")
    unread = ("hf_hub_url", "ms_hub_url", "om_hub_url", "file_name", "file_sha1", "formatting", "ranking")
    entry = {each: value for each, value in info.items() if each not in unread}
    path = info.get("hf_hub_url") or str(file.parent / str(info["file_name"]))
    return _from_entry(draft, prefix, entry | {"path": path})


def _from_listing(draft: Draft, key: str) -> list[DataSet]:
    """Reads the data sets of LLaMA-Factory's second format, where a YAML file may list several."""
    path = draft.text(key)
    if not path.endswith((".yaml", ".yml")):
        return [_from_entry(draft, key, {"path": path}, is_own=False)]
    if not (file := _beside(draft, path)):
        raise InputError(f"{path} is missing. Run this in LLaMA-Factory's folder, or add dataset_path=FILE.")
    found = [_from_entry(draft, f"{key}[{name}]", entry) for name, entry in read_source(file).settings.items()]
    for each in found:
        draft.irrelevant("The rows tell their layout.", f"{each.prefix}.source", f"{each.prefix}.converter")
    return found


def _import_one(draft: Draft, name: str, data: DataSet) -> None:
    if data.is_on_hub or data.subset:
        keys = {"hf_path": data.repository, "hf_name": data.subset, "hf_data_dir": data.folder}
        keys["hf_train_files"] = data.files
    else:
        keys = {"dataset_path": data.location}
    if data.split != "train":
        keys["train_split"] = data.split
    draft.map(name, **{key: value for key, value in keys.items() if value})


def _import_mixture(draft: Draft, name: str, found: list[DataSet]) -> None:
    """Mixes the data sets. To come near their concatenation, local files are weighed by their sizes."""
    paths = [Path(data.location) for data in found]
    weights: list[Any] = draft.names("interleave_probs")
    if len(weights) != len(found) or draft.text("mix_strategy", "concat") == "concat":
        sizes = [path.stat().st_size for path in paths] if all(path.is_file() for path in paths) else [1] * len(paths)
        weights = [f"{max(size / max(sum(sizes), 1), 1e-4):.4f}" for size in sizes]
        reason = (
            "The data sets are mixed by the weights in dataset_path, and not joined. Set those to their shares of rows."
        )
        draft.not_built(name, reason)
    draft.map("mix_strategy", "interleave_probs")
    parts = (f"{data.location},{weight}" for data, weight in zip(found, weights, strict=True))
    draft.map(name, dataset_path=";".join(parts))
    for data in found:
        _note_unread(draft, name, data, "subset", "split")


def _note_unread(draft: Draft, name: str, data: DataSet, *fields: str) -> None:
    for field in fields:
        if (value := getattr(data, field)) and value != "train":
            draft.not_built(name, f"The {field} {value} of {data.path} is not selected. Name its files with a glob.")
