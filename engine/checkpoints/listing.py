"""Lists a stored model's tensors under its own keys, from its metadata alone. It needs no JAX and no known family."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.huggingface import headers_only, quantization
from maxdeck.engine.checkpoints.quantized import DequantizedReader
from maxdeck.engine.checkpoints.reader import Reader, Shape, TensorInfo, blocks, pattern
from maxdeck.engine.checkpoints.safetensors import SafetensorsReader, weight_files
from maxdeck.engine.formats.huggingface import CONFIG_FILE, HuggingFaceModel, pipeline_component
from maxdeck.engine.formats.maxtext import MaxTextModel, group_and_name, is_buffer, layer_of
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.native import ITEMS, WEIGHTS, Checkpoint, from_newest_intact
from maxdeck.engine.formats.orbax import OrbaxItem
from maxdeck.engine.formats.pipelines import PIPELINE_FILE
from maxdeck.engine.storage.buckets import any_path

# A tensor is in the first part whose pattern matches its name. Roles cannot serve: only supported families have them.
_PARTS = {
    "other": r"^(model\.)?(vision|visual|audio|multi_modal)|^(weights\.)?towers\.",
    "norms": r"norm|\bln_",
    "experts": r"expert|moe|router|\.mlp\.gate\.(weight|e_score)",
    "attention": r"attn|attention",
    "mlp": r"mlp|feed_forward|ffn|ffw",
    "embeddings": r"embed|\bw[tp]e\b|lm_head|logits_dense|positions",
}
PARTS = ("embeddings", "attention", "mlp", "experts", "norms", "optimizer", "other")
_NO_PARAMETER = (
    *(".attn.bias", ".attn.masked_bias", "inv_freq", "position_ids"),  # Masks and positions that were saved.
    *("_scale_inv", "_scales", ".input_scale"),  # Quantization scales.
    *("e_score_correction_bias", "expert_bias", ".ffn.gate.bias", "tid2eid"),  # Routers' buffers.
    *("layer_scalar", "layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"),
)


class TensorEntry(NamedTuple):
    """Describes one stored tensor. `part` is one of `PARTS`."""

    key: str
    shape: Shape
    dtype: str
    bytes: int
    parameters: int  # 0 for what is not a weight.
    part: str
    sharding: str = ""


@dataclass(frozen=True)
class Listing:
    """Describes a stored model and its tensors, for `inspect`."""

    name: str
    format: str
    family: str | None
    step: int | None
    entries: list[TensorEntry]
    values: Callable[[str], Iterator[np.ndarray]]  # Reads a tensor's values in pieces.
    details: Mapping[str, Any]

    @property
    def parameters(self) -> int:
        """Returns the number of parameters, without buffers, scales and optimizer state."""
        return sum(entry.parameters for entry in self.entries)


@cache
def _part(folded: str) -> str:
    return next((part for part, words in _PARTS.items() if re.search(words, folded.lower())), "other")


@cache
def _sizes(info: TensorInfo) -> tuple[int, int]:
    return info.bytes, math.prod(info.shape)


def _weight(key: str, info: TensorInfo, parameters: int | None = None) -> TensorEntry:
    size, count = _sizes(info)
    return TensorEntry(key, *info, size, count if parameters is None else parameters, _part(pattern(key)))


def _state(key: str, info: TensorInfo, part: str) -> TensorEntry:
    return TensorEntry(key, *info, info.bytes, 0, part)


def list_model(model: StoredModel) -> Listing:
    """Lists a stored model of any format, without reading its weights."""
    if isinstance(model, HuggingFaceModel):
        return _of_huggingface(pipeline_component(model) if model.small_files([PIPELINE_FILE]) else model)
    if isinstance(model, MaxTextModel):
        return _of_maxtext(model)
    return from_newest_intact(model.checkpoints, partial(_of_checkpoint, model.name), only_sizes=True)


def _of_huggingface(model: HuggingFaceModel) -> Listing:
    config = model.settings(CONFIG_FILE) or {}
    adapter = model.adapter_settings()
    is_one_file = model.folder is not None and model.name.endswith(".safetensors") and any_path(model.name).is_file()

    def opened() -> Reader:
        files = ([any_path(model.name)], {}) if is_one_file else weight_files(model, adapter is not None)
        return SafetensorsReader(*files)

    stored = cache(opened)

    @cache
    def dequantized() -> Reader:
        return DequantizedReader(stored(), quantization(model))

    def values(key: str) -> Iterator[np.ndarray]:
        plain = dequantized()
        name = key if key in plain.list() else key.removesuffix("_blocks")
        reader = plain if name in plain.list() else stored()
        return (reader.read(name, region) for region in blocks(reader.list()[name].shape))

    tensors = (stored() if model.folder else headers_only(opened)).list()
    has_copy_of_embedding = config.get("tie_word_embeddings") and any(re.search("embed_tok|wte", k) for k in tensors)

    def parameters(key: str, info: TensorInfo) -> int | None:
        if key.endswith(_NO_PARAMETER) or (has_copy_of_embedding and key == "lm_head.weight"):
            return 0
        return 2 * info.bytes if key.endswith("_blocks") and info.dtype == "uint8" else None

    entries = [_weight(key, info, parameters(key, info)) for key, info in tensors.items()]
    details = {"quantization": quantization(model).get("quant_method")}
    if adapter:
        details = {
            "base": adapter.get("base_model_name_or_path"),
            "method": adapter.get("peft_type"),
            "rank": adapter.get("r"),
        }
    return Listing(model.name, "peft" if adapter else "hf", config.get("model_type"), None, entries, values, details)


def _chunks_of(item: OrbaxItem, key: str) -> Iterator[np.ndarray]:
    from maxdeck.engine.checkpoints.chunks import whole_chunks

    return whole_chunks(item, key)


def _of_maxtext(model: MaxTextModel) -> Listing:
    from maxdeck.engine.config.maxtext_architecture import decoder_blocks, fitting_presets

    entries = []
    items = {}
    for item in model.items:
        shardings = item.shardings()
        for key, leaf in item.leaves.items():
            group = group_and_name(key)[0]
            info = TensorInfo(*leaf)
            items[key] = item
            if group == "weights":
                entry = _weight(key, info, 0 if is_buffer(key) else None)
            else:
                entry = _state(key, info, "other" if group == "other" else "optimizer")
            entries.append(entry._replace(sharding=shardings.get(key, "")))
    layers = [place.layer for name, place in model.groups["weights"].items() if layer_of(name) is not None]
    blocks = decoder_blocks(model)
    stacking = "scanned" if any(layers) else "unscanned"
    details = {
        "same names as": blocks[1:] or None,
        "layers": stacking if layers else None,
        "presets that fit": fitting_presets(model) or None,
    }
    family = next(iter(blocks), None)
    return Listing(model.name, "maxtext", family, model.step, entries, lambda key: _chunks_of(items[key], key), details)


def _of_checkpoint(name: str, checkpoint: Checkpoint) -> Listing:
    record = checkpoint.record
    item = OrbaxItem(checkpoint.folder / ITEMS)
    buffers = {
        tensor["name"].replace("{n}", "*") for tensor in record["manifest"]["tensors"] if tensor["role"] == "buffer"
    }
    entries = []
    shardings = item.shardings()
    for group, arrays in record["arrays"].items():
        for array, facts in arrays.items():
            key = f"{group}.{array}"
            layers = (len(facts["checksums"]),) if facts["stacked"] else ()
            info = TensorInfo((*layers, *facts["layer_shape"]), facts["dtype"])
            is_buffer = pattern(facts["checksums"][0][0]) in buffers
            entry = _weight(key, info, 0 if is_buffer else None) if group == WEIGHTS else _state(key, info, "optimizer")
            entries.append(entry._replace(sharding=shardings.get(key, "")))
    details = {"checkpoint": str(checkpoint.folder) if Path(name).name != checkpoint.folder.name else None}
    if adapter := record.get("adapter"):
        details |= {"base": adapter["base"], "rank": record["config"]["lora_rank"]}
    family = record["manifest"]["family"]
    return Listing(name, "maxdeck", family, record["step"], entries, partial(_chunks_of, item), details)
