"""What a family's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx

from maxdeck.engine.config.shape import Architecture, with_both_rotary_spellings
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.table import Table


@dataclass(frozen=True)
class Family:
    name: str  # The `model_type` of its config.json.
    read: Callable[[HfConfig], DecoderShape]
    block: Callable[[Any, Build], nnx.Module]
    weights: Mapping[str, Table | Callable[[DecoderShape], Table]]  # For `hf`, `maxtext` and `gguf`.
    exported_config: Callable[[Architecture], Architecture] = with_both_rotary_spellings
    exported_prefix: str = "model."  # Where transformers has no class for the text half alone.
