"""Reads a pipeline's frozen encoders, and writes a folder that diffusers' WanPipeline loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxdeck.engine.checkpoints.export.huggingface import write_shards
from maxdeck.engine.checkpoints.export.model import as_json
from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.checkpoints.streaming import Advance
from maxdeck.engine.checkpoints.translated import ExportedReader, ImportedReader
from maxdeck.engine.formats.huggingface import HuggingFaceModel, pipeline_component
from maxdeck.engine.formats.pipelines import (
    CONFIG_FILES,
    PIPELINE_CLASS,
    PIPELINE_FILE,
    SCHEDULER,
    TEXT_ENCODER,
    TOKENIZER,
    TRANSFORMER,
    VAE,
)
from maxdeck.engine.layers.state import array_specs, canonical_shapes
from maxdeck.engine.models.video.pipeline import Encoders
from maxdeck.engine.storage.staging import write_files
from maxdeck.engine.weight_maps.table import Table

_CLASSES = {
    TRANSFORMER: ["diffusers", "WanTransformer3DModel"],
    VAE: ["diffusers", "AutoencoderKLWan"],
    TEXT_ENCODER: ["transformers", "UMT5EncoderModel"],
    TOKENIZER: ["transformers", "T5TokenizerFast"],
}


def open_encoders(stored: HuggingFaceModel, encoders: Encoders) -> dict[str, Reader]:
    """Returns a reader for each frozen component. It checks names and shapes, and reads no weights."""
    readers: dict[str, Reader] = {}
    for part, table in encoders.tables().items():
        shapes = {n: shape for n, shape in canonical_shapes(array_specs(encoders)).items() if n.startswith(part)}
        folder = pipeline_component(stored, part)
        tensors = open_tensors(folder)
        readers[part] = ImportedReader(tensors, table, [*table.links(shapes, tensors.list())], shapes, folder.name)
    return readers


def write_pipeline(
    folder: Path,
    architecture: Mapping[str, Any],
    parts: Mapping[str, tuple[Reader, Table]],
    tokenizer_files: Mapping[str, bytes],
    shard_bytes: int,
    advance: Advance,
) -> None:
    """Writes each component's weights and config, the tokenizer, and last model_index.json."""
    for part, (canonical, table) in parts.items():
        exported = ExportedReader(
            canonical, [*table.links({name: info.shape for name, info in canonical.list().items()})]
        )
        stem = "model" if part == TEXT_ENCODER else "diffusion_pytorch_model"
        totals = {"total_size": sum(info.bytes for info in exported.list().values())}
        write_shards(folder / part, stem, exported, shard_bytes, advance, totals)
    write_files(folder / TOKENIZER, tokenizer_files)
    own = {name: x for name, x in architecture.items() if name not in (*CONFIG_FILES, "model_type")}
    write_files(folder, {name: as_json(architecture.get(part, own)) for part, name in CONFIG_FILES.items()})
    classes = _CLASSES | {SCHEDULER: ["diffusers", architecture[SCHEDULER]["_class_name"]]}
    write_files(folder, {PIPELINE_FILE: as_json({"_class_name": PIPELINE_CLASS, **classes})})
