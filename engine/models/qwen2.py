"""Defines Qwen2 and 2.5: biases on the queries, keys and values, and an optional sliding window in later layers."""

from dataclasses import replace

from maxdeck.engine.layers.attention.self_attention import AttentionShape, read_late_windows
from maxdeck.engine.layers.block import HF_LAYERS, Block, LayerShape
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    attention_rows,
    common_value,
    layers_table,
    maxtext_settings,
    mlp_rows,
    require,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig) -> DecoderShape:
    """Reads Qwen2's architecture from its config."""
    hf.require("attention_bias", True)
    hf.require("use_mrope", False)
    norm = NormShape.read(hf)
    mlp = MlpShape.read(hf)
    attention = AttentionShape.read(hf, bias=True, out_bias=False)
    layers = tuple(LayerShape(replace(attention, window=window), mlp, norm) for window in read_late_windows(hf))
    return DecoderShape.read(hf, layers, norm)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings."""
    layer = common_value(shape.layers, "their windows")
    require(not layer.attention.window, "sliding windows")
    settings = maxtext_settings(shape, layer, "qwen2") | {"attention_bias": True}
    require(settings["rope_type"] == "default", "a rotary scaling")
    return layers_table(settings, MAXTEXT_NORMS, attention_rows(), mlp_rows())


GGUF_WEIGHTS = Gguf("qwen2", must=("attention.bias", "attention.out_bias"), heads_fill_width=True)
FAMILY = Family("qwen2", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights, "gguf": GGUF_WEIGHTS})
