"""Converts a model from any stored format to any other, through the family's weight tables, in constant memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from maxdeck.engine.checkpoints.adapters import AdaptedReader
from maxdeck.engine.checkpoints.export import gguf, huggingface, maxtext, native, peft
from maxdeck.engine.checkpoints.export.model import Export, as_json
from maxdeck.engine.checkpoints.maxtext import MOMENTS
from maxdeck.engine.checkpoints.reader import Reader, blocks
from maxdeck.engine.checkpoints.remote_tensors import reading_ahead
from maxdeck.engine.checkpoints.source_model import SourceModel, host_build
from maxdeck.engine.checkpoints.streaming import Advance, AveragedReader, RetypedReader
from maxdeck.engine.config.architecture import preset_file_of
from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.convert.agreement import ROUNDED_TOLERANCE, Agreement, agreement
from maxdeck.engine.convert.choices import Q8_0
from maxdeck.engine.convert.destination import modelfile_of, require_disk_space
from maxdeck.engine.convert.gguf_tokenizer import exported_tokenizer, tokenizer_keys
from maxdeck.engine.convert.modelfile import modelfile_instructions
from maxdeck.engine.data.tokenizers.tokenizer import load_tokenizer
from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel, base_of, is_adapter
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.orbax import OrbaxItem
from maxdeck.engine.formats.peft import ADAPTER_FILE
from maxdeck.engine.infer.companion_files import generation_files, tokenizer_files
from maxdeck.engine.layers.state import by_canonical_name
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import failures_as_os_errors
from maxdeck.engine.storage.staging import abandon, staged, staged_file, write_file
from maxdeck.engine.train.signals import cleanup_on_signal

WRITERS: dict[str, Callable[[Path, Export, Advance], None]] = {
    "hf": huggingface.write,
    "maxdeck": native.write,
    "maxtext": maxtext.write,
    "peft": peft.write,
}
_SAMPLED_WEIGHTS = 8


@dataclass(frozen=True)
class Conversion:
    """Holds a planned conversion: the source, the target format, and lazy readers of what will be written."""

    source: SourceModel
    to: str
    export: Export
    exact_weights: Reader  # Before any rounding.
    adapted: AdaptedReader | None = None  # The source's adapter, unless several sources are averaged.
    averaged_with: Sequence[StoredModel] = ()

    @property
    def is_quantized(self) -> bool:
        """Returns whether the result is a GGUF file in Q8_0."""
        return isinstance(self.export, gguf.GgufExport) and self.export.is_quantized

    @property
    def bytes(self) -> int:
        """Returns the size of the result: its tensors and its config and tokenizer files."""
        return self.export.tensor_bytes + sum(map(len, self.export.companions.values()))

    def write(self, destination: Path, advance: Advance, *, verify: bool = False) -> Agreement | None:
        """Writes the result. It appears under its name only once it is complete and, if asked, verified."""
        require_disk_space(destination, self.bytes)
        try:
            with (
                failures_as_os_errors(destination),
                (staged_file if self.to == "gguf" else staged)(destination) as folder,
                cleanup_on_signal(partial(abandon, folder)),
            ):
                with reading_ahead():
                    if isinstance(self.export, gguf.GgufExport):
                        gguf.write(folder / destination.name, self.export, advance)
                    else:
                        (getattr(self.export, "writer", None) or WRITERS[self.to])(folder, self.export, advance)
                found = self._verified(folder) if verify else None
        except OSError as error:
            raise JobError(
                f"Could not write {destination}: {error.strerror or first_line(error)}. "
                "The source and any earlier model at that path are unchanged."
            ) from error
        if isinstance(self.export, gguf.GgufExport):
            _write_modelfile(destination, self.export.modelfile_instructions)
        return found

    def _verified(self, folder: Path) -> Agreement:
        result: StoredModel = MaxdeckModel(str(folder), (folder,))
        if self.to in ("hf", "peft"):
            result = HuggingFaceModel(str(folder), folder)
        elif self.to == "maxtext":
            item = OrbaxItem(folder / maxtext.step_name(self.export) / "items")
            result = MaxTextModel(
                str(folder),
                (item,),
                companions=HuggingFaceModel(str(folder), folder),
                normalizes_logits=bool(
                    self.source.model_spec.table("maxtext").settings.get("normalize_embedding_logits")
                ),
            )
        found = agreement(self.source, self.exact_weights, result, self.adapted)
        if not found.holds:
            is_narrow = any(info.dtype.endswith("float16") for info in self.export.tensors.weights.list().values())
            fix = " Use --dtype float32." if is_narrow else ""
            raise JobError(f"The result's logits differ from the source's, so it was not kept: {found}.{fix}")
        return found


def _write_modelfile(gguf_file: Path, instructions: str) -> None:
    path = modelfile_of(gguf_file)
    try:
        with failures_as_os_errors(path), staged_file(path) as folder:
            write_file(folder / path.name, [f"FROM ./{gguf_file.name}\n{instructions}".encode()])
    except OSError as error:
        raise JobError(f"{gguf_file} is written, but {path} is not: {error.strerror or first_line(error)}.") from error


def plan_conversion(
    sources: Sequence[SourceModel],
    to: str,
    dtype: str | None,
    *,
    keep_optimizer: bool,
    shard_bytes: int,
    as_nnx: bool = False,
) -> Conversion:
    """Plans a conversion. Several sources are averaged. It refuses whatever it can without reading weights."""
    source, *others = sources
    is_quantized = dtype == Q8_0
    dtype = None if is_quantized else dtype  # The writer quantizes the exact values.
    if to == "maxtext" and source.model_spec.shape.predictors:
        raise InputError("MaxText's multi-token prediction layers take other inputs. Drop them with mtp_num_layers=0.")
    if source.model_spec.shape.blocks and to in ("gguf", "maxtext"):
        raise InputError(f"--to {to} does not support block diffusion. Use --to hf, or --to maxdeck.")
    if source.model_spec.shape.blocks and to != "maxdeck":
        notice("Only maxdeck will decode the result by blocks. transformers treats it as a causal model.")
    if as_nnx and any(spec.role == "buffer" for spec in source.specs.values()):
        raise InputError("--nnx does not support routers with biases or hash tables. Remove it.")
    if to == "gguf" and to not in source.model_spec.family.weights and not source.model_spec.media:
        raise InputError(
            f"The {source.model_spec.family.name} family cannot be written as GGUF. "
            "Use --to hf, and then llama.cpp's convert_hf_to_gguf.py if that knows the family."
        )
    if to == "gguf" and source.model_spec.shape.predictors:
        raise InputError("A GGUF file has no multi-token prediction layers. Drop them with mtp_num_layers=0.")
    if to != "maxdeck":
        source.model_spec.table("hf" if to == "peft" else to)
    preset_file = preset_file_of(source.model_spec.config) if to == "hf" else None
    if preset_file and preset_file.peer:
        notice(f"transformers has no {source.model_spec.family.name} model, so only maxdeck will load the result.")
    for other in others:
        if (other.model_spec.family.name, other.model_spec.shape) != (
            source.model_spec.family.name,
            source.model_spec.shape,
        ):
            raise InputError(
                f"{other.stored.name} has another shape than {source.stored.name}, so they cannot be averaged."
            )
    tensors = source.open(with_slots=keep_optimizer and not as_nnx)
    if tensors.slots and (others or to in ("hf", "gguf")):
        notice(f"The optimizer state is dropped: {'an average' if others else 'this format'} has none.")
        tensors = replace(tensors, slots={})
    trained = {name for spec in source.specs.values() if spec.role != "buffer" for name in spec.canonical_names}
    has_moments = tensors.slots.keys() == MOMENTS.keys() and trained <= tensors.slots["mu"].list().keys()
    if tensors.slots and to == "maxtext" and not has_moments:
        notice("The optimizer state is dropped: only AdamW's, for all the weights, can be written for MaxText.")
        tensors = replace(tensors, slots={})
    weights = (
        AveragedReader([tensors.weights, *(other.open().weights for other in others)]) if others else tensors.weights
    )
    adapted = None if others else tensors.adapted
    if adapted and dtype and to != "peft":
        _warn_of_rounding(adapted, dtype)
    if adapted and is_quantized:
        notice(f"--dtype {Q8_0} may round away a small adapter's update. Check the result, or use --dtype float16.")
    # A merged or averaged weight differs from a stored one by less than 16 bits can resolve.
    stored_as = dtype or ("float32" if adapted or others else None)
    tensors = replace(tensors, weights=RetypedReader(weights, dict.fromkeys(trained, stored_as) if stored_as else {}))

    config = source.config
    stop_ids = source.stored.stop_ids()
    averaged_with = [other.stored for other in others]
    if not config.is_language_model:
        from maxdeck.engine.convert.video import video_export

        export = video_export(source, config.section(VideoConfig), to, tensors, shard_bytes)
        return Conversion(source, to, export, weights, averaged_with=averaged_with)
    companions = tokenizer_files(config, source.stored, for_transformers=to != "maxdeck")
    if not companions and to == "gguf":
        raise InputError(f"{source.stored.name} has no tokenizer, and llama.cpp needs one. tokenizer_path= adds one.")
    if not companions:
        notice(f"{source.stored.name} has no tokenizer, so the result has none. tokenizer_path= adds one.")
    if config.data.tokenizer_path and not stop_ids:
        tokenizer = load_tokenizer(config, None)
        if tokenizer and tokenizer.eos_id is not None:
            stop_ids = [tokenizer.eos_id]
    companions |= generation_files(source.stored)
    manifest = source.model_spec.manifest(host_build())
    export = Export(config, source.model_spec, manifest, tensors, companions, stop_ids, shard_bytes, as_nnx)
    if to == "gguf":
        export = _as_gguf(export, is_quantized)
    elif to == "peft":
        export = _as_adapter(source, export, dtype)
    return Conversion(source, to, export, weights, adapted, averaged_with)


def _as_gguf(export: Export, is_quantized: bool) -> gguf.GgufExport:
    tokenizer = exported_tokenizer(export)
    keys = tokenizer_keys(export, tokenizer)
    instructions = modelfile_instructions(tokenizer, keys)
    planned = gguf.GgufExport(**vars(export), is_quantized=is_quantized, modelfile_instructions=instructions)
    return replace(planned, companions={gguf.HEADER: gguf.header(planned, keys)})


def _warn_of_rounding(adapted: AdaptedReader, dtype: str) -> None:
    """Measures the rounding error against the adapter's update, on a block each of a few weights."""
    names = [name for name in adapted.list() if adapted.rank(name)]
    error = 0.0
    update = 0.0
    for name in names[:: max(1, len(names) // _SAMPLED_WEIGHTS)]:
        region = next(blocks(adapted.list()[name].shape))
        merged = adapted.read(name, region).astype(np.float32)
        with np.errstate(all="ignore"):  # Values that overflow are reported when they are written.
            error += float(np.square(merged.astype(dtype).astype(np.float32) - merged).sum())
            update += float(np.square(merged - adapted.base.read(name, region).astype(np.float32)).sum())
    ratio = (error / update) ** 0.5 if update else 0.0
    if ratio > ROUNDED_TOLERANCE:
        notice(
            f"--dtype {dtype} rounds the merged weights by {ratio:.0%} of the adapter's update, and so may lose what "
            "was learned. Leave --dtype out to keep all of it, or check the result with --verify."
        )


def _as_adapter(source: SourceModel, export: Export, dtype: str | None) -> Export:
    adapted = export.tensors.adapted
    stored = source.stored
    if adapted is None or not isinstance(stored, MaxdeckModel):
        raise InputError(f"--to peft takes a run with enable_lora=true, which {stored.name} is not. Use --to hf.")
    base = _base_under_adapters(stored)
    config = base.config() if isinstance(base, HuggingFaceModel) else None
    adapter = peft.PeftExport(adapted, source.model_spec, by_canonical_name(source.specs), config)
    settings = adapter.settings | {"base_model_name_or_path": None}
    if isinstance(base, HuggingFaceModel):
        settings["base_model_name_or_path"] = str(base.folder or base.repository)
        settings["revision"] = None if base.folder else base.commit
    else:
        notice(f"PEFT cannot read the base, {base.name}. Convert that with --to hf, and load the adapter onto it.")
    floats = (key for key, info in adapter.tensors.list().items() if info.dtype == "float32")
    weights = RetypedReader(adapter.tensors, dict.fromkeys(floats, dtype) if dtype else {})
    companions = export.companions | {ADAPTER_FILE: as_json(settings)}
    return replace(export, tensors=replace(export.tensors, weights=weights), companions=companions)


def _base_under_adapters(model: StoredModel) -> StoredModel:
    """Returns the model below all adapters. A run that started from an adapter is exported with it, as one."""
    if isinstance(model, HuggingFaceModel) and model.base:
        return _base_under_adapters(model.base)
    if not isinstance(model, MaxdeckModel) or not is_adapter(model):
        return model
    base = base_of(model)
    if base is None or model.record()["config"]["routed_bias_update_rate"]:
        cause = "moved its routers' biases" if base else "began from random weights"
        raise InputError(f"{model.name} {cause}, which no adapter holds. Use --to hf --merge-lora.")
    return _base_under_adapters(base)
