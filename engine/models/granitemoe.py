"""Defines GraniteMoE: experts, and constant multipliers on the embeddings, scores, branches and logits."""

from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape, hf_fused_experts
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads GraniteMoE's architecture from its config."""
    hf.assume(attention_multiplier=1.0, embedding_multiplier=1.0, residual_multiplier=1.0, logits_scaling=1.0)
    norm = NormShape.read(hf)
    attention = AttentionShape.read(hf, scale=hf.number("attention_multiplier"))
    experts = ExpertsShape(RouterShape.read(hf), MlpShape.read(hf))
    layer = LayerShape(attention, experts, norm, branch_scale=hf.number("residual_multiplier"))
    scales = {"embed_scale": hf.number("embedding_multiplier"), "logit_scale": 1 / hf.number("logits_scaling")}
    return DecoderShape.read(hf, (layer,) * hf.get("num_hidden_layers"), norm, False, **scales)


_EXPERTS = Under(
    "mlp",
    "block_sparse_moe",
    Row("router.kernel", "router.layer.weight", TRANSPOSED, also=("router.weight",)),
    hf_fused_experts("input_linear.weight", "output_linear.weight"),
    hf_fused_experts(),
)
HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_NORMS, _EXPERTS), optional_prefix="model.")
FAMILY = Family(
    "granitemoe", read, Block, weights={"hf": HF_WEIGHTS}, module_names=((r"\.router\.layer\.", ".router."),)
)
