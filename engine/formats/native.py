"""Defines maxdeck's own checkpoint format: the record that makes a folder a checkpoint, and the checks of its files."""

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

from maxdeck.engine.errors import DamagedCheckpointError, InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.orbax import OrbaxItem
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import entries, failures_as_bad_input, file_sizes, in_bucket, read_whole
from maxdeck.engine.storage.staging import UNFINISHED

RECORD_FILE = "maxdeck.json"
CHECKPOINT_FORMAT = 1
WEIGHTS = "weights"
ITEMS = "items"
TOKENIZER = "tokenizer"
T = TypeVar("T")


def slot_group(slot: str) -> str:
    """Returns the name of the group of arrays that holds one optimizer slot, such as Adam's `mu`."""
    return f"optimizer.{slot}"


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def seal_record(record: dict[str, Any]) -> bytes:
    """Serialises a checkpoint's record, with the format version and a checksum added."""
    content = json.loads(json.dumps({"format": CHECKPOINT_FORMAT, **record}))  # As a reader will see it.
    return json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":")).encode()


def read_record(folder: Path) -> dict[str, Any]:
    """Returns a checkpoint's record. Raises if it is missing, fails its checksum or has a newer format."""
    with failures_as_bad_input(folder):
        try:
            record = json.loads(read_whole(folder / RECORD_FILE))
            stored_digest = record.pop("sha256")
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(folder, f"{RECORD_FILE} is missing or unreadable") from error
    if stored_digest != _digest(record):
        raise DamagedCheckpointError(folder, f"{RECORD_FILE} fails its checksum")
    if record["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{folder} has checkpoint format {record['format']}, from a newer maxdeck. Upgrade maxdeck.")
    return record


def fingerprint(content: bytes) -> list[int]:
    """Returns a file's size and CRC-32, as the record lists them."""
    return [len(content), zlib.crc32(content)]


class Checkpoint:
    """Opens one saved step, and checks its record and its files. The arrays are checked as they are read.

    With `only_sizes`, nothing is read but the record.
    """

    def __init__(self, folder: Path, *, only_sizes: bool = False) -> None:
        self.folder = folder
        self.record = read_record(folder)
        self.item = OrbaxItem(folder / ITEMS)
        expected = self.record["files"]

        def fault(name: str) -> str | None:
            if name not in sizes:
                return f"{name} is missing"
            size, checksum = expected[name]
            is_same = size == sizes[name] and (
                only_sizes or not checksum or checksum == zlib.crc32(read_whole(folder / name))
            )
            return None if is_same else f"{name} fails its checksum"

        with failures_as_bad_input(folder), ThreadPoolExecutor(32) as threads:
            sizes = file_sizes(folder)
            if found := next(filter(None, (threads.map if in_bucket(folder) else map)(fault, expected)), None):
                raise DamagedCheckpointError(folder, found)


def from_newest_intact(folders: Sequence[Path], load: Callable[[Checkpoint], T], *, only_sizes: bool = False) -> T:
    """Calls `load` on the first checkpoint that is not damaged, with a notice for each one skipped."""
    for folder in folders[:-1]:
        try:
            return load(Checkpoint(folder, only_sizes=only_sizes))
        except DamagedCheckpointError as error:
            notice(f"{error} Falling back to the one before it.")
    return load(Checkpoint(folders[-1], only_sizes=only_sizes))


def numbered_folders(parent: Path) -> list[Path]:
    """Returns the subfolders whose names are numbers, the highest first."""
    names = (name for name, is_folder in entries(parent).items() if is_folder and name.isdecimal())
    return [parent / name for name in sorted(names, key=int, reverse=True)]


def saved_steps(checkpoints: Path) -> list[Path]:
    """Returns the committed checkpoints in a folder, newest first."""

    def is_committed(folder: Path) -> bool:
        files = [name for name, is_folder in entries(folder).items() if not is_folder]
        is_a_leftover = in_bucket(folder) and not files  # Some stores keep the folders of objects that were deleted.
        return UNFINISHED not in files and not is_a_leftover

    with failures_as_bad_input(checkpoints), ThreadPoolExecutor(16) as threads:
        folders = numbered_folders(checkpoints)
        return list(compress(folders, (threads.map if in_bucket(checkpoints) else map)(is_committed, folders)))


@dataclass(frozen=True)
class MaxdeckModel:
    """Refers to one checkpoint, or to all of a run's, newest first. The older ones are fallbacks for damage."""

    name: str
    checkpoints: tuple[Path, ...]
    base_name: str = ""  # Overrides the base that an adapter names.
    token: str = field(default="", repr=False)  # For that base.

    def record(self) -> dict[str, Any]:
        """Returns the record of the newest checkpoint whose record is readable."""
        for folder in self.checkpoints[:-1]:
            try:
                return read_record(folder)
            except DamagedCheckpointError:
                continue  # Reported when the weights are read.
        return read_record(self.checkpoints[-1])

    @cached_property
    def companions(self) -> HuggingFaceModel:
        """Returns the tokenizer folder of the newest intact checkpoint, as a Hugging Face folder."""
        return HuggingFaceModel(self.name, from_newest_intact(self.checkpoints, lambda saved: saved.folder / TOKENIZER))

    def architecture(self) -> dict[str, Any]:
        """Returns the model's config, in the form of a config.json."""
        return self.record()["config"]["architecture"]

    def stop_ids(self) -> list[int]:
        """Returns the token ids that end generation."""
        return self.record()["stop_ids"]


def from_best_if_asked(newest_first: Sequence[Path]) -> tuple[Path, ...]:
    """Returns a run's checkpoints. Under load_best_checkpoint they begin at the one with the lowest evaluation loss."""
    evaluated = list[tuple[float, int]]()
    for index, folder in enumerate(newest_first):
        with suppress(DamagedCheckpointError):  # It is reported when the weights are read.
            record = read_record(folder)
            if not evaluated and not record.get("config", {}).get("load_best_checkpoint"):
                break
            if (loss := record.get("metrics", {}).get("eval_loss")) is not None:
                evaluated.append((loss, -index))
    return tuple(newest_first[-min(evaluated)[1] :] if evaluated else newest_first)


def saved_model(run: Path) -> MaxdeckModel | None:
    """Returns a run's committed checkpoints as a model, or None if it has none."""
    folders = tuple(saved_steps(run / "checkpoints"))
    return MaxdeckModel(str(run), folders) if folders else None
