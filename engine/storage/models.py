"""What a MODEL argument points at, and the record that makes a folder one of our checkpoints."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage import hub
from maxdeck.engine.storage.files import local_path, read_json

RECORD_FILE = "maxdeck.json"
CHECKPOINT_FORMAT = 1


class DamagedCheckpointError(InputError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def seal_record(record: dict[str, Any]) -> bytes:
    content = json.loads(json.dumps({"format": CHECKPOINT_FORMAT, **record}))  # As a reader will see it.
    return json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":")).encode()


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        stored_digest = record.pop("sha256")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(folder, f"{RECORD_FILE} is missing or unreadable") from error
    if stored_digest != _digest(record):
        raise DamagedCheckpointError(folder, f"{RECORD_FILE} fails its checksum")
    if record["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{folder} has checkpoint format {record['format']}, from a newer maxdeck. Upgrade maxdeck.")
    return record


def saved_steps(checkpoints: Path) -> list[Path]:
    """The committed checkpoints in a folder, newest first."""
    folders = [path for path in checkpoints.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(folders, key=lambda path: int(path.name), reverse=True)


@dataclass(frozen=True)
class HuggingFaceModel:
    """A hub repository, or a local folder laid out like one."""

    name: str
    folder: Path | None = None
    token: str = ""

    def __repr__(self) -> str:
        return self.name  # Never the token.

    def fetch(self, patterns: Sequence[str]) -> Path:
        return self.folder or hub.download(self.name, patterns, self.token)

    def architecture(self) -> dict[str, Any]:
        path = self.fetch(["config.json"]) / "config.json"
        if not path.exists():
            raise InputError(f"{self.name} has no config.json. Add one, or give the shape with model_name=.")
        return read_json(path)


@dataclass(frozen=True)
class MaxdeckModel:
    """One checkpoint, or all of a run's, newest first: the older ones stand in if it is damaged."""

    name: str
    checkpoints: tuple[Path, ...]

    def record(self) -> dict[str, Any]:
        for folder in self.checkpoints[:-1]:
            try:
                return read_record(folder)
            except DamagedCheckpointError:
                continue  # Reported when the weights are read.
        return read_record(self.checkpoints[-1])

    def architecture(self) -> dict[str, Any]:
        return self.record()["config"]["architecture"]


StoredModel = HuggingFaceModel | MaxdeckModel


def saved_model(run: Path) -> MaxdeckModel | None:
    folders = tuple(saved_steps(run / "checkpoints"))
    return MaxdeckModel(str(run), folders) if folders else None


def find_model(name: str, output_directory: str = "runs", token: str = "") -> StoredModel | None:
    """Detects the kind of MODEL. None means that nothing goes by that name."""
    path = local_path(name)
    if not path.exists() and (run := local_path(output_directory) / name).is_dir():
        path = run
    if not path.exists():
        mistyped_path = path.parent == local_path(output_directory)  # runs/typo is no hub id.
        return HuggingFaceModel(name, token=token) if hub.is_hub_id(name) and not mistyped_path else None
    path = path.resolve() if path.is_dir() else path.parent.resolve()
    path = path.parent if path.name == "items" else path
    if (path / RECORD_FILE).exists():
        return MaxdeckModel(name, (path,))
    steps = saved_steps(path / "checkpoints") or saved_steps(path)
    if any((step / RECORD_FILE).exists() for step in steps):
        return MaxdeckModel(name, tuple(steps))
    if any((folder / "_CHECKPOINT_METADATA").exists() for folder in (path, path.parent, *steps)):
        raise InputError(f"{name} is a MaxText checkpoint, which is not read yet. Export it to Hugging Face's format.")
    if (path / "events").is_dir():
        raise InputError(f"The run {name} has saved no checkpoint.")
    return HuggingFaceModel(name, folder=path)
