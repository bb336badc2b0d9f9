"""Reads a Hugging Face model's tensors under transformers' names, dequantized, and whole or only its text half."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.quantized import DequantizedReader
from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo
from maxdeck.engine.checkpoints.safetensors import SafetensorsReader, weight_files
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import CONFIG_FILE, HuggingFaceModel
from maxdeck.engine.notices import notice
from maxdeck.engine.storage import hub
from maxdeck.engine.storage.hub_file import NoRangesError

Respell = Callable[[str], str]  # Maps a stored tensor's name to a multimodal family's name for it.
_DEQUANTIZED = ("fp8", "mxfp4")
_TEXT_HALF = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?(.+)")


class RenamedReader:
    """Reads some of another reader's tensors under new names. `names` has the stored name for each new one."""

    def __init__(self, stored: Reader, names: dict[str, str]) -> None:
        self._stored = stored
        self._names = names
        self._tensors = {name: stored.list()[old] for name, old in names.items()}

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors by their new names."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor by its new name."""
        return self._stored.read(self._names[name], slices)


def quantization(model: HuggingFaceModel) -> dict[str, Any]:
    """Returns the `quantization_config` of the model or of its text half, or an empty dict."""
    config = model.settings(CONFIG_FILE) or {}
    halves = (half for half in (config, config.get("text_config")) if isinstance(half, dict))
    settings: Any = next(filter(None, (half.get("quantization_config") for half in halves)), {})
    return settings if isinstance(settings, dict) else {"quant_method": str(settings)}


def open_files(model: HuggingFaceModel) -> SafetensorsReader:
    """Opens the files of a full model. An adapter is opened through its family's table, in `opening`."""
    if model.base:
        raise InputError(
            f"{model.name} is an adapter of a family that is not supported. Give its file with model_file=."
        )
    settings = quantization(model)
    method = settings.get("quant_method", "an unnamed method")
    if settings and method not in _DEQUANTIZED:
        raise InputError(
            f"{model.name} is quantized with {method} (quantization_config), and only FP8 and MXFP4 are read. Use its "
            "unquantized release, or dequantize it with transformers and save it again."
        )
    return SafetensorsReader(*weight_files(model))


def open_tensors(
    model: HuggingFaceModel, respelled: Respell = str, *, with_towers: bool = False, files: Reader | None = None
) -> Reader:
    """Opens the tensors of a full model. `files` is the result of `open_files`, if the caller has it."""
    reader = _renamed(DequantizedReader(files or open_files(model), quantization(model)), respelled)
    return reader if with_towers else _text_half(reader, model.name)


def text_model_name(name: str) -> str:
    """Returns the name that a tensor of a multimodal model's text half has in the text model alone."""
    if text := _TEXT_HALF.fullmatch(name):
        return text[1] if text[1].startswith("lm_head.") else f"model.{text[1]}"
    return name


def _renamed(reader: Reader, respelled: Respell) -> Reader:
    names = {new: name for name in reader.list() if (new := respelled(name))}
    return reader if names.keys() == reader.list().keys() else RenamedReader(reader, names)


def headers_only(opened: Callable[[], Reader]) -> Reader:
    """Opens a model without downloading its weights, unless the hub refuses byte ranges."""
    with suppress(NoRangesError), hub.streaming():
        return opened()
    return opened()


def tensor_headers(model: HuggingFaceModel) -> Mapping[str, TensorInfo]:
    """Returns what `open_tensors` would list. From the hub it works for any quantization, and fetches only headers."""
    files = None if model.folder else headers_only(lambda: SafetensorsReader(*weight_files(model)))
    return open_tensors(model, files=files).list()


def _text_half(reader: Reader, origin: str) -> Reader:
    names = {text_model_name(name): name for name in reader.list() if _TEXT_HALF.fullmatch(name)}
    if not names:
        return reader
    names |= {name: name for name in reader.list() if name.startswith("lm_head.")}
    notice(
        f"{origin} is multimodal. Its text half is used, and {len(reader.list()) - len(names)} other tensors are not. "
        "use_multimodal=true keeps its towers."
    )
    return RenamedReader(reader, names)
