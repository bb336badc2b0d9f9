"""Finds the files of each split in the folders of TFDS and Hugging Face's datasets, without running their code."""

import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.data.readers.paths import data_among, matching
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole

Splits = dict[str, list[str]]
_TFDS_SHARD = re.compile(r"[^/]+-(\w+)\.(tfrecord|array_record|parquet)-\d+-of-\d+")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NO_DATA = ("README.md", "config.json")


def saved_splits(names: Collection[str]) -> Splits:
    """Returns the splits of a TFDS folder or one from `save_to_disk`, or nothing if it is neither."""
    if "dataset_dict.json" in names:
        return _grouped(names, lambda name: _captured(re.fullmatch(r"([^/]+)/data-[^/]+\.arrow", name)))
    if "dataset_info.json" in names and "state.json" in names:  # Its cache-*.arrow files are other data.
        return _grouped(names, lambda name: re.fullmatch(r"(data-[^/]+|dataset)\.arrow", name) and "train")
    if "dataset_info.json" in names:
        return _grouped(names, lambda name: _captured(_TFDS_SHARD.fullmatch(name)))
    return {}


def _captured(match: re.Match[str] | None) -> str | None:
    return match[1] if match else None


def repository_splits(folder: Path, names: Collection[str], subset: str) -> Splits:
    """Returns a repository's splits by the `configs` of its card, or else by the words in its file names."""
    configs = _card_configs(folder) if "README.md" in names else []
    if not configs:
        if subset not in ("", "default"):
            raise InputError(f"{folder} has no subsets, so hf_name={subset} means nothing. Try hf_data_dir={subset}.")
        return _splits_by_name(names)
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    usual = [name for name, x in by_name.items() if x.get("default") or name == "default" or len(by_name) == 1]
    if (config := by_name.get(subset or next(iter(usual), ""))) is None:
        raise InputError(f"{folder} has the subsets {short_list(by_name, 12)}. Name one in hf_name.")
    within = str(config.get("data_dir") or "")
    given = config.get("data_files")
    if not given:
        return _splits_by_name([name for name in names if name.startswith(posixpath.join(within, ""))])
    found: Splits = {}
    for entry in _as_list(given):
        split, patterns = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        for pattern in _as_list(patterns):
            pattern = posixpath.normpath(posixpath.join(within, str(pattern)))
            found.setdefault(str(split), []).extend(matching(names, pattern))
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _card_configs(folder: Path) -> list[dict[str, Any]]:
    path = folder / "README.md"
    with failures_as_bad_input(path):
        card = read_whole(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    header = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    own = header and re.search(r"^configs:.*?(?=^\w|\Z)", header[1], re.DOTALL | re.MULTILINE)  # The rest may be vast.
    return [x for x in _as_list(parse_yaml(own[0], str(path))["configs"]) if isinstance(x, dict)] if own else []


def _by_keyword(part: str) -> str | None:
    is_in = (x for x, words in _KEYWORDS.items() if re.search(rf"(^|[-._ /0-9])({words})[-._ /0-9]", part.lower()))
    return next(is_in, None)


def split_named_in(name: str) -> str | None:
    """Returns train, validation or test, if a file's name or else its folder's says so."""
    return _by_keyword(posixpath.basename(name) + ".") or _by_keyword(posixpath.dirname(name) + "/")


def has_card_with_splits(folder: Path, names: Collection[str]) -> bool:
    """Returns whether a folder has a dataset card that lists `configs`."""
    return "README.md" in names and bool(_card_configs(folder))


def _splits_by_name(names: Collection[str]) -> Splits:
    names = data_among(name for name in names if posixpath.basename(name) not in _NO_DATA)
    return (
        _grouped(names, lambda name: _captured(re.search(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}", name)))
        or _grouped(names, lambda name: _by_keyword(posixpath.dirname(name) + "/"))
        or _grouped(names, lambda name: _by_keyword(posixpath.basename(name)))
        or _grouped(names, lambda _: "train")
    )


def _grouped(names: Collection[str], split_of: Callable[[str], Any]) -> Splits:
    found: Splits = {}
    for name in names:
        if split := split_of(name):
            found.setdefault(split, []).append(name)
    return found
