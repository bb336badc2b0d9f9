"""Defines Mixtral: standard attention, and the top two of eight experts in place of the MLP."""

from functools import partial

from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, hf_single_experts
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import maxtext_table
from maxdeck.engine.models.llama import GGUF_WEIGHTS
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads Mixtral's architecture from its config."""
    hf.assume(rope_theta=1e6, num_key_value_heads=8)
    norm = NormShape.read(hf, 1e-5)
    attention = AttentionShape.read(hf, window=hf.optional("sliding_window", int))
    layer = LayerShape(attention, ExpertsShape(RouterShape.read(hf), MlpShape.read(hf)), norm)
    return DecoderShape.read(hf, (layer,) * hf.get("num_hidden_layers"), norm)


_EXPERTS = Under(
    "mlp", "block_sparse_moe", Row("router.kernel", "gate.weight", TRANSPOSED), hf_single_experts("{w1,w3,w2}")
)
HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_NORMS, _EXPERTS, HF_EXPERTS), optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="mixtral", folds_query_scale=True, experts="MoeBlock_0")
FAMILY = Family(
    "mixtral",
    read,
    Block,
    weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS, "gguf": GGUF_WEIGHTS},
    module_names=((r"\.block_sparse_moe\.", ".mlp."),),
)
