"""Collects the files that accompany a model's weights: its tokenizer, chat templates and generation settings."""

import json

from maxdeck.engine.checkpoints.export.model import as_json
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.chat_templates import load_chat_tokenizer
from maxdeck.engine.data.tokenizers.tokenizer import BYTES, SETTINGS_FILE, as_huggingface_files, raw_tokenizer_file
from maxdeck.engine.formats.huggingface import GENERATION_FILE, TOKENIZER_FILES, HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole
from maxdeck.engine.storage.files import read_json


def generation_files(model: StoredModel | None) -> dict[str, bytes]:
    """Returns the model's generation_config.json by its name, or nothing if the model has no such settings."""
    holder = model if isinstance(model, HuggingFaceModel) or model is None else model.companions
    settings = holder.generation_settings() if holder else None
    return {GENERATION_FILE: as_json(settings)} if settings else {}


def tokenizer_files(config: Config, model: StoredModel, *, for_transformers: bool) -> dict[str, bytes]:
    """Returns the files of tokenizer_path's tokenizer, or else of the model's own, by name.

    A model's own files are copied unchanged if they name their tokenizer class and no chat template was set.
    """
    path = config.data.tokenizer_path
    is_no_model = path == BYTES or raw_tokenizer_file(path)
    holder = None if is_no_model else (stored_model(config, path, "tokenizer_path") if path else model).companions
    found = holder.small_files([*TOKENIZER_FILES, BYTES]) if holder else {}
    is_changed = path or config.data.chat_template or config.data.chat_template_path
    if is_changed or SETTINGS_FILE not in found or not read_json(found[SETTINGS_FILE]).get("tokenizer_class"):
        tokenizer = load_chat_tokenizer(config, model)  # This checks tokenizer_path against the vocabulary.
        if tokenizer and for_transformers:
            return as_huggingface_files(tokenizer)
        return tokenizer.files() if tokenizer else {}
    with failures_as_bad_input(found[SETTINGS_FILE].parent):
        files = {name: read_whole(file) for name, file in found.items()}
    return files | {SETTINGS_FILE: _as_utf_8(files[SETTINGS_FILE])}


def _as_utf_8(content: bytes) -> bytes:
    return content.decode(json.detect_encoding(content)).encode()
