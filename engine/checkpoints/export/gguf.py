"""Writes a GGUF file for llama.cpp. The gguf library makes the header, and the tensors are streamed after it."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.reader import (
    Reader,
    Shape,
    TensorInfo,
    as_contiguous,
    blocks,
    in_reading_order,
    pattern,
)
from maxdeck.engine.checkpoints.streaming import Advance, as_stored, in_threads, raw
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.models.common.gguf import ROPE_FREQS
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.staging import Bytes, write_file

HEADER = "header"  # The export's only companion.
_ALIGNMENT = 32
_Q8_0 = "q8_0"
_Q8_0_VALUES = 32  # A block has so many int8 values of one row, and a float16 scale.
_Q8_0_BYTES = 34
_Q8_0_LARGEST = 127 * float(np.finfo(np.float16).max)
_TYPES = {
    "float32": ("F32", "ALL_F32"),
    "float16": ("F16", "MOSTLY_F16"),
    "bfloat16": ("BF16", "MOSTLY_BF16"),
    _Q8_0: ("Q8_0", "MOSTLY_Q8_0"),
}


@dataclass(frozen=True, kw_only=True)
class GgufExport(Export):
    """Holds a model to be written as GGUF, with the Modelfile that goes beside it."""

    is_quantized: bool
    modelfile_instructions: str  # All but FROM, which names the file.

    @property
    def tensor_bytes(self) -> int:
        """Returns the size of the tensors as the file stores them."""
        return sum(tensor.bytes for tensor in _contents(self)[1].values())


class _Tensor(NamedTuple):
    shape: Shape
    dtype: str  # A key of `_TYPES`.

    @property
    def bytes(self) -> int:
        if self.dtype == _Q8_0:
            return math.prod(self.shape) // _Q8_0_VALUES * _Q8_0_BYTES
        return TensorInfo(*self).bytes


def _stored_dtype(name: str, info: TensorInfo, is_quantized: bool) -> str:
    """Returns a tensor's type in the file, by llama.cpp's rules. It takes vectors in float32 alone."""
    if len(info.shape) == 1 or "ffn_gate_inp" in name or (is_quantized and "position_embd" in name):
        return "float32"
    if not is_quantized:
        return info.dtype
    if info.shape[-1] % _Q8_0_VALUES == 0:
        return _Q8_0
    return "bfloat16" if info.dtype == "bfloat16" else "float16"


def _contents(export: GgufExport) -> tuple[Reader, dict[str, _Tensor], Any]:
    """Returns the reader, the tensors to write, and any RoPE frequency factors."""
    table = export.model_spec.table("gguf")
    reader = ExportedReader(export.tensors.weights, list(table.links(export.shapes)))
    listed = reader.list()
    tensors = {
        name: _Tensor(listed[name].shape, _stored_dtype(name, listed[name], export.is_quantized))
        for name in in_reading_order(listed)
    }
    if (rope_factors := table.settings.get(ROPE_FREQS)) is not None:
        tensors[ROPE_FREQS] = _Tensor(rope_factors.shape, "float32")
    return reader, tensors, rope_factors


def header(export: GgufExport, tokenizer: Mapping[str, Any]) -> bytes:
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
    writer.add_file_type(gguf.LlamaFileType[_TYPES[_Q8_0 if sizes[_Q8_0] else sizes.most_common(1)[0][0]][1]])
    if export.is_quantized:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if wide := dict.fromkeys(pattern(name) for name, info in tensors.items() if info.dtype.endswith("float16")):
            notice(
                f"Q8_0 needs rows of a multiple of {_Q8_0_VALUES} values, so these have 16 bits: {short_list(wide)}."
            )
    for name, value in {**{f"{writer.arch}.{name}": value for name, value in settings.items()}, **tokenizer}.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(Path(folder, HEADER))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return Path(folder, HEADER).read_bytes()


def _encoded(name: str, block: np.ndarray, dtype: str) -> np.ndarray:
    """Returns a block of whole rows as the file stores it."""
    if dtype != _Q8_0:
        return as_stored(name, block, dtype)
    import gguf

    values = as_contiguous(block, "float32")
    if not -_Q8_0_LARGEST <= values.min() <= values.max() <= _Q8_0_LARGEST:  # NaN fails this too.
        raise InputError(
            f"{name} has NaN, infinity or values beyond what Q8_0 can hold. `inspect --stats` shows them. "
            "Use another --dtype."
        )
    with np.errstate(over="ignore", invalid="ignore"):  # A subnormal scale has no inverse, and is stored as 0.
        return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)


def write(file: Path, export: GgufExport, advance: Advance) -> None:
    """Writes the header from the export's companions, and then the aligned tensors."""
    reader, tensors, rope_factors = _contents(export)

    def pieces() -> Iterator[Bytes]:
        yield export.companions[HEADER] + bytes(-len(export.companions[HEADER]) % _ALIGNMENT)
        for name, info in tensors.items():
            values = (
                [rope_factors] if name == ROPE_FREQS else (reader.read(name, region) for region in blocks(info.shape))
            )
            for block in in_threads(partial(_encoded, name, part, info.dtype) for part in values):
                yield raw(block)
                advance(block.nbytes)
            yield bytes(-info.bytes % _ALIGNMENT)

    write_file(file, pieces())
