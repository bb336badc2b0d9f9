"""Reads maxdeck's own checkpoints. docs/runs.md describes the format."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorstore

from maxdeck.engine.checkpoints.reader import Slices, TensorInfo
from maxdeck.engine.errors import first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.models import DamagedCheckpointError, read_record

WEIGHTS, ITEMS, TOKENIZER = "weights", "items", "tokenizer"
# Larger files hold only array data, which the arrays' own checksums cover without a second read.
_FINGERPRINTED_BYTES = 16 * 2**20
T = TypeVar("T")


def slot_group(slot: str) -> str:
    return f"optimizer.{slot}"


def fingerprint(path: Path) -> list[int]:
    size = path.stat().st_size
    return [size, zlib.crc32(path.read_bytes()) if size <= _FINGERPRINTED_BYTES else 0]


class Checkpoint:
    """One saved step. Opening it checks its record and its files; `restore` checks the arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_record(folder)
        for name, expected in self.record["files"].items():
            if not (folder / name).is_file():
                raise DamagedCheckpointError(folder, f"{name} is missing")
            if fingerprint(folder / name) != expected:
                raise DamagedCheckpointError(folder, f"{name} fails its checksum")


class GroupReader:
    """The weights, or one optimizer slot, by canonical name, however the run had them stacked."""

    def __init__(self, checkpoint: Checkpoint, group: str = WEIGHTS) -> None:
        self.folder = checkpoint.folder
        self.checksums: dict[str, int] = {}
        self._tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._opened: dict[str, Any] = {}
        for array, entry in checkpoint.record["arrays"].get(group, {}).items():
            for index, (name, checksum) in enumerate(entry["checksums"]):
                self.checksums[name] = checksum
                self._tensors[name] = TensorInfo(tuple(entry["layer_shape"]), entry["dtype"])
                self._places[name] = (f"{group}.{array}", (index,) if entry["stacked"] else ())

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        array, layer = self._places[name]
        store = {
            "driver": "ocdbt",
            "base": {"driver": "file", "path": f"{self.folder.resolve() / ITEMS}/"},
            "path": array,
        }
        try:
            if array not in self._opened:
                self._opened[array] = tensorstore.open({"driver": "zarr3", "kvstore": store}, read=True).result()
            return self._opened[array][(*layer, *slices)].read().result()
        except ValueError as error:
            raise DamagedCheckpointError(self.folder, f"{name} is unreadable ({first_line(error, 100)})") from error


def from_newest_whole(folders: Sequence[Path], load: Callable[[Checkpoint], T]) -> T:
    """Tries the checkpoints in turn, and says which it passes over."""
    for folder in folders[:-1]:
        try:
            return load(Checkpoint(folder))
        except DamagedCheckpointError as error:
            notice(f"{error} Falling back to the one before it.")
    return load(Checkpoint(folders[-1]))
