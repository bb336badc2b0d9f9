"""Video models in diffusers' layout: model_index.json, and a folder for each part."""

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
    return architecture.get("model_type") == WAN
