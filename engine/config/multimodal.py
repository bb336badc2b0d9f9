"""A shape with towers. It is the text model's, so the shape keys edit it as usual, with the rest under one key.

That holds the outer config.json, and under `processor` the preprocessing's settings, which so travel with a run.
"""

import json
from typing import Any

from maxdeck.engine.config.shape import MULTIMODAL, Architecture, text_shape
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.storage.hub import HuggingFaceModel
from maxdeck.engine.storage.models import StoredModel

_PROCESSOR_FILE = "processor_config.json"
_OLDER_FILES = {  # transformers 5 nests these in the one above, and still reads them.
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}
_OF_THE_SOURCE_ALONE = (
    *("quantization_config", "auto_map", "transformers_version", "transformers_weights"),
    *("dtype", "torch_dtype"),
)


def with_towers(config: Architecture) -> Architecture:
    """From a multimodal config.json, with its `processor`."""
    outer = {name: x for name, x in config.items() if name not in _OF_THE_SOURCE_ALONE and name[0] != "_"}
    return text_shape(config) | {
        MULTIMODAL: outer | {"text_config": {"model_type": config["text_config"].get("model_type")}}
    }


def without_towers(architecture: Architecture) -> Architecture:
    return {name: value for name, value in architecture.items() if name != MULTIMODAL}


def whole_shape(model: StoredModel) -> Architecture:
    """With the towers, if it has any."""
    config = model.architecture()
    if not isinstance(model, HuggingFaceModel) or not isinstance(config.get("text_config"), dict):
        return text_shape(config)
    paths = (model.base or model).small_files([_PROCESSOR_FILE, *_OLDER_FILES.values()])
    files = {name: read_json(path) for name, path in paths.items()}
    if not files:
        raise InputError(f"{model.name} has no preprocessor_config.json, which says how it takes media. Add that file.")
    older = {part: files[name] for part, name in _OLDER_FILES.items() if name in files}
    older = {part: x for part, x in older.items() if part != "feature_extractor" or "feature_extractor_type" in x}
    return with_towers(config | {"processor": older | files.get(_PROCESSOR_FILE, {})})


def processor_files(architecture: Architecture) -> dict[str, bytes]:
    """In the older layout too, which transformers 4 and other programs read."""
    processor: dict[str, Any] = architecture.get(MULTIMODAL, {}).get("processor") or {}
    files = {_PROCESSOR_FILE: processor} if processor else {}
    for part in processor.keys() & _OLDER_FILES.keys():
        files[_OLDER_FILES[part]] = files.get(_OLDER_FILES[part], {}) | processor[part]
    return {name: json.dumps(x, indent=2, sort_keys=True).encode() + b"\n" for name, x in files.items()}
