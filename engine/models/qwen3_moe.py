"""Defines Qwen3-MoE: QK norm, and many small experts in all layers or only in some."""

from functools import partial

from maxdeck.engine.config.architecture import Architecture, with_both_rotary_spellings
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, HF_TRANSPOSED_EXPERTS, ExpertsShape, sparse_by_step
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import maxtext_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig) -> DecoderShape:
    """Reads Qwen3-MoE's architecture from its config."""
    hf.assume(sliding_window=4096, num_key_value_heads=4)
    hf.ignore("max_window_layers")  # Here the window is in every layer or in none.
    norm = NormShape.read(hf)
    window = hf.optional("sliding_window", int)
    window = window if hf.get("use_sliding_window", False) else None
    attention = AttentionShape.read(hf, window=window).with_head_norm(norm)
    experts = ExpertsShape.read(hf, RouterShape.read(hf, normalized=hf.get("norm_topk_prob", False)))
    dense = MlpShape.read(hf)
    layers = tuple(LayerShape(attention, experts if is_sparse else dense, norm) for is_sparse in sparse_by_step(hf))
    return DecoderShape.read(hf, layers, norm)


def exported_config(config: Architecture) -> Architecture:
    """Renames the number of experts, which transformers 5 saves under a name that version 4 does not read."""
    count = {"num_experts": config["num_local_experts"]} if config.get("num_local_experts") else {}
    return with_both_rotary_spellings({name: x for name, x in config.items() if name != "num_local_experts"} | count)


HF_WEIGHTS = Table(
    HF_ENDS, hf_layers(HF_ATTENTION, HF_NORMS, HF_EXPERTS, HF_TRANSPOSED_EXPERTS, HF_MLP), optional_prefix="model."
)
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="qwen3_moe", folds_query_scale=False, experts="moe_block")
GGUF_WEIGHTS = Gguf("qwen3moe", must=("attention.head_norm",), has_experts=True)
FAMILY = Family(
    "qwen3_moe", read, Block, {"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS, "gguf": GGUF_WEIGHTS}, exported_config
)
