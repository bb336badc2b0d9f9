"""Converts a video model. For diffusers, the result is a whole pipeline, with its encoders."""

from dataclasses import dataclass, replace
from pathlib import Path

from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.opening import OpenedModel
from maxdeck.engine.checkpoints.pipelines import write_pipeline
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.checkpoints.source_model import SourceModel, host_build
from maxdeck.engine.checkpoints.streaming import Advance
from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import pinned_name
from maxdeck.engine.formats.pipelines import TRANSFORMER
from maxdeck.engine.infer.video_encoders import find_encoders
from maxdeck.engine.models.video.pipeline import read_pipeline
from maxdeck.engine.weight_maps.table import Table


@dataclass(frozen=True, kw_only=True)
class PipelineExport(Export):
    """Holds a video model with its encoders' weights and tables, to be written as a diffusers pipeline."""

    encoders: dict[str, tuple[Reader, Table]]

    @property
    def tensor_bytes(self) -> int:
        """Returns the size of the transformer's and the encoders' tensors together."""
        return super().tensor_bytes + sum(
            x.bytes for reader, _ in self.encoders.values() for x in reader.list().values()
        )

    @staticmethod
    def writer(folder: Path, export: "PipelineExport", advance: Advance) -> None:
        """Writes the pipeline, with one subfolder for each part."""
        parts = {TRANSFORMER: (export.tensors.weights, export.model_spec.table("hf")), **export.encoders}
        write_pipeline(folder, export.model_spec.config, parts, export.companions, export.shard_bytes, advance)


def video_export(source: SourceModel, video: VideoConfig, to: str, tensors: OpenedModel, shard_bytes: int) -> Export:
    """Returns what to write for a video model. maxdeck's format only names the encoders, as a run does."""
    if to == "peft":
        raise InputError("A video model's adapter cannot be written for PEFT. Use --to hf --merge-lora.")
    config = source.config
    found = find_encoders(source.config, video.encoders_path, source.stored)
    pipeline = read_pipeline(source.model_spec.config | found.configs)
    model = pipeline.encoders(host_build())
    readers = found.open(model)
    manifest = pipeline.manifest(host_build())
    if to == "maxdeck":
        settings = (tensors.record.get("config") or config.flat()) | {"encoders_path": pinned_name(found.model)}
        tensors = replace(tensors, record=tensors.record | {"config": settings})
        return Export(config, pipeline, manifest, tensors, {}, [], shard_bytes)
    encoders = {part: (readers[part], table) for part, table in model.tables().items()}
    files = found.tokenizer.files()
    return PipelineExport(config, pipeline, manifest, tensors, files, [], shard_bytes, encoders=encoders)
