"""Defines Qwen3: QK norm, and an optional sliding window in the later layers."""

from dataclasses import replace
from functools import partial

from maxdeck.engine.layers.attention.self_attention import AttentionShape, read_late_windows
from maxdeck.engine.layers.block import HF_LAYERS, Block, LayerShape
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import maxtext_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig) -> DecoderShape:
    """Reads Qwen3's architecture from its config."""
    norm = NormShape.read(hf)
    mlp = MlpShape.read(hf)
    attention = AttentionShape.read(hf, default_head_dim=128).with_head_norm(norm)
    layers = tuple(LayerShape(replace(attention, window=window), mlp, norm) for window in read_late_windows(hf))
    return DecoderShape.read(hf, layers, norm)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="qwen3", folds_query_scale=False)
GGUF_WEIGHTS = Gguf("qwen3", must=("attention.head_norm",))
FAMILY = Family("qwen3", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS, "gguf": GGUF_WEIGHTS})
