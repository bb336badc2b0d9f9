"""Lists the models that a user can pick: presets, models in the Hugging Face cache, and runs. It needs no JAX."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import CONFIG_FILE
from maxdeck.engine.formats.native import saved_steps
from maxdeck.engine.formats.peft import ADAPTER_FILE
from maxdeck.engine.formats.pipelines import PIPELINE_FILE
from maxdeck.engine.runs.folder import list_runs
from maxdeck.engine.storage.files import read_json

# The key that names the model's type, in each kind of repository.
_TYPE_KEYS = {CONFIG_FILE: "model_type", ADAPTER_FILE: "peft_type", PIPELINE_FILE: "_class_name"}


class CatalogModel(NamedTuple):
    """Describes one model. `name` is what a MODEL argument takes, or for a preset what model_name takes."""

    name: str
    source: Literal["preset", "hub", "run"]
    model_type: str = ""
    bytes: int | None = None  # The size of its weights on this disk, if they are there.
    parameters: int | None = None  # Known for presets.
    step: int | None = None  # A run's last checkpoint.
    folder: Path | None = None  # A cached model's snapshot.


def list_models() -> list[CatalogModel]:
    """Returns the models in the Hugging Face cache, and then the presets. It uses no network."""
    return [*list_cached_models(), *list_presets()]


def list_presets() -> list[CatalogModel]:
    """Returns the built-in presets, which have a shape and no weights."""
    from maxdeck.engine.config.architecture import presets
    from maxdeck.engine.config.video import video_presets
    from maxdeck.engine.plan.manifest import preset_manifests

    manifests = preset_manifests()
    return [
        CatalogModel(name, "preset", str(shape["model_type"]), parameters=manifests[name].parameters)
        for name, shape in (presets() | video_presets()).items()
    ]


def list_cached_models() -> list[CatalogModel]:
    """Returns the models in the Hugging Face cache by name. A damaged entry is left out."""
    from huggingface_hub import constants

    found = []
    for repository in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        with suppress(OSError, InputError):
            if model := _cached_model(repository):
                found.append(model)
    return found


def catalog_config(model: CatalogModel) -> dict[str, Any]:
    """Returns the config.json of a preset or of a cached model. It uses no network."""
    if model.folder:
        return read_json(next(model.folder / file for file in _TYPE_KEYS if (model.folder / file).is_file()))
    from maxdeck.engine.config.architecture import presets
    from maxdeck.engine.config.video import video_presets

    return dict((presets() | video_presets())[model.name])


def _cached_model(repository: Path) -> CatalogModel | None:
    name = repository.name.removeprefix("models--").replace("--", "/", 1)
    main = repository / "refs" / "main"
    if main.is_file():
        snapshot = repository / "snapshots" / main.read_text(errors="replace").strip()
    elif snapshots := sorted((repository / "snapshots").iterdir(), key=lambda path: path.stat().st_mtime):
        snapshot = snapshots[-1]
        name = f"{name}@{snapshot.name}"
    else:
        return None
    for file, key in _TYPE_KEYS.items():
        if (snapshot / file).is_file():
            weights = sum(path.stat().st_size for path in snapshot.rglob("*.safetensors") if path.is_file())
            model_type = str(read_json(snapshot / file).get(key) or "").lower()
            return CatalogModel(name, "hub", model_type, weights or None, folder=snapshot)
    return None


def list_trained_models(directory: Path) -> list[CatalogModel]:
    """Returns the runs in a folder that have saved a checkpoint."""
    found = []
    for run in list_runs(directory):
        with suppress(OSError, InputError):
            if steps := saved_steps(run.checkpoints):
                found.append(CatalogModel(str(run.path), "run", step=int(steps[0].name)))
    return found
