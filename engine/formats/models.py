"""Resolves a MODEL argument to a stored model in one of the supported formats."""

from dataclasses import replace
from pathlib import Path

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel, is_hub_id
from maxdeck.engine.formats.maxtext import MaxTextModel, find_maxtext
from maxdeck.engine.formats.native import ITEMS, RECORD_FILE, MaxdeckModel, from_best_if_asked, saved_steps
from maxdeck.engine.storage.buckets import any_path, entries, failures_as_bad_input, in_bucket
from maxdeck.engine.storage.staging import UNFINISHED

StoredModel = HuggingFaceModel | MaxdeckModel | MaxTextModel
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TO_SAFETENSORS = "load it with transformers, and save it again with save_pretrained"


def unsupported_format(file: str) -> str | None:
    """Returns why a weights file's format is not supported and what to do, or None for any other file."""
    if file.lower().endswith(_PICKLES):
        return f"Pickled weights ({file}) can run code and are never read. If you trust them, {_TO_SAFETENSORS}."
    if file.lower().endswith((".gguf", ".h5", ".msgpack", ".onnx")):
        return f"The format of {file} is not read. Use the model's safetensors release, or {_TO_SAFETENSORS}."
    return None


def find_model(name: str, output_directory: str = "runs", token: str = "") -> StoredModel | None:
    """Detects the format of the model that a name refers to. Returns None if there is no such model."""
    path = any_path(name)
    with failures_as_bad_input(path):
        if path.exists():
            return _model_at(name, path)
    if in_bucket(path):
        return None
    directory = any_path(output_directory)
    with failures_as_bad_input(directory):
        if not path.is_absolute() and (directory / name).is_dir():
            return _model_at(name, directory / name)
    mistyped_path = str(path.parent) == str(directory)  # runs/typo is no hub id.
    return HuggingFaceModel(name, token=token) if is_hub_id(name) and not mistyped_path else None


def require_model(found: StoredModel | None, name: str) -> StoredModel:
    """Returns the result of `find_model`, or raises an InputError if that is None."""
    if found is None:
        raise InputError(
            f"{name} was not found. Give a Hugging Face id (owner/name), a folder laid out like one, "
            "a maxdeck run or checkpoint, or a MaxText checkpoint."
        )
    return found


def pinned_name(model: StoredModel) -> str:
    """Returns a name that finds the same weights from any folder, also after their run or hub branch has moved on."""
    if isinstance(model, HuggingFaceModel):
        return str(model.folder or f"{model.repository}@{model.commit}")
    return str(model.checkpoints[0] if isinstance(model, MaxdeckModel) else model.items[0].folder)


def is_adapter(model: StoredModel) -> bool:
    """Returns whether a model is a LoRA run or a PEFT adapter."""
    if isinstance(model, MaxdeckModel):
        return "adapter" in model.record()
    return isinstance(model, HuggingFaceModel) and model.base is not None


def base_of(adapter: MaxdeckModel) -> StoredModel | None:
    """Returns the base model whose weights a LoRA run's checkpoints leave out, read as that run read it."""
    record = adapter.record()
    recorded = record.get("adapter", {}).get("base")
    if not recorded:
        return None
    name = adapter.base_name or recorded
    base = find_model(name, token=adapter.token)
    if base is None:
        raise InputError(
            f"{adapter.name} is an adapter, and its base, {name}, was not found. "
            "Say where that is with adapter_base_path=."
        )
    if isinstance(base, MaxTextModel):
        return replace(base, normalizes_logits=bool(record["config"]["normalize_embedding_logits"]))
    return replace(base, base_name=record["config"]["adapter_base_path"], token=adapter.token)


def _model_at(name: str, path: Path) -> StoredModel:
    if not path.is_dir():
        if refusal := unsupported_format(path.name):
            raise InputError(refusal)
        path = path.parent
    path = path if in_bucket(path) else path.resolve()
    path = path.parent if path.name == ITEMS and RECORD_FILE in entries(path.parent) else path
    inside = entries(path)
    if UNFINISHED in inside:
        raise InputError(f"{name} is still being written, or its writer was stopped. Wait, or write it again.")
    if RECORD_FILE in inside:
        return MaxdeckModel(name, (path,))
    steps = saved_steps(path / "checkpoints" if inside.get("checkpoints") else path)
    if any(RECORD_FILE in entries(step) for step in steps):
        return MaxdeckModel(name, from_best_if_asked(steps))
    if not any(file.endswith(".safetensors") for file in inside):
        found = find_maxtext(name, path, steps)
        if found:
            return found
    if "events" in inside:
        raise InputError(f"The run {name} has saved no checkpoint.")
    return HuggingFaceModel(name, folder=path)
