"""Writes a folder that transformers, 4 or 5, loads."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.export.model import Export, as_json
from maxdeck.engine.checkpoints.huggingface import RenamedReader
from maxdeck.engine.checkpoints.reader import Reader, TensorInfo, blocks, in_reading_order
from maxdeck.engine.checkpoints.safetensors import header_bytes
from maxdeck.engine.checkpoints.streaming import Advance, as_stored, in_threads, raw
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.config import architecture
from maxdeck.engine.config.architecture import processor_files
from maxdeck.engine.formats.huggingface import CONFIG_FILE, GENERATION_FILE
from maxdeck.engine.storage.staging import Bytes, write_file, write_files

_TOKENIZER_SETTINGS = "tokenizer_config.json"
_SOURCE_ONLY_KEYS = ("auto_map", "transformers_version", "transformers_weights", "transformers.js_config")


def write(folder: Path, export: Export, advance: Advance) -> None:
    """Writes the weights as safetensors shards, with the config and the tokenizer's files."""
    table = export.model_spec.table("hf")
    prefix = export.model_spec.family.exported_prefix
    plain = ExportedReader(export.tensors.weights, list(table.links(export.shapes)), table.constants)
    reader = RenamedReader(plain, {re.sub(r"^model\.", prefix, name): name for name in plain.list()})
    totals = {"total_parameters": export.manifest.parameters, "total_size": export.tensor_bytes}
    write_shards(folder, "model", reader, export.shard_bytes, advance, totals)
    write_files(folder, side_files(export))


def write_shards(
    folder: Path, stem: str, reader: Reader, shard_bytes: int, advance: Advance, totals: Mapping[str, int]
) -> None:
    """Writes one safetensors file, or several with an index whose metadata is `totals`."""
    shards = _in_shards(reader.list(), shard_bytes)
    weight_map = dict[str, str]()
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        write_file(folder / name, file_pieces(reader, shard, advance))
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        index = {"metadata": totals, "weight_map": dict(sorted(weight_map.items()))}
        write_files(folder, {f"{stem}.safetensors.index.json": as_json(index)})


def _in_shards(tensors: Mapping[str, TensorInfo], limit: int) -> list[dict[str, TensorInfo]]:
    shards: list[list[str]] = []
    bytes_left = 0
    for name in in_reading_order(tensors):
        if not shards or tensors[name].bytes > bytes_left:
            shards.append([])
            bytes_left = limit
        shards[-1].append(name)
        bytes_left -= tensors[name].bytes

    def widest_first(name: str) -> int:  # So that each tensor is aligned.
        return -np.dtype(tensors[name].dtype).itemsize

    return [{name: tensors[name] for name in sorted(shard, key=widest_first)} for shard in shards]


def file_pieces(reader: Reader, shard: dict[str, TensorInfo], advance: Advance) -> Iterator[Bytes]:
    """Yields the bytes of one safetensors file: its header, and then each tensor block by block."""
    yield header_bytes(shard)
    parts = ((name, region, info.dtype) for name, info in shard.items() for region in blocks(info.shape))
    for block in in_threads(
        partial(as_stored, name, reader.read(name, region), dtype) for name, region, dtype in parts
    ):
        yield raw(block)
        advance(block.nbytes)


def side_files(export: Export) -> dict[str, bytes]:
    """Returns all files but the weights. The config comes last, since it makes the folder load as a model."""
    files = for_transformers_4_and_5(export.companions) | processor_files(export.model_spec.config)
    generation = json.loads(files.get(GENERATION_FILE, b"{}"))
    if export.stop_ids and set(np.ravel(generation.get("eos_token_id", [])).tolist()) != set(export.stop_ids):
        files[GENERATION_FILE] = as_json(generation | {"eos_token_id": export.stop_ids})
    return files | {CONFIG_FILE: as_json(_config(export))}


def _config(export: Export) -> dict[str, Any]:
    source = export.model_spec.config
    sizes = Counter[str]()
    config = {name: value for name, value in source.items() if name not in _SOURCE_ONLY_KEYS and name[0] != "_"}
    for info in export.tensors.weights.list().values():
        sizes[info.dtype] += info.bytes
    config["dtype"] = config["torch_dtype"] = sizes.most_common(1)[0][0]
    config["tie_word_embeddings"] = export.model_spec.shape.tied
    if predictors := export.model_spec.shape.predictors:
        config["num_nextn_predict_layers"] = predictors
    file = architecture.preset_file_of(source)
    if file and file.transformers_class and not export.model_spec.shape.has_score:
        config["architectures"] = [file.transformers_class]
    # Left out, these would take transformers' defaults, which belong to some other tokenizer.
    stop_ids = export.stop_ids[0] if len(export.stop_ids) == 1 else export.stop_ids or None
    config = {"bos_token_id": None} | config | {"eos_token_id": config.get("eos_token_id") or stop_ids}
    if not export.model_spec.shape.learned_positions:
        config = export.model_spec.family.exported_config(config)
    return dict(sorted(config.items()))


def for_transformers_4_and_5(files: dict[str, bytes]) -> dict[str, bytes]:
    """Rewrites the tokenizer's settings for transformers 4, which fails on a class and a list of version 5."""
    found = json.loads(files.get(_TOKENIZER_SETTINGS) or "{}")
    settings = dict(found)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return files if settings == found else files | {_TOKENIZER_SETTINGS: as_json(settings)}
