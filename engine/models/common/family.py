"""What a family's file provides."""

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
    name: str  # The `model_type` of its config.json.
    read: Callable[[HfConfig], DecoderShape]
    block: Callable[[Any, Build], nnx.Module]
    weights: Mapping[str, Table | Callable[[DecoderShape], Table]]  # For `hf`, `maxtext` and `gguf`.
    exported_config: Callable[[Architecture], Architecture] = with_both_rotary_spellings
    exported_prefix: str = "model."  # Where transformers has no class for the text half alone.
    # Where transformers renames tensors as it loads them: patterns in the table's names, each with its replacement.
    # PEFT's adapters use the new names. A name becomes empty if transformers has no such tensor.
    module_names: Renames = ()
    transposed_experts: bool = False  # The `is_transposed` of transformers' experts, which orients PEFT's factors.


@dataclass(frozen=True)
class MediaFamily:
    """A text family with towers."""

    name: str  # The `model_type` of the outer config.json.
    text: Family
    read: Callable[[HfConfig, DecoderShape], DecoderShape]  # From the outer config: the text's shape with its towers.
    weights: Table | Callable[[DecoderShape], Table]  # Hugging Face's. These rows come before the text family's.
    # Patterns in other checkpoints' names, each with what the table has there. A name that becomes empty is left out.
    spellings: Renames = ()
    text_prefix: str = "model.language_model."  # What stands for the text family's `model.`
    module_names: Renames = ()  # As in `Family`, for the towers.

    def whole(self) -> Family:
        names = (*self.module_names, *self.text.module_names)
        return replace(
            self.text, name=self.name, weights={"hf": self._table}, exported_config=self._config, module_names=names
        )

    def respelled(self, name: str) -> str:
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
        if "mrope_section" in (rotary := text.get("rope_parameters") or {}):  # Where transformers 4 looks for it.
            text["rope_scaling"] = rotary
        shared = {name: config[name] for name in ("dtype", "torch_dtype", "tie_word_embeddings")}
        return outer | shared | {"text_config": text | outer["text_config"]}


def with_attention(text: DecoderShape, change: Callable[[AttentionShape], AttentionShape]) -> DecoderShape:
    """Changed in each layer that has the usual kind."""

    def changed(layer: Any) -> Any:
        return (
            replace(layer, attention=change(layer.attention)) if isinstance(layer.attention, AttentionShape) else layer
        )

    return replace(text, layers=tuple(map(changed, text.layers)))


def built_in_families(kind: Any = Family) -> dict[str, Any]:
    modules = [importlib.import_module(f"{models.__name__}.{m.name}") for m in pkgutil.iter_modules(models.__path__)]
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, kind)}
