"""Checks the answers to a bring-up's questions, for `maxdeck bringup` and its screen. It needs no JAX."""

import re
from collections.abc import Mapping

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.infer.model_config import found_model
from maxdeck.engine.storage.files import local_path, nearest_existing

MODEL_FILE = "model.py"
PRESET_FILE = "preset.yml"
TEST_FILE = "test_model.py"
CHECKLIST_FILE = "checklist.json"


def published_model(name: str, keys: Mapping[str, str]) -> HuggingFaceModel:
    """Returns the Hugging Face model of this name, or raises an InputError for any other."""
    stored = found_model(name, keys)
    if not isinstance(stored, HuggingFaceModel) or stored.base:
        raise InputError(
            f"{name} is not a Hugging Face model. A bring-up compares with transformers, so give one that it loads."
        )
    stored.architecture()
    return stored


def default_folder(model: HuggingFaceModel) -> str:
    """Returns the folder for the family's files if none is named, which is the model's type."""
    return re.sub(r"\W", "_", str(model.architecture().get("model_type")))


def check_folder(name: str, force: bool) -> None:
    """Raises an InputError if the folder cannot be written, or has files that a bring-up did not write."""
    path = local_path(name)
    if (path.exists() and not path.is_dir()) or not nearest_existing(path)[1]:
        raise InputError(f"Cannot write files in {name}. Name another folder.")
    written = [file for file in (MODEL_FILE, PRESET_FILE, TEST_FILE) if (path / file).exists()]
    if written and not force and not (path / CHECKLIST_FILE).exists():
        raise InputError(f"{name} has a {written[0]} that bringup did not write. Name another folder, or add --force.")


def layer_count(answer: str) -> int | None:
    """Parses how many layers to verify: None for all, and 0 for none."""
    if answer not in ("all", "none") and not (answer.isdecimal() and int(answer)):
        raise InputError(f"--layers is all, none or a number of layers, not {answer!r}.")
    if answer == "all":
        return None
    return 0 if answer == "none" else int(answer)
