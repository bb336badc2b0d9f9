"""Defines Llama 4's text model: chunked attention, global NoPE layers, and routing weights on the experts' inputs."""

import math
from dataclasses import replace
from typing import Any

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape, hf_mlp
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    attention_rows,
    expert_rows,
    head_sizes,
    layers_table,
    mlp_rows,
    parts,
    require,
    require_pattern,
    sizes,
    usual_rotary,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under


def read_attentions(hf: HfConfig, norm: NormShape) -> list[AttentionShape]:
    """Returns each layer's attention: chunked with RoPE, or global with temperature tuning instead of RoPE."""
    nope = AttentionShape.read(hf, default_head_dim=128, rotary=None)
    with_rope = replace(nope, rotary=Rotary.read(hf, nope.head_dim, interleaved=True))
    if hf.get("use_qk_norm", True):
        with_rope = with_rope.with_head_norm(replace(norm, learned=False), norms_after_rotary=True)
    warming = (hf.get("floor_scale"), hf.get("attn_scale", 0.1))
    nope = replace(nope, warming=warming if hf.get("attn_temperature_tuning", None) else None)
    period = hf.get("no_rope_layer_interval")
    chunk = hf.optional("attention_chunk_size", int)
    uses_rope = hf.per_layer("no_rope_layers", lambda n: (n + 1) % period)  # Despite its name, 1 means RoPE.
    windows = {"chunked_attention": chunk, "full_attention": None}
    kinds = hf.per_layer("layer_types", lambda n: "chunked_attention" if uses_rope[n] else "full_attention", windows)
    pairs = zip(uses_rope, (windows[kind] for kind in kinds), strict=True)
    return [
        replace(with_rope if has_rope else nope, window=window, is_chunked=bool(window)) for has_rope, window in pairs
    ]


def read(hf: HfConfig) -> DecoderShape:
    """Reads the architecture of Llama 4's text model from its config."""
    hf.assume(rope_theta=5e5, num_key_value_heads=8, no_rope_layer_interval=4, attention_chunk_size=8192)
    hf.assume(attn_temperature_tuning=True, floor_scale=8192, interleave_moe_layer_step=1)
    hf.require("for_llm_compressor", False)
    norm = NormShape.read(hf, 1e-5)
    dense = MlpShape.read(hf, size="intermediate_size_mlp")
    expert = MlpShape.read(hf)
    experts = ExpertsShape(RouterShape.read(hf, score="sigmoid", normalized=False), expert, expert, weights_inputs=True)
    step = hf.get("interleave_moe_layer_step")
    sparse = hf.get("moe_layers", [*range(step - 1, hf.get("num_hidden_layers"), step)])
    attentions = enumerate(read_attentions(hf, norm))
    return DecoderShape.read(
        hf, tuple(LayerShape(x, experts if n in sparse else dense, norm) for n, x in attentions), norm
    )


_EXPERTS = Under(
    "mlp",
    "feed_forward",
    Row("router.kernel", "router.weight", TRANSPOSED),
    Row("{gate,up}.kernel", "experts.gate_up_proj", "expert embed (part mlp) -> part expert embed mlp"),
    Row("down.kernel", "experts.down_proj", beside="router.kernel"),
    hf_mlp("shared", "shared_expert"),
)
_LAYERS = hf_layers(HF_ATTENTION, HF_NORMS, _EXPERTS, hf_mlp("mlp", "feed_forward"))


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings."""
    layers: Any = shape.layers
    attentions = parts(shape, AttentionShape)
    sparse = [isinstance(layer.mlp, ExpertsShape) for layer in layers]
    first = attentions[0]
    nope = next((x for x in attentions if not x.rotary), None)
    require(nope and first.rotary and any(sparse) and not first.bias, "biases, no experts, or one kind of attention")
    period = attentions.index(nope) + 1
    step = sparse.index(True) + 1
    require_pattern((not (x.rotary or x.window) for x in attentions), period, "global attention without positions")
    require_pattern(sparse, step, "experts")
    require(
        attentions[period - 1].warming in (None, (8192, 0.1)),
        "a floor_scale or attn_scale other than the published one",
    )
    rotary = usual_rotary(first)
    settings = sizes(shape, "llama4", "llama4-17b-16e") | head_sizes(first) | rotary
    settings |= {"rope_type": "llama3.1", "rope_use_scale": rotary["rope_type"] == "llama3.1"}
    settings |= {
        "nope_layer_interval": period,
        "interleave_moe_layer_step": step,
        "chunk_attn_window_size": first.window,
    }
    settings |= {
        "inhomogeneous_layer_cycle_interval": math.lcm(period, step),
        "temperature_tuning": bool(attentions[period - 1].warming),
    }
    mlps = (
        mlp_rows(),
        expert_rows("Llama4MoEBlock_0.MoeBlock_0"),
        mlp_rows("Llama4MoEBlock_0.shared_experts", "mlp.shared"),
    )
    return layers_table(settings, MAXTEXT_NORMS, attention_rows(), *mlps, scanning=Scanning(math.lcm(period, step)))


HF_WEIGHTS = Table(HF_ENDS, _LAYERS, optional_prefix="model.")
FAMILY = Family("llama4_text", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights})
