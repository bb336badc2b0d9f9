"""Defines Mistral: the standard block, with the same sliding window in every layer or in none."""

from functools import partial

from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.block import HF_LAYERS, Block, LayerShape
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import maxtext_table
from maxdeck.engine.models.llama import GGUF_WEIGHTS
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig) -> DecoderShape:
    """Reads Mistral's architecture from its config."""
    hf.assume(sliding_window=4096, num_key_value_heads=8)
    hf.require("layer_types", [])
    norm = NormShape.read(hf)
    attention = AttentionShape.read(hf, window=hf.optional("sliding_window", int))
    return DecoderShape.read(hf, (LayerShape(attention, MlpShape.read(hf), norm),) * hf.get("num_hidden_layers"), norm)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="mistral", folds_query_scale=True)
FAMILY = Family("mistral", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS, "gguf": GGUF_WEIGHTS})
