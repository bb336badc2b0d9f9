"""Video models in diffusers' layout: model_index.json, and a folder for each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.storage.hub import CONFIG_FILE, HuggingFaceModel

WAN = "wan"
PIPELINE_CLASS = "WanPipeline"
PIPELINE_FILE = "model_index.json"
TRANSFORMER = "transformer"
VAE = "vae"
TEXT_ENCODER = "text_encoder"
SCHEDULER = "scheduler"
TOKENIZER = "tokenizer"
CONFIG_FILES = {part: f"{part}/{CONFIG_FILE}" for part in (TRANSFORMER, VAE, TEXT_ENCODER)}
CONFIG_FILES[SCHEDULER] = f"{SCHEDULER}/scheduler_config.json"


def is_video(architecture: Mapping[str, Any]) -> bool:
    return architecture.get("model_type") == WAN


@dataclass(frozen=True, repr=False, kw_only=True)
class Part(HuggingFaceModel):
    """One folder of a pipeline, as a model of its own. From the hub, only that folder is fetched."""

    whole: HuggingFaceModel
    part: str

    def fetch(self, patterns: Sequence[str]) -> Path:
        # diffusers names its weights otherwise than transformers does.
        wanted = ("*.safetensors" if name.endswith(".safetensors") else name for name in patterns)
        return self.whole.fetch([PIPELINE_FILE, *(f"{self.part}/{name}" for name in wanted)]) / self.part


def part_of(pipeline: HuggingFaceModel, part: str = TRANSFORMER) -> Part:
    whole = pipeline.whole if isinstance(pipeline, Part) else pipeline
    return Part(f"{whole.name}/{part}", whole.folder and whole.folder / part, whole=whole, part=part)


def pipeline_architecture(model: HuggingFaceModel) -> dict[str, Any] | None:
    """The transformer's config, with each other part's under its name. None if the model is no pipeline."""
    files = model.small_files([PIPELINE_FILE, *CONFIG_FILES.values()])
    if PIPELINE_FILE not in files:
        return None
    index = read_json(files[PIPELINE_FILE])
    if index.get("_class_name") != PIPELINE_CLASS or index.get("boundary_ratio") or index.get("expand_timesteps"):
        raise InputError(
            f"{model.name} is not a Wan 2.1 text-to-video pipeline, the one kind of diffusers' that is built. "
            "Use one such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        )
    if missing := [name for name in CONFIG_FILES.values() if name not in files]:
        raise InputError(f"{model.name} lacks {missing[0]}. Download it again.")
    configs = {
        part: {key: x for key, x in read_json(files[name]).items() if key == "_class_name" or key[:1] != "_"}
        for part, name in CONFIG_FILES.items()
    }
    return configs.pop(TRANSFORMER) | configs | {"model_type": WAN}
