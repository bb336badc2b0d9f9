"""Defines GPT-OSS: attention sinks, a sliding window in every other layer, and biased experts with clamped SwiGLU."""

from dataclasses import replace

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape, read_windows
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    attention_rows,
    expert_rows,
    head_sizes,
    layers_table,
    parts,
    require,
    require_pattern,
    sizes,
    yarn,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(hf: HfConfig) -> DecoderShape:
    """Reads GPT-OSS's architecture from its config."""
    hf.assume(attention_bias=True, num_key_value_heads=8, sliding_window=128, rope_theta=150000.0, swiglu_limit=7.0)
    hf.assume(swiglu_alpha=1.702, **({} if hf.get("rope_parameters", {}) else {"rope_scaling": _YARN}))
    hf.require("hidden_act", "silu")
    hf.ignore("experts_per_token", "initial_context_length")  # Published configs repeat two keys under these names.
    norm = NormShape.read(hf, 1e-5)
    attention = AttentionShape.read(hf, default_head_dim=64, sinks=True)
    expert = MlpShape.read(
        hf, bias=True, limit=hf.number("swiglu_limit"), sharpness=hf.number("swiglu_alpha"), up_offset=1.0
    )
    experts = ExpertsShape(RouterShape.read(hf, bias=True), expert)
    windows = read_windows(hf, 2, hf.get("sliding_window"))
    return DecoderShape.read(hf, tuple(LayerShape(replace(attention, window=w), experts, norm) for w in windows), norm)


_EXPERTS = Under(
    "mlp",
    "mlp",
    Row("router.kernel", "router.weight", TRANSPOSED),
    Row("router.bias", "router.bias"),
    Row("{gate,up}.kernel", "experts.gate_up_proj", "expert embed (mlp part) -> part expert embed mlp"),
    Row("{gate,up}.bias", "experts.gate_up_proj_bias", "expert (mlp part) -> part expert mlp"),
    Row("down.{kernel,bias}", "experts.{down_proj,down_proj_bias}"),
)
HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_NORMS, _EXPERTS), optional_prefix="model.")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings."""
    attentions = parts(shape, AttentionShape)
    expert = parts(shape, ExpertsShape)[0].expert
    require_pattern((x.window is None for x in attentions), 2, "global attention")
    require(expert.sharpness == 1.702, "a swiglu_alpha other than 1.702")
    first = attentions[0]
    settings = sizes(shape, "gpt_oss", "gpt-oss-20b") | head_sizes(first) | yarn(first.rotary)
    settings |= {"mlp_activations": ["sigmoid", "linear"], "mlp_activations_limit": expert.limit}
    settings |= {"sliding_window_size": first.window, "attention_bias": first.bias}
    rows = MAXTEXT_NORMS, attention_rows("GptOssAttention"), expert_rows("GptOssMlp")
    return layers_table(settings, *rows, scanning=Scanning(2))


FAMILY = Family("gpt_oss", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights}, transposed_experts=True)
