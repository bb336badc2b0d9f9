"""Reads the configs and tensor names of hybrid models, which interleave linear attention with full attention."""

from typing import Any

from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.gated_deltanet import TAPS, DeltaShape
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under, beside

LINEAR = "linear_attention"


def read_gated_attention(hf: HfConfig, norm: NormShape) -> AttentionShape:
    """Reads Qwen3-Next's full attention, which has an output gate and QK norm."""
    hf.require("attn_output_gate", True)
    return AttentionShape.read(hf, default_head_dim=256, gated=True).with_head_norm(norm)


def interleaved_mixers(hf: HfConfig, linear: DeltaShape, full: Any, period: int) -> list[Any]:
    """Returns each layer's token mixer. Without `layer_types`, the last layer of each `period` is `full`."""
    hf.ignore("mamba_ssm_dtype")  # The state is always float32 here.
    shapes = {LINEAR: linear, "full_attention": full} | ({"indexed_attention": full} if full.indexer else {})
    return [
        shapes[kind]
        for kind in hf.per_layer("layer_types", lambda n: LINEAR if (n + 1) % period else "full_attention", shapes)
    ]


_SPLIT_PROJECTIONS = (
    Row("{q,k,v}.kernel", "in_proj_qkv.weight", TO_HEADS, groups=1),
    Row("gate.kernel", "in_proj_z.weight", TO_HEADS),
    Row("{strength,decay}.kernel", "in_proj_{b,a}.weight", TRANSPOSED),
)


def hf_hybrid_attention(projections: tuple[Row, ...] = _SPLIT_PROJECTIONS) -> Under:
    """Returns the Hugging Face rows of both the Gated DeltaNet layers and the gated attention layers."""
    linear = beside(
        "log_rate",
        *projections,
        Row("{q,k,v}_conv.taps", "conv1d.weight", TAPS, groups=1),
        Row("{log_rate,decay_bias,norm.scale}", "{A_log,dt_bias,norm.weight}"),
        Row("out.kernel", "out_proj.weight", FROM_HEADS),
    )
    gated = (
        Row("{q,gate}.kernel", "q_proj.weight", "(heads part dim) embed -> part embed heads dim"),
        Row("{q,gate}.bias", "q_proj.bias", "(heads part dim) -> part heads dim"),
    )
    return Under(
        "", "", Under("attention", "linear_attn", linear), Under("attention", "self_attn", *gated), HF_ATTENTION
    )
