"""Checks a conversion's paths: what it reads, what it may overwrite, and the free space. It needs no JAX."""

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


def _source_paths(model: StoredModel) -> list[Path]:
    if isinstance(model, HuggingFaceModel):
        folders = [part.folder for part in (model, model.base) if part and part.folder]
        files = [path for folder in folders if not in_bucket(folder) for path in folder.iterdir()]
        return folders + files  # A file may be a symbolic link into another folder.
    if isinstance(model, MaxTextModel):
        return [item.folder.parent for item in model.items]
    base = base_of(model)
    return [*model.checkpoints, *(_source_paths(base) if base else ())]


def _require_writable_parent(path: Path, fix: str) -> None:
    if not in_bucket(path):
        nearest, is_writable = nearest_existing(path.parent)
        if not is_writable:
            raise InputError(f"Cannot write in {nearest}. {fix}")


def _real(path: Path) -> Path:
    return path if in_bucket(path) else Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def modelfile_of(gguf_file: Path) -> Path:
    """Returns the path of the Ollama Modelfile that is written beside a GGUF file."""
    return gguf_file.with_name(f"{gguf_file.stem}.Modelfile")


def _checked_gguf(name: str, *, force: bool) -> Path:
    if not name.lower().endswith(".gguf"):
        example = f"{name.strip().rstrip('/') or 'model'}.gguf"
        raise InputError(f"--to gguf writes one file, whose name ends in .gguf. Name one, such as {example}.")
    path = _real(any_path(name))
    if not path.name.isprintable():
        raise InputError(f"{name} has control characters, which a Modelfile cannot spell. Name another file.")
    require_bucket(path)
    _require_writable_parent(path, "Name a file elsewhere.")
    modelfile = modelfile_of(path)
    with failures_as_bad_input(path):
        if modelfile.is_dir():
            raise InputError(f"{modelfile} is a folder, so the Modelfile cannot be written. Name another file.")
        if not path.exists():
            if modelfile.exists() and not force:
                raise InputError(f"{modelfile} exists. Name another file, or add --force to replace it.")
            return path
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            if file.read(4) != b"GGUF":
                raise InputError(
                    f"{name} is something other than a GGUF file, so even --force will not replace it. Name another."
                )
    if not force:
        raise InputError(f"{name} exists. Name another file, or add --force to replace it and its Modelfile.")
    return path


def checked_destination(name: str, sources: Iterable[StoredModel], *, force: bool, to: str | None = None) -> Path:
    """Returns the real path to write to. It refuses a source, and anything that is not a model, even with `force`."""
    if to == "gguf":
        return _checked_gguf(name, force=force)
    if not name.strip():
        raise InputError("DST is empty. Name the folder to write.")
    path = _real(any_path(name))
    if not in_bucket(path) and path.is_symlink():
        raise InputError(f"{name} is a link that leads back to itself. Name another folder.")
    if path.name.isdecimal() and path.parent.name == "checkpoints" and entries(path.parent):
        raise InputError(f"{name} would be mistaken for a step of that run, and break its resume. Name another folder.")
    if len(path.parts) < 2:
        raise InputError(f"{name} is the top of a bucket or a disk. Name a folder in it.")
    for model in sources:
        if any(_real(folder).parts[: len(path.parts)] == path.parts for folder in _source_paths(model)):
            raise InputError(f"{name} is {model.name}, or holds it. A source is never replaced: name another folder.")
    with failures_as_bad_input(path):
        if path.is_file():
            raise InputError(f"{name} is a file, and the result is a folder. Name another.")
        present = entries(path) if not in_bucket(path) or has_files(path) else {}
    require_bucket(path)
    _require_writable_parent(path, "Name another folder.")
    if not in_bucket(path) and path.is_mount():
        raise InputError(f"{name} is a mount point, which cannot be replaced atomically. Name a folder in it.")
    if not in_bucket(path) and path == Path.cwd():
        raise InputError(f"{name} is the folder that you are in, and it would be replaced. Name a folder in it.")
    if present and UNFINISHED not in present:
        has_weights = any(file.endswith(".safetensors") or file == SETTINGS_FILE for file in present)
        has_config = bool({CONFIG_FILE, ADAPTER_FILE} & present.keys())
        is_model = RECORD_FILE in present or PIPELINE_FILE in present or (has_config and has_weights)
        if not is_model or ".git" in present:
            raise InputError(
                f"{name} holds something other than a model, so even --force will not replace it. Name another."
            )
        if not force:
            raise InputError(f"{name} exists. Name another folder, or add --force to replace all that is in it.")
    return path


def last_checkpoints(run: StoredModel, count: int) -> list[str]:
    """Returns the paths of a run's last `count` checkpoints, newest first."""
    folders = [*run.checkpoints] if isinstance(run, MaxdeckModel) else []
    if isinstance(run, MaxTextModel) and run.step is not None:
        steps = numbered_folders(run.items[0].folder.parent.parent)
        folders = [step for step in steps if int(step.name) <= run.step and is_finished(step, steps)]
    if len(folders) < count:
        raise InputError(
            f"--average-last {count} needs a run with that many checkpoints; {run.name} has {len(folders)}."
        )
    return [str(folder) for folder in folders[:count]]


def require_disk_space(destination: Path, needed: int, fix: str = "") -> None:
    """Raises if the destination's disk has fewer than `needed` bytes free. Buckets are not checked."""
    if in_bucket(destination):
        return
    place = nearest_existing(destination.parent)[0]
    free = shutil.disk_usage(place).free
    if free < needed:
        usual = "Free space, write to another disk or a bucket, or make it smaller with --dtype or --drop-optimizer."
        raise InputError(f"The result takes {size(needed)}, and {place} has {size(free)} free. {fix or usual}")
