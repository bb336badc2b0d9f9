"""Makes the pickers that several screens share: of a model, of data, of hardware and of a config key."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from maxdeck.engine.config.schema import FIELDS, SECRETS
from maxdeck.engine.formats.huggingface import CONFIG_FILE
from maxdeck.engine.formats.native import RECORD_FILE
from maxdeck.engine.formats.peft import ADAPTER_FILE
from maxdeck.engine.formats.pipelines import PIPELINE_FILE
from maxdeck.engine.jobs.model_catalog import CatalogModel, list_models, list_trained_models
from maxdeck.engine.jobs.questions import HARDWARE, REWARDS, default_text
from maxdeck.engine.plan import hardware
from maxdeck.engine.text import count, size
from maxdeck.tui.screens.pickers import FileBrowser, Item, ListPicker, file_size

_MODEL_FOLDERS = {  # What a folder is, by an entry that it has.
    RECORD_FILE: "maxdeck checkpoint",
    "events": "run",
    ADAPTER_FILE: "PEFT adapter",
    CONFIG_FILE: "Hugging Face folder",
    PIPELINE_FILE: "diffusers pipeline",
    "_METADATA": "Orbax checkpoint",
    "items/_METADATA": "Orbax checkpoint",
}
_LISTED_SLICES = 8  # Of each chip. Any other can be typed.


def catalog_items(runs_directory: Path, sources: Sequence[str]) -> list[Item]:
    """Returns the catalog's models from these sources, in that order. It reads the disk."""
    models = [*(list_trained_models(runs_directory) if "run" in sources else ()), *list_models()]
    return [Item(model.name, _about(model)) for source in sources for model in models if model.source == source]


def model_picker(current: str, runs_directory: Path, sources: Sequence[str] = ("run", "hub")) -> FileBrowser:
    """Returns a picker of the catalog's models, and of local folders."""
    title = "Pick a model, or type a path or a Hugging Face id"
    return FileBrowser(title, current, known=partial(catalog_items, runs_directory, sources), describe=_model_folder)


def _about(model: CatalogModel) -> str:
    if model.source == "run":
        return f"run, step {model.step:,}"
    if model.source == "preset":
        return f"preset, {count(model.parameters or 0)}, no weights"
    return f"{model.model_type}, {size(model.bytes) if model.bytes else 'not downloaded'}"


def _model_folder(path: Path) -> str | None:
    if not path.is_dir():
        return None
    return next((what for entry, what in _MODEL_FOLDERS.items() if (path / entry).exists()), None)


def data_picker(current: str) -> FileBrowser:
    """Returns a browser of data files."""

    def describe(path: Path) -> str | None:
        return None if path.suffix in (".yml", ".yaml") else file_size(path)

    return FileBrowser("Pick a file, or type a folder, a glob or a URL", current, describe=describe)


def rewards_picker(current: str) -> FileBrowser:
    """Returns a picker of the built-in rewards and of Python files."""

    def describe(path: Path) -> str | None:
        return file_size(path) if path.suffix == ".py" else None

    known = [Item(name, meaning) for name, meaning in REWARDS.items()]
    return FileBrowser("Pick built-in rewards, or a Python file", current, known=known, describe=describe)


def hardware_picker(_current: str) -> ListPicker:
    """Returns a picker of this host's hardware, and of the slices that a launcher can reach."""
    items = [Item(name, f"this host: {meaning}") for name, meaning in HARDWARE.items()]
    for chip in hardware.chips():
        for each in hardware.sizes_of(chip)[:_LISTED_SLICES] if chip.memory else ():
            about = f"elsewhere: {each.chips} x {chip.memory * chip.devices:g} GiB"
            items.append(Item(each.name, about, "It is started through `maxdeck launch`."))
    return ListPicker("Pick the hardware, or type a slice such as 2xv5p-128", items, takes_typed=True)


def key_picker() -> ListPicker:
    """Returns a picker that searches every config key's name and help. Secrets are never written, so it has none."""
    items = [
        Item(key, default_text(key) if FIELDS[key].default not in ((), {}) else "", FIELDS[key].description or "")
        for key in FIELDS
        if key not in SECRETS
    ]
    return ListPicker("Search the keys by name or help", items)
