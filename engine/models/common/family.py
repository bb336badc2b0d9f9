"""Defines `Family` and `MediaFamily`, which are what a family's file provides."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from flax import nnx

from maxdeck.engine import models
from maxdeck.engine.config.architecture import Architecture, with_both_rotary_spellings
from maxdeck.engine.config.model import MULTIMODAL
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table

Renames = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Family:
    """Defines a model family: how to read its config, its block, and its weight tables."""

    name: str  # The `model_type` of its config.json.
    read: Callable[[HfConfig], DecoderShape]
    block: Callable[[Any, Build], nnx.Module]
    weights: Mapping[str, Table | Callable[[DecoderShape], Table]]  # The keys are `hf`, `maxtext` and `gguf`.
    exported_config: Callable[[Architecture], Architecture] = with_both_rotary_spellings
    exported_prefix: str = "model."  # Change it if transformers has no class for the text model alone.
    # The renames that transformers applies as it loads: each is a regex on the table's names and its replacement.
    # PEFT's adapters use the new names. A name becomes empty if transformers has no such tensor.
    module_names: Renames = ()
    transposed_experts: bool = False  # The `is_transposed` of transformers' experts, which orients PEFT's factors.


@dataclass(frozen=True)
class MediaFamily:
    """Defines a multimodal family, as a text family plus vision or audio towers."""

    name: str  # The `model_type` of the outer config.json.
    text: Family
    read: Callable[[HfConfig, DecoderShape], DecoderShape]  # It reads the outer config, and adds towers to the text.
    weights: Table | Callable[[DecoderShape], Table]  # The Hugging Face rows, which precede the text family's.
    # Regexes that turn other checkpoints' names into the table's. A tensor whose name becomes empty is left out.
    spellings: Renames = ()
    text_prefix: str = "model.language_model."  # This replaces the text family's prefix `model.`
    module_names: Renames = ()  # As in `Family`, for the towers.

    def whole(self) -> Family:
        """Returns a `Family` for the text model and the towers together, with only a Hugging Face table."""
        names = (*self.module_names, *self.text.module_names)
        return replace(
            self.text, name=self.name, weights={"hf": self._table}, exported_config=self._config, module_names=names
        )

    def respelled(self, name: str) -> str:
        """Converts a checkpoint's tensor name to the table's spelling, or to "" if the tensor is not needed."""
        older = (r"^language_model\.(?=lm_head)", ""), (r"^language_model\.(model\.)?", self.text_prefix)
        for pattern, replacement in (*older, *self.spellings):
            name = re.sub(pattern, replacement, name)
        return name

    def _table(self, shape: DecoderShape) -> Table:
        def inside(name: str) -> str:
            return re.sub(r"^model\.(?=\{?(layers|embed_tokens|norm|per_layer))", self.text_prefix, name)

        tables = (x if isinstance(x, Table) else x(shape) for x in (self.weights, self.text.weights["hf"]))
        rows = [replace(row, theirs=inside(row.theirs)) for table in tables for row in table.rows]
        return Table(*(replace(x, also=tuple(map(inside, x.also))) if isinstance(x, Row) else x for x in rows))

    def _config(self, config: Architecture) -> Architecture:
        outer = {name: x for name, x in config[MULTIMODAL].items() if name != "processor"}
        text = self.text.exported_config({n: x for n, x in config.items() if n not in (MULTIMODAL, "architectures")})
        rotary = text.get("rope_parameters") or {}
        if "mrope_section" in rotary:  # transformers 4 looks for it under the older key.
            text["rope_scaling"] = rotary
        shared = {name: config[name] for name in ("dtype", "torch_dtype", "tie_word_embeddings")}
        return outer | shared | {"text_config": text | outer["text_config"]}


def with_attention(text: DecoderShape, change: Callable[[AttentionShape], AttentionShape]) -> DecoderShape:
    """Returns `text` with `change` applied to each layer's attention, where that is an `AttentionShape`."""

    def changed(layer: Any) -> Any:
        if not isinstance(layer.attention, AttentionShape):
            return layer
        return replace(layer, attention=change(layer.attention))

    return replace(text, layers=tuple(map(changed, text.layers)))


def built_in_families(kind: Any = Family) -> dict[str, Any]:
    """Imports every file in `models`, and returns its families of this `kind` by name."""
    modules = [importlib.import_module(f"{models.__name__}.{m.name}") for m in pkgutil.iter_modules(models.__path__)]
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, kind)}
