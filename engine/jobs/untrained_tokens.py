"""Finds special tokens that a job's data uses and its base model never learned. Under LoRA their rows are trained.

A base model's rows for chat tokens are often zero, or the same as those of every other unused token. With those
frozen, the model could never learn to end its turn.
"""

from collections.abc import Sequence

import numpy as np

from maxdeck.engine.checkpoints.opening import open_weights
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.peft import trainable_tokens
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.head import TOKEN_TABLES
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice

# A row is untrained if it is this near to zero or to another special token's, as a share of an ordinary row's norm.
# In SmolLM2-135M the end of turn is at 0.015 from an unused token's row, and after instruction tuning at 0.14.
UNTRAINED_DISTANCE = 0.05
_ORDINARY_ROWS = 256
_COMPARED_TOKENS = 64


def untrained_token_ids(
    dataset: Dataset, model_spec: ModelSpec, build: Build, tokenizer: Tokenizer | None, saved: StoredModel | None
) -> tuple[int, ...]:
    """Returns those tokens' ids. A job that continues an adapter keeps that adapter's, whatever its data is now."""
    config = dataset.config
    if not config.lora.enable_lora:
        return ()
    if not saved and config.lora.lora_restore_path:
        saved = stored_model(config, config.lora.lora_restore_path, "lora_restore_path")
    if isinstance(saved, MaxdeckModel):
        return tuple(saved.record().get("adapter", {}).get("token_ids", ()))
    ids = trainable_tokens(saved.adapter_settings() or {}) if isinstance(saved, HuggingFaceModel) else None
    if ids:
        return tuple(sorted(set(ids)))
    if not (config.model.load_parameters_path and dataset.train and isinstance(tokenizer, HuggingFaceTokenizer)):
        return ()
    special = sorted(tokenizer.inner.convert_tokens_to_ids(tokenizer.special_tokens()))
    named = tokenizer.inner.convert_tokens_to_ids([*config.data.new_tokens])
    if not (used := sorted({*special} & {*dataset.train.seen_ids, *dataset.train.end_ids} - {*named})):
        return ()
    base = stored_model(config, config.model.load_parameters_path)
    specs = array_specs(model_spec.build(build))
    weights = open_weights(base, model_spec, specs, grows=bool(config.data.new_tokens))
    others = [token for token in special if token not in used and token not in named][:_COMPARED_TOKENS]
    tables = [name for name in TOKEN_TABLES if name in specs]
    found = sorted({token for table in tables for token in _untrained_in(weights, table, used, others)})
    if found:
        names = short_list(tokenizer.inner.convert_ids_to_tokens(found))
        notice(f"The model never learned {names}, so their rows are trained beside the adapter.")
    return tuple(found)


def _untrained_in(weights: Reader, table: str, used: Sequence[int], others: Sequence[int]) -> list[int]:
    def rows(start: int, count: int) -> np.ndarray:
        return weights.read(table, (slice(start, start + count),)).astype(np.float32)

    middle = weights.list()[table].shape[0] // 2
    ordinary = np.median(np.linalg.norm(rows(middle // 2, min(_ORDINARY_ROWS, middle)), axis=1))
    special = np.concatenate([rows(token, 1) for token in (*used, *others)])
    compared = np.concatenate([special, np.zeros_like(special[:1])])
    distances = (np.linalg.norm(np.delete(compared, n, 0) - special[n], axis=1).min() for n in range(len(used)))
    return [token for token, distance in zip(used, distances, strict=True) if distance < UNTRAINED_DISTANCE * ordinary]
