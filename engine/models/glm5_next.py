"""Defines GLM-5.3-Flash's text model: Kimi Delta Attention interleaved with sparse MLA, and hyper-connections.

It has no RoPE, and its indexer selects pooled groups of tokens.
"""

from typing import Any

from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.layers.attention.compressor import CompressorShape
from maxdeck.engine.layers.attention.indexer import HF_INDEXER, IndexerShape
from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent, with_shared_indexers
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape, hf_ignored_mtp_layer
from maxdeck.engine.layers.gated_deltanet import DELTA_BY_CHANNEL_MODULES, DeltaShape, hf_delta_by_channel
from maxdeck.engine.layers.hyper_connections import HyperConnectionShape, ReadoutShape, hf_hyper_connection
from maxdeck.engine.layers.mlp import HF_MLP, TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, sparse_after_first
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.hybrid import interleaved_mixers
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import TO_HEADS, Row, Table, Under


def read_linear(hf: HfConfig) -> DeltaShape:
    """Reads the KDA layers' shape."""
    nested = HfConfig(hf.get("linear_attn_config", {}))  # The published spelling takes precedence.
    heads = nested.get("num_heads", hf.get("linear_num_heads"))
    dim = nested.get("head_dim", hf.get("linear_head_dim"))
    taps = nested.get("short_conv_kernel_size", hf.get("linear_conv_kernel_dim"))
    least = nested.get("gate_lower_bound", hf.get("linear_lower_bound", 0.0)) or None
    return DeltaShape.by_channel(hf, heads, dim, taps, least_log_decay=least, gate_rank=dim)


def read_mixers(hf: HfConfig) -> list[Any]:
    """Returns each layer's token mixer, which is KDA or sparse MLA."""
    hf.require("qk_rope_head_dim", 0)
    for name, built in {"index_topk_pattern": None, "index_topk_freq": 1}.items():
        if hf.get("indexer_types", []):
            hf.ignore(name)
        else:
            hf.require(name, built)
    size = hf.get("index_kpool")
    norm = NormShape(hf.get("index_head_dim"), 1e-6, centered=True)
    keys = CompressorShape(hf.get("hidden_size"), norm, size=size, gated=True, norms_tokens=True)
    keeps_tail = hf.get("index_kpool_always_select_tail", True)
    indexer = IndexerShape.read(hf, keys, count=hf.get("index_topk") // size, keeps_tail=keeps_tail)
    full = LatentShape.read(hf, epsilon=hf.get("rms_norm_eps", 1e-5), indexer=indexer)
    kinds = hf.per_layer("indexer_types", lambda n: "full", ("full", "shared"))
    return with_shared_indexers(interleaved_mixers(hf, read_linear(hf), full, 4), kinds)


def read(hf: HfConfig) -> DecoderShape:
    """Reads the architecture of GLM-5.3-Flash's text model from its config."""
    hf.assume(rms_norm_eps=1e-5, qk_rope_head_dim=0, n_shared_experts=1, routed_scaling_factor=2.5, swiglu_limit=10.0)
    hf.assume(linear_num_heads=64, linear_head_dim=128, linear_conv_kernel_dim=4, linear_lower_bound=-5.0)
    hf.require("hidden_act", "silu")
    norm = NormShape.read(hf)
    streams = HyperConnectionShape.read(hf)
    limit = hf.number("swiglu_limit")
    dense = MlpShape.read(hf, limit=limit)
    experts = ExpertsShape.read(hf, RouterShape.read_grouped(hf), limit=limit)
    parts = zip(read_mixers(hf), sparse_after_first(hf, 3), strict=True)
    layers = tuple(
        LayerShape(mixer, experts if is_sparse else dense, norm, streams=streams) for mixer, is_sparse in parts
    )
    return DecoderShape.read(hf, layers, norm, readout=ReadoutShape(streams, learned=False))


_OWN = Under(
    "attention",
    "self_attn",
    Row("{gate,decay}_down.kernel", "{g,f}_a_proj.weight", TRANSPOSED),
    Row("{gate,decay}.kernel", "{g,f}_b_proj.weight", TO_HEADS),
    Row("indexer.keys.gate.kernel", "indexer.index_kpool_compress_gate", TRANSPOSED),
    Row("indexer.keys.gate_bias", "indexer.index_kpool_compress_ape"),
)


def hf_weights(shape: DecoderShape) -> Table:
    """Returns the Hugging Face weight table."""
    layers = hf_layers(
        _OWN,
        hf_latent(),
        HF_INDEXER,
        hf_delta_by_channel("self_attn", out="o_proj"),
        HF_NORMS,
        HF_EXPERTS,
        HF_MLP,
        hf_hyper_connection("attention_streams", "hc_attn_"),
        hf_hyper_connection("mlp_streams", "hc_ffn_"),
    )
    return Table(HF_ENDS, layers, hf_ignored_mtp_layer(shape), optional_prefix="model.")


def in_its_wrapper(config: Architecture) -> Architecture:
    """Wraps an exported config in the multimodal one, which is the only class that transformers has.

    transformers then initializes a tiny vision tower at random.
    """
    outer = {name: config[name] for name in ("architectures", "dtype", "tie_word_embeddings")}
    return outer | {
        "model_type": "glm5_next",
        "text_config": config | {"architectures": None},
        "vision_config": _NO_VISION,
    }


_NO_VISION = {"depth": 0, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 16, "projection_intermediate_size": 16}
MODULE_NAMES = ((r"\.hc_(attn|ffn)_", r".\1_hc."), *DELTA_BY_CHANNEL_MODULES)
FAMILY = Family(
    "glm5_next_text", read, Block, {"hf": hf_weights}, in_its_wrapper, "model.language_model.", MODULE_NAMES
)
