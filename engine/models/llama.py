"""Defines Llama 2 and 3: RMSNorm, RoPE (rescaled since 3.1), grouped-query attention and a SwiGLU MLP."""

from functools import partial

from maxdeck.engine.layers.attention.self_attention import AttentionShape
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
    """Reads Llama's architecture from its config."""
    hf.require("rope_interleaved", False)
    hf.ignore("is_llama_config")
    norm = NormShape.read(hf)
    layer = LayerShape(AttentionShape.read(hf), MlpShape.read(hf, bias=hf.get("mlp_bias", False)), norm)
    return DecoderShape.read(hf, (layer,) * hf.get("num_hidden_layers"), norm)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="llama2", folds_query_scale=True)
GGUF_WEIGHTS = Gguf("llama", may=("attention.bias", "mlp.bias"), scalings=("linear", "yarn", "any"), interleaved=True)
FAMILY = Family("llama", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS, "gguf": GGUF_WEIGHTS})
