"""The paths of a conversion: what is read, what may be written over, and the room for it. No JAX, so it is quick."""

import io
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import CONFIG_FILE, HuggingFaceModel
from maxdeck.engine.formats.maxtext import SETTINGS_FILE, MaxTextModel, is_finished
from maxdeck.engine.formats.models import StoredModel, base_of
from maxdeck.engine.formats.native import RECORD_FILE, MaxdeckModel, numbered_folders
from maxdeck.engine.formats.peft import ADAPTER_FILE
from maxdeck.engine.formats.pipelines import PIPELINE_FILE
from maxdeck.engine.storage.buckets import (
    any_path,
    entries,
    failures_as_bad_input,
    has_files,
    in_bucket,
    require_bucket,
)
from maxdeck.engine.storage.files import nearest_existing
from maxdeck.engine.storage.staging import UNFINISHED
from maxdeck.engine.text import size


def _places(model: StoredModel) -> list[Path]:
    if isinstance(model, HuggingFaceModel):
        folders = [part.folder for part in (model, model.base) if part and part.folder]
        return folders + [path for folder in folders if not in_bucket(folder) for path in folder.iterdir()]  # Links.
    if isinstance(model, MaxTextModel):
        return [item.folder.parent for item in model.items]
    return [*model.checkpoints, *(_places(base) if (base := base_of(model)) else ())]


def _real(path: Path) -> Path:
    return path if in_bucket(path) else Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def _checked_gguf(name: str, *, force: bool) -> Path:
    if not name.lower().endswith(".gguf"):
        example = f"{name.strip().rstrip('/') or 'model'}.gguf"
        raise InputError(f"--to gguf writes one file, whose name ends in .gguf. Name one, such as {example}.")
    require_bucket(path := _real(any_path(name)))
    if not in_bucket(path) and not (nearest := nearest_existing(path.parent))[1]:
        raise InputError(f"Cannot write in {nearest[0]}. Name a file elsewhere.")
    with failures_as_bad_input(path):
        if not path.exists():
            return path
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            if file.read(4) != b"GGUF":
                raise InputError(
                    f"{name} is something other than a GGUF file, which even --force leaves. Name another."
                )
    if not force:
        raise InputError(f"{name} exists. Name another file, or add --force to replace it.")
    return path


def checked_destination(name: str, sources: Iterable[StoredModel], *, force: bool, to: str | None = None) -> Path:
    if to == "gguf":
        return _checked_gguf(name, force=force)
    if not name.strip():
        raise InputError("DST is empty. Name the folder to write.")
    path = _real(any_path(name))
    if not in_bucket(path) and path.is_symlink():
        raise InputError(f"{name} is a link that leads back to itself. Name another folder.")
    if path.name.isdecimal() and path.parent.name == "checkpoints" and entries(path.parent):
        raise InputError(f"{name} would pass for a step of that run, and break its resume. Name another folder.")
    if len(path.parts) < 2:
        raise InputError(f"{name} is the top of a bucket or a disk. Name a folder in it.")
    for model in sources:
        if any(_real(folder).parts[: len(path.parts)] == path.parts for folder in _places(model)):
            raise InputError(f"{name} is {model.name}, or holds it. A source is never replaced: name another folder.")
    with failures_as_bad_input(path):
        if path.is_file():
            raise InputError(f"{name} is a file, and the result is a folder. Name another.")
        present = entries(path) if not in_bucket(path) or has_files(path) else {}
    require_bucket(path)
    if not in_bucket(path) and not (nearest := nearest_existing(path.parent))[1]:
        raise InputError(f"Cannot write in {nearest[0]}. Name another folder.")
    if not in_bucket(path) and path.is_mount():
        raise InputError(f"{name} is a mount point, which cannot appear all at once. Name a folder in it.")
    if not in_bucket(path) and path == Path.cwd():
        raise InputError(f"{name} is the folder that you are in, and it would be replaced. Name a folder in it.")
    if present and UNFINISHED not in present:
        has_weights = any(file.endswith(".safetensors") or file == SETTINGS_FILE for file in present)
        if (
            not (
                {RECORD_FILE, PIPELINE_FILE} & present.keys()
                or ({CONFIG_FILE, ADAPTER_FILE} & present.keys() and has_weights)
            )
            or ".git" in present
        ):
            raise InputError(f"{name} holds something other than a model, which even --force leaves. Name another.")
        if not force:
            raise InputError(f"{name} exists. Name another folder, or add --force to replace all that is in it.")
    return path


def last_checkpoints(run: StoredModel, count: int) -> list[str]:
    """The newest first."""
    folders = [*run.checkpoints] if isinstance(run, MaxdeckModel) else []
    if isinstance(run, MaxTextModel) and run.step is not None:
        steps = numbered_folders(run.items[0].folder.parent.parent)
        folders = [step for step in steps if int(step.name) <= run.step and is_finished(step, steps)]
    if len(folders) < count:
        raise InputError(
            f"--average-last {count} needs a run with that many checkpoints; {run.name} has {len(folders)}."
        )
    return [str(folder) for folder in folders[:count]]


def require_room(destination: Path, needed: int) -> None:
    if in_bucket(destination):
        return
    place = nearest_existing(destination.parent)[0]
    if (free := shutil.disk_usage(place).free) < needed:
        raise InputError(
            f"The result takes {size(needed)}, and {place} has {size(free)} free. "
            "Make room, write to another disk or a bucket, or make it smaller with --dtype or --drop-optimizer."
        )
