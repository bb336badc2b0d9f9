"""Defines Gemma 1: embeddings scaled by sqrt(width), and norms that multiply by 1 + scale."""

from dataclasses import replace

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.block import HF_LAYERS, Block, LayerShape
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    PLUS_ONE,
    attention_rows,
    head_sizes,
    mlp_rows,
    only_layer,
    rotary_base,
    scaled_embedding_table,
    sizes,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import Row, Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads Gemma 1's architecture from its config."""
    hf.assume(hidden_act="gelu_pytorch_tanh", num_key_value_heads=16)
    hf.require("use_bidirectional_attention", False)
    hf.require("hidden_activation", "gelu_pytorch_tanh")
    norm = NormShape.read(hf, offset=1.0)
    mlp = MlpShape.read(hf)
    if mlp.activation == "gelu":  # The first configs say "gelu", but mean the tanh approximation.
        mlp = replace(mlp, activation="gelu_pytorch_tanh")
    layer = LayerShape(AttentionShape.read(hf, default_head_dim=256), mlp, norm)
    return DecoderShape.read(hf, (layer,) * hf.get("num_hidden_layers"), norm, tied=True, embed_scale=norm.size**0.5)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings. MaxText folds the attention scale into the queries."""
    attention = only_layer(shape).attention
    settings = sizes(shape, "gemma") | head_sizes(attention) | {"rope_max_timescale": rotary_base(attention.rotary)}
    norms = Row("{attention,mlp}_norm.scale", "pre_{self_attention,ffw}_norm.scale", change=PLUS_ONE)
    layers = Under(
        "layers.{n}", "decoder.layers_{n}", norms, attention_rows(queries=Change(attention.scale)), mlp_rows()
    )
    return scaled_embedding_table(shape, settings, layers, scanning=Scanning())


FAMILY = Family("gemma", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights})
