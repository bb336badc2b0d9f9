"""Checks that a PEFT adapter's settings are supported, and applies their changes to the base model's config."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_range

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CLASSIFIER = "ForSequenceClassification"  # The end of the name of a class that has a score head.
Settings = Mapping[str, Any]

# The allow-list. Any other field that is set may change the maths, and is refused.
_FIELDS_READ = {
    *("base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("trainable_token_indices", "modules_to_save", "ensure_weight_tying"),
}
_FIELDS_IMPLIED_BY_TENSORS = {
    *("r", "rank_pattern", "target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "fan_in_fan_out", "task_type", "modules_to_tie", "target_modules_to_tie"),
}
_FIELDS_WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "merge_weights"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    # The other initializations, such as PiSSA, subtract the initial adapter from the base.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_TOKEN_MODULE = r"(?:^|\.)(?:embed_tokens|word_embeddings|wte|lm_head)"
_SAVED_TABLE = rf"{_TOKEN_MODULE}(\.base_layer|\.original_module|\.modules_to_save|\.token_adapter)*\.weight$"
_MAX_HEADER_BYTES = 100_000_000


def require_supported(settings: Settings, origin: str) -> None:
    """Refuses an adapter with a setting that is not on the allow-list."""
    for name, value in settings.items():
        if name in _ALLOWED_VALUES:
            is_supported = value in _ALLOWED_VALUES[name]
        else:
            is_supported = not value or name in _FIELDS_READ | _FIELDS_IMPLIED_BY_TENSORS | _FIELDS_WITHOUT_EFFECT
        if not is_supported:
            raise InputError(
                f"The adapter {origin} has {name}={value}, and only LoRA, rsLoRA and DoRA are supported. "
                "Merge it with PEFT's merge_and_unload, and give the result."
            )


def trainable_tokens(settings: Settings, module: str = "") -> list[int]:
    """Returns the token ids whose rows the adapter replaces, in one module or in any."""
    given = settings.get("trainable_token_indices") or []
    lists = (
        [x for name, x in given.items() if not module or module.endswith(name)] if isinstance(given, dict) else [given]
    )
    if not all(isinstance(ids, list) and all(type(n) is int and 0 <= n < 2**22 for n in ids) for ids in lists):
        raise InputError(f"In {ADAPTER_FILE}, trainable_token_indices should list ids below {2**22:,}. Correct it.")
    return [n for ids in lists for n in ids]


def adapted_config(config: dict[str, Any], settings: Settings, weights: Path | None) -> dict[str, Any]:
    """Returns the base's config with the vocabulary size and the weight tying that hold once the adapter is applied."""
    shapes = _tensor_shapes(weights) if weights else {}
    text = config.get("text_config")
    changes: dict[str, Any] = {}
    tables = [x for key, x in shapes.items() if re.search(_SAVED_TABLE, key) and x]
    size = (text if isinstance(text, dict) else {}).get("vocab_size", config.get("vocab_size"))
    needed = max(trainable_tokens(settings), default=-1) + 1
    if tables:
        changes["vocab_size"] = tables[0][0]
    elif isinstance(size, int) and needed > size:
        changes["vocab_size"] = needed
    if _unties(settings, shapes):
        changes["tie_word_embeddings"] = False
    if settings.get("task_type") == "SEQ_CLS":
        config = with_score_head(config, str((config.get("architectures") or [""])[0]))
    return config | changes | ({"text_config": text | changes} if isinstance(text, dict) else {})


def with_score_head(config: dict[str, Any], model_class: str) -> dict[str, Any]:
    """Returns the config of a reward model that is made from a model of this class in transformers."""
    stem = re.sub(f"(ForCausalLM|LMHeadModel|{CLASSIFIER})$", "", model_class)
    return config | {"architectures": [stem + CLASSIFIER], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def _unties(settings: Settings, shapes: Mapping[str, Any]) -> bool:
    """Returns whether the adapter unties the embedding and output head, as PEFT does without ensure_weight_tying."""
    if settings.get("ensure_weight_tying"):
        return False
    rows = settings.get("trainable_token_indices")
    saved = settings.get("modules_to_save")
    has_lora = any(re.search(rf"{_TOKEN_MODULE}\.lora_", key) for key in shapes)
    has_copy = isinstance(saved, list) and any(re.search(rf"{_TOKEN_MODULE}$", str(name)) for name in saved)
    return has_lora or has_copy or (isinstance(rows, dict) and len({str(ids) for ids in rows.values()}) > 1)


def _tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Returns the shapes in a safetensors file, or none if it is damaged, which is reported on opening it."""
    with failures_as_bad_input(path), suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        size = path.stat().st_size
        length = int.from_bytes(read_range(path, 0, 8), "little") if size > 8 else 0
        if 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
            header = json.loads(read_range(path, 8, 8 + length))
            return {key: [*map(int, x["shape"])] for key, x in header.items() if key != "__metadata__"}
    return {}
