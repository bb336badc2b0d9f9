"""The files that travel with a model's weights: its tokenizer, chat templates and generation settings."""

import json

from maxdeck.engine.checkpoints.export import as_json
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers import BYTES, SETTINGS_FILE, ByteTokenizer, load_tokenizer
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.storage.hub import GENERATION_FILE, TOKENIZER_FILES, HuggingFaceModel
from maxdeck.engine.storage.models import StoredModel


def generation_files(model: StoredModel | None) -> dict[str, bytes]:
    holder = model if isinstance(model, HuggingFaceModel) or model is None else model.companions
    settings = holder.generation_settings() if holder else None
    return {GENERATION_FILE: as_json(settings)} if settings else {}


def tokenizer_files(config: Config, model: StoredModel, *, for_transformers: bool) -> dict[str, bytes]:
    """Those of tokenizer_path, or else the model's own. Copied as they are if they name their class."""
    path = config.data.tokenizer_path
    holder = None if path == BYTES else (stored_model(config, path, "tokenizer_path") if path else model).companions
    found = holder.small_files([*TOKENIZER_FILES, BYTES]) if holder else {}
    if path or SETTINGS_FILE not in found or not read_json(found[SETTINGS_FILE]).get("tokenizer_class"):
        tokenizer = load_tokenizer(config, model)  # Checks a named one against the vocabulary.
        if isinstance(tokenizer, ByteTokenizer) and for_transformers:
            return _byte_tokenizer_files()
        return tokenizer.files() if tokenizer else {}
    with failures_as_bad_input(found[SETTINGS_FILE].parent):
        files = {name: read_whole(file) for name, file in found.items()}
    return files | {SETTINGS_FILE: _as_utf_8(files[SETTINGS_FILE])}


def _as_utf_8(content: bytes) -> bytes:
    return content.decode(json.detect_encoding(content)).encode()


def _byte_tokenizer_files() -> dict[str, bytes]:
    """A byte-level BPE with no merges, whose ids are the bytes. It spells the unprintable ones from U+0100 on."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    inputs = {"split_special_tokens": True, "model_input_names": ["input_ids", "attention_mask"]}
    return {"tokenizer.json": tokenizer.to_str().encode(), SETTINGS_FILE: as_json(settings | inputs)}
