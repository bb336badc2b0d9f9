"""Reads and writes safetensors files, on a disk or remote. The library has no byte ranges or streamed writes."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from maxdeck.engine.checkpoints.reader import Slices, TensorInfo
from maxdeck.engine.checkpoints.remote_tensors import (
    REQUESTS_IN_FLIGHT,
    File,
    FileOffset,
    RemoteTensors,
    is_remote,
    read_bytes,
    size_of,
)
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import CONFIG_FILE, HuggingFaceModel
from maxdeck.engine.formats.models import unsupported_format
from maxdeck.engine.formats.peft import ADAPTER_WEIGHTS
from maxdeck.engine.storage.buckets import failures_as_bad_input
from maxdeck.engine.storage.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"}
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def weight_files(model: HuggingFaceModel, is_adapter: bool = False) -> tuple[Sequence[File], dict[str, str]]:
    """Returns the files that transformers or PEFT would load, and the index's map from tensor name to file."""
    present = model.file_names()
    entry = ADAPTER_WEIGHTS if is_adapter else _entry_file(model, present)
    weight_map = _weight_map(model.small_files([entry])[entry]) if entry and entry.endswith(".json") else {}
    names = sorted(set(weight_map.values())) or [entry or SINGLE_FILE]
    if not weight_map and names[0] not in present:
        names = [] if is_adapter else _unindexed_files(present)
    if missing := [name for name in names if name not in present]:
        model.require_hub()
        raise InputError(f"{model.name} lacks {short_list(missing)}, of its {len(names)} shard(s). Download it again.")
    if not names:
        model.require_hub()
        stem = "adapter_model" if is_adapter else "model"
        weights_first = sorted(present, key=lambda name: stem not in name)
        refusal = next(filter(None, map(unsupported_format, weights_first)), None)
        raise InputError(
            f"{model.name} holds no tensors that can be read. "
            + (refusal or "Give a folder of safetensors, a maxdeck run, or a MaxText checkpoint.")
        )
    named = model.name.rpartition("/")[2]
    if named.endswith(".safetensors") and named in present and named not in (*names, ADAPTER_WEIGHTS):
        raise InputError(
            f"A model is opened by its folder, and the folder of {model.name} opens as {short_list(names, 2)}. "
            f"Put {named} and a copy of {CONFIG_FILE} in a folder of their own."
        )
    return model.large_files(names), weight_map


def _entry_file(model: HuggingFaceModel, present: Collection[str]) -> str | None:
    """Returns the safetensors file or index that the weights are found by, in transformers' order of precedence."""
    if explicit := (model.settings(CONFIG_FILE) or {}).get("transformers_weights"):
        if not _is_own_file(str(explicit).removesuffix(".index.json")) or explicit not in present:
            raise InputError(
                f"The config of {model.name} has transformers_weights={explicit}, which is no safetensors file or "
                "index in its folder. Add that file, or remove the key."
            )
        return explicit
    return next((name for name in (SINGLE_FILE, INDEX_FILE) if name in present), None)


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if (
        not isinstance(weight_map, dict)
        or not weight_map
        or not all(_is_own_file(str(name)) for name in weight_map.values())
    ):
        raise InputError(f"{index} should have a weight_map of safetensors files in its own folder.")
    return weight_map


def _unindexed_files(present: Collection[str]) -> list[str]:
    """Returns the safetensors files of a folder that has none under the standard names."""
    if any(name.startswith("pytorch_model.bin") for name in present):
        return []  # transformers would load that, and the other files may hold other weights.
    names = sorted(name for name in present if name.endswith(".safetensors") and not name.startswith((".", "adapter_")))
    if numbered := next(filter(None, (re.fullmatch(r"(.*-)\d{5}-of-(\d{5})(\..*)", n) for n in names)), None):
        start, count, end = numbered.groups()
        return [f"{start}{n + 1:05d}-of-{count}{end}" for n in range(int(count))]
    return names


def _is_own_file(name: str) -> bool:
    return name.endswith(".safetensors") and not re.search(r"[/\\*?\[]", name)


