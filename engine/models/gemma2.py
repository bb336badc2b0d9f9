"""Defines Gemma 2: norms before and after each branch, logit softcaps, and a sliding window in every other layer."""

from dataclasses import replace

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape, read_windows
from maxdeck.engine.layers.block import HF_NORMS_AROUND, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import (
    PLUS_ONE,
    attention_rows,
    head_sizes,
    mlp_rows,
    norms_around,
    parts,
    require,
    require_pattern,
    rotary_base,
    scaled_embedding_table,
    sizes,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads Gemma 2's architecture from its config."""
    hf.assume(num_key_value_heads=4, query_pre_attn_scalar=256, sliding_window=4096)
    hf.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    hf.require("use_bidirectional_attention", False)
    hf.ignore("hidden_act", "sliding_window_size")  # Published configs repeat two keys under these names.
    norm = NormShape.read(hf, offset=1.0)
    mlp = MlpShape.read(hf, activation=hf.get("hidden_activation", "gelu_pytorch_tanh"))
    scale = hf.number("query_pre_attn_scalar") ** -0.5
    cap = hf.optional("attn_logit_softcapping")
    attention = AttentionShape.read(hf, default_head_dim=256, scale=scale, cap=cap)
    windows = read_windows(hf, 2, hf.optional("sliding_window", int))
    layers = tuple(LayerShape(replace(attention, window=window), mlp, norm, norms_after=True) for window in windows)
    logit_cap = hf.optional("final_logit_softcapping")
    return DecoderShape.read(hf, layers, norm, tied=True, embed_scale=norm.size**0.5, logit_cap=logit_cap)


HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_MLP, HF_NORMS_AROUND), optional_prefix="model.")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table. MaxText stores each local layer and the next global one as one layer."""
    attentions = parts(shape, AttentionShape)
    first = attentions[0]
    pairs = len(attentions) // 2
    require_pattern((x.window is None for x in attentions), 2, "global attention")
    require(len(attentions) == 2 * pairs and not first.bias, "biases, or an odd number of layers")
    settings = sizes(shape, "gemma2") | head_sizes(first) | {"rope_max_timescale": rotary_base(first.rotary)}
    settings |= {"base_num_decoder_layers": pairs, "sliding_window_size": first.window}
    settings |= {"attn_logits_soft_cap": first.cap or 0.0, "use_post_attn_norm": True, "use_post_ffw_norm": True}

    def layer(index: int) -> Under:
        kind = ("_local", "_global")[index % 2]
        rows = (
            norms_around(kind, PLUS_ONE),
            attention_rows(f"self_attention{kind}", Change(first.scale)),
            mlp_rows(f"mlp{kind}"),
        )
        return Under(f"layers.{index}", f"decoder.layers_{index // 2}", *rows)

    return scaled_embedding_table(shape, settings, *map(layer, range(2 * pairs)), scanning=Scanning())


GGUF_WEIGHTS = Gguf(
    "gemma2",
    must=(
        "attention.window",
        "norm.offset",
        "layer.norms_after",
        "attention.cap",
        "decoder.logit_cap",
        "decoder.embed_scale",
        "decoder.tied",
    ),
    activation="gelu_pytorch_tanh",
    scalings=(),
    scales_by_width_at=46,
)
FAMILY = Family("gemma2", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights, "gguf": GGUF_WEIGHTS})
