"""Defines Gemma 3's text model: five sliding-window layers per global one, a RoPE base for each kind, and QK norm."""

from dataclasses import replace
from functools import partial

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape, read_windows
from maxdeck.engine.layers.block import HF_NORMS_AROUND, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.rotary import local_and_global, with_both_spellings_by_layer
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import (
    PLUS_ONE,
    attention_rows,
    head_sizes,
    local_and_global_of,
    mlp_rows,
    norms_around,
    rotary_base,
    scaled_embedding_table,
    sizes,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import Row, Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads the architecture of Gemma 3's text model from its config."""
    # The published multimodal configs leave out whatever has transformers' default.
    hf.assume(vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256, query_pre_attn_scalar=256)
    hf.assume(sliding_window=4096, rope_theta=1e6, rope_local_base_freq=1e4, max_position_embeddings=131072)
    hf.require("use_bidirectional_attention", False)
    hf.require("attn_logit_softcapping", None)  # transformers reads it, and does not apply it.
    norm = NormShape.read(hf, offset=1.0)
    mlp = MlpShape.read(hf, activation=hf.get("hidden_activation", "gelu_pytorch_tanh"))
    local, global_rotary = local_and_global(hf, hf.get("head_dim"), "rope_local_base_freq")
    scale = hf.number("query_pre_attn_scalar") ** -0.5
    attention = AttentionShape.read(hf, scale=scale, rotary=global_rotary).with_head_norm(norm)
    windows = read_windows(hf, hf.optional("sliding_window_pattern", int) or 6, hf.get("sliding_window"))
    attentions = (replace(attention, window=window, rotary=local) if window else attention for window in windows)
    layers = tuple(LayerShape(attention, mlp, norm, norms_after=True) for attention in attentions)
    logit_cap = hf.optional("final_logit_softcapping")
    return DecoderShape.read(hf, layers, norm, tied=True, embed_scale=norm.size**0.5, logit_cap=logit_cap)


HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_MLP, HF_NORMS_AROUND), optional_prefix="model.")
EXPORTED_CONFIG = partial(with_both_spellings_by_layer, local_base_key="rope_local_base_freq")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings.

    MaxText derives the attention scale from the model's name, so any difference is folded into the queries' norm.
    """
    local, global_rotary = local_and_global_of(shape, 6)
    is_largest = local.scale == 168**-0.5
    maxtext_scale = (local.width // local.heads if is_largest else local.head_dim) ** -0.5
    settings = sizes(shape, "gemma3", "gemma3-27b" if is_largest else "gemma3-4b") | head_sizes(local)
    settings |= {"sliding_window_size": local.window, "local_rope_max_timescale": rotary_base(local.rotary)}
    settings |= {"rope_max_timescale": rotary_base(global_rotary, "default", "linear")}
    settings |= {"rope_linear_scaling_factor": dict(global_rotary.parameters).get("factor", 1.0)}
    ratio = local.scale / maxtext_scale
    query_norm = Row("attention.q_norm.scale", "self_attention.query_norm.scale", change=Change(ratio, ratio))
    key_norm = Row("attention.k_norm.scale", "self_attention.key_norm.scale", change=PLUS_ONE)
    rows = query_norm, key_norm, attention_rows(), norms_around(change=PLUS_ONE), mlp_rows()
    layers = Under("layers.{n}", "decoder.layers_{n}", *rows)
    return scaled_embedding_table(shape, settings, layers, scanning=Scanning(6, has_remainder=True))


GGUF_WEIGHTS = Gguf(
    "gemma3",
    may=("attention.window", "decoder.logit_cap"),
    must=("norm.offset", "layer.norms_after", "attention.head_norm", "decoder.embed_scale"),
    activation="gelu_pytorch_tanh",
    scalings=("linear",),
    scales_by_width_at=62,
)
FAMILY = Family(
    "gemma3_text", read, Block, {"hf": HF_WEIGHTS, "maxtext": maxtext_weights, "gguf": GGUF_WEIGHTS}, EXPORTED_CONFIG
)
