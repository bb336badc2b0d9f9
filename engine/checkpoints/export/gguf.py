"""Writes a GGUF file for llama.cpp. The gguf library makes the header, and the tensors are streamed after it."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.reader import Reader, TensorInfo, blocks, in_reading_order
from maxdeck.engine.checkpoints.streaming import Advance, as_stored, in_threads, raw
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.models.common.gguf import ROPE_FREQS
from maxdeck.engine.storage.staging import Bytes, write_file

HEADER = "header"  # The export's only companion.
_ALIGNMENT = 32
_TYPES = {"float32": ("F32", "ALL_F32"), "float16": ("F16", "MOSTLY_F16"), "bfloat16": ("BF16", "MOSTLY_BF16")}


def _contents(export: Export) -> tuple[Reader, dict[str, TensorInfo], Any]:
    """Returns the reader, the tensors to write, and any RoPE frequency factors.

    llama.cpp takes vectors in float32 alone, and its routers are kept so too.
    """
    table = export.model_spec.table("gguf")
    reader = ExportedReader(export.tensors.weights, list(table.links(export.shapes)))
    tensors = {name: reader.list()[name] for name in in_reading_order(reader.list())}
    exact = (name for name, info in tensors.items() if len(info.shape) == 1 or "ffn_gate_inp" in name)
    tensors |= {name: tensors[name]._replace(dtype="float32") for name in exact}
    if (rope_factors := table.settings.get(ROPE_FREQS)) is not None:
        tensors[ROPE_FREQS] = TensorInfo(rope_factors.shape, "float32")
    return reader, tensors, rope_factors


def header(export: Export, tokenizer: Mapping[str, Any]) -> bytes:
    """Returns the file's header, with the model's settings, the tokenizer's and the list of tensors."""
    import gguf  # An optional dependency, which the command has checked for.

    model_spec = export.model_spec
    tensors = _contents(export)[1]
    sizes = Counter[str]()
    settings = {name: value for name, value in model_spec.table("gguf").settings.items() if name != ROPE_FREQS}
    settings["context_length"] = model_spec.shape.learned_positions or context_length(model_spec.config) or 2048
    writer = gguf.GGUFWriter(None, settings.pop("general.architecture"))
    for name, info in tensors.items():
        writer.add_tensor_info(name, info.shape, None, info.bytes, gguf.GGMLQuantizationType[_TYPES[info.dtype][0]])
        sizes[info.dtype] += info.bytes * (len(info.shape) > 1)
    writer.add_file_type(gguf.LlamaFileType[_TYPES[sizes.most_common(1)[0][0]][1]])
    for name, value in {**{f"{writer.arch}.{name}": value for name, value in settings.items()}, **tokenizer}.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(Path(folder, HEADER))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return Path(folder, HEADER).read_bytes()


def write(file: Path, export: Export, advance: Advance) -> None:
    """Writes the header from the export's companions, and then the aligned tensors."""
    reader, tensors, rope_factors = _contents(export)

    def pieces() -> Iterator[Bytes]:
        yield export.companions[HEADER] + bytes(-len(export.companions[HEADER]) % _ALIGNMENT)
        for name, info in tensors.items():
            values = (
                [rope_factors] if name == ROPE_FREQS else (reader.read(name, region) for region in blocks(info.shape))
            )
            for block in in_threads(partial(as_stored, name, part, info.dtype) for part in values):
                yield raw(block)
                advance(block.nbytes)
            yield bytes(-info.bytes % _ALIGNMENT)

    write_file(file, pieces())