@lru_cache(1024, typed=True)
def _described(dtype: str, *shape: int) -> tuple[TensorInfo, int]:
    """Returns a tensor's info and bytes. It is cached, since an MoE model has 100,000 tensors of a few shapes."""
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(shape)
    info = TensorInfo(shape, DTYPES[dtype])
    return info, info.bytes


def read_header(path: File) -> dict[str, tuple[TensorInfo, FileOffset]]:
    """Returns each tensor's info and location, after checking the header against the file's size."""

    def damaged(cause: str) -> InputError:
        return InputError(f"{path} is damaged or cut short: {cause}. Download it again.")

    size = size_of(path)
    start = read_bytes(path, 0, min(size, 8)) if size else b""
    if start == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(start, "little")
    if not 2 <= length <= min(size - 8, _MAX_HEADER_BYTES):
        raise damaged(f"it has {size:,} bytes, and claims a header of {length:,}")
    text = read_bytes(path, 8, 8 + length)
    tensors = {}
    first = 8 + length
    end = 0
    try:
        header: dict[str, Any] = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise InputError(
                    f"{path} stores {name} as {entry['dtype']}, which is not read. Use an unquantized release."
                )
            info, taken = _described(entry["dtype"], *entry["shape"])
            if entry["data_offsets"] != [end, end + taken]:
                raise damaged(f"the shape of {name} does not agree with its place in the file")
            tensors[name] = (info, (path, first + end))
            end += taken
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged("its header is no list of tensors") from error
    if first + end != size:
        raise damaged(f"it has {size:,} bytes, and its header claims {first + end:,}")
    return tensors


def _headers(files: Sequence[File]) -> list[dict[str, tuple[TensorInfo, FileOffset]]]:
    with ThreadPool(min(len(files), REQUESTS_IN_FLIGHT)) as threads:
        return [*threads.imap(read_header, files)]


class SafetensorsReader:
    """Reads the tensors of several safetensors files, which must agree with `index` if it is given."""

    def __init__(self, files: Sequence[File], index: Mapping[str, str] | None = None) -> None:
        self._tensors: dict[str, TensorInfo] = {}
        self._offsets: dict[str, FileOffset] = {}
        self._mapped: WeakValueDictionary[str, np.memmap] = WeakValueDictionary()
        self._remote = RemoteTensors(self._tensors, self._offsets)
        self.is_remote = any(map(is_remote, files))
        for header in _headers(files) if self.is_remote else map(read_header, files):
            for name, (info, place) in header.items():
                if other := self._offsets.get(name):
                    raise InputError(f"{name} is in both {other[0]} and {place[0]}. Remove the stale file.")
                self._tensors[name] = info
                self._offsets[name] = place
        paths = {path.name: path for path in files}
        for name, file in (index or {}).items():
            if name not in self._offsets or self._offsets[name][0] is not paths[file]:
                raise InputError(
                    f"{INDEX_FILE} says that {name} is in {paths[file]}, and it is not. Download both again."
                )

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors of all the files."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice: from a disk as a view of the mapped file, and from elsewhere by whole rows."""
        path, offset = self._offsets[name]
        shape, dtype = self._tensors[name]
        if not math.prod(shape):
            return np.empty(shape, dtype)[slices]
        if is_remote(path):
            return self._remote.read(name, slices)
        assert isinstance(path, Path)
        with failures_as_bad_input(path):
            mapped = self._mapped.get(name)
            if mapped is None:
                mapped = self._mapped[name] = np.memmap(path, np.dtype(dtype), "r", offset, shape or (1,))
        return np.asarray(mapped).reshape(shape)[slices or ...]


def header_bytes(tensors: Mapping[str, TensorInfo]) -> bytes:
    """Returns the header of a file that holds these tensors, in this order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries = {}
    end = 0
    for name, info in tensors.items():
        entries[name] = {"dtype": names[info.dtype], "shape": info.shape, "data_offsets": [end, end + info.bytes]}
        end += info.bytes
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
