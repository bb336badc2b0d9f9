"""Defines Envy: switch routing in every second layer, QK norm, a norm after the MLP, and scaled logits.

Only MaxText implements it, so its config keys and tensor names here follow those of similar Hugging Face models.
"""

from dataclasses import replace
from typing import Any

from flax import nnx

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.block import HF_NORMS, HF_NORMS_AROUND, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, hf_fused_experts
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    attention_rows,
    expert_rows,
    layers_table,
    maxtext_settings,
    mlp_rows,
    require,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under


class EnvyBlock(Block):
    """Adds a norm on the MLP's output to the standard block."""

    def __init__(self, shape: LayerShape, build: Build) -> None:
        super().__init__(shape, build)
        self.mlp_out_norm = nnx.data(Norm(shape.norm, build))


def read(hf: HfConfig) -> DecoderShape:
    """Reads Envy's architecture from its config."""
    norm = NormShape.read(hf, 1e-5)
    attention = AttentionShape.read(hf)
    dense = MlpShape.read(hf)
    attention = attention.with_head_norm(norm) if hf.get("use_qk_norm", True) else attention
    experts = ExpertsShape.read(hf, RouterShape.read(hf))
    step = hf.get("interleave_moe_layer_step")
    layers = tuple(
        LayerShape(attention, dense if (n + 1) % step else experts, norm) for n in range(hf.get("num_hidden_layers"))
    )
    shape = DecoderShape.read(hf, layers, norm, tied=True)
    return replace(shape, logit_scale=norm.size**-0.5) if shape.tied else shape


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings."""
    layers: Any = shape.layers
    step = 1 + next((n for n, layer in enumerate(layers) if isinstance(layer.mlp, ExpertsShape)), len(layers))
    settings = maxtext_settings(shape, layers[0], "envy") | {
        "normalize_embedding_logits": True,
        "use_post_ffw_norm": True,
    }
    require(settings["rope_type"] == "default" and not layers[0].attention.bias, "biases, or a rotary scaling")
    settings |= {"interleave_moe_layer_step": step, "inhomogeneous_layer_cycle_interval": step}
    norms = MAXTEXT_NORMS, Row("mlp_out_norm.scale", "post_ffw_norm.scale")
    return layers_table(
        settings, *norms, attention_rows(), mlp_rows(), expert_rows("MoeBlock_0"), scanning=Scanning(step)
    )


_LAYERS = hf_layers(
    HF_ATTENTION, HF_NORMS, HF_NORMS_AROUND, Under("mlp", "mlp", hf_fused_experts()), HF_EXPERTS, HF_MLP
)
FAMILY = Family("envy", read, EnvyBlock, {"hf": Table(HF_ENDS, _LAYERS), "maxtext": maxtext_weights})
