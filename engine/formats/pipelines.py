"""Names the parts of a video model in diffusers' layout: model_index.json, and a folder for each component."""

from collections.abc import Mapping
from typing import Any

WAN = "wan"
PIPELINE_CLASS = "WanPipeline"
PIPELINE_FILE = "model_index.json"
TRANSFORMER = "transformer"
VAE = "vae"
TEXT_ENCODER = "text_encoder"
SCHEDULER = "scheduler"
TOKENIZER = "tokenizer"
CONFIG_FILES = {part: f"{part}/config.json" for part in (TRANSFORMER, VAE, TEXT_ENCODER)}
CONFIG_FILES[SCHEDULER] = f"{SCHEDULER}/scheduler_config.json"


def is_video(architecture: Mapping[str, Any]) -> bool:
    """Returns whether a model's config describes a video diffusion model."""
    return architecture.get("model_type") == WAN
