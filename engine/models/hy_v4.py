"""Defines Hy4: gated MLA with sinks, an indexer shared by several layers, and hyper-connections that do not mix."""

from dataclasses import replace

from maxdeck.engine.layers.attention.compressor import CompressorShape
from maxdeck.engine.layers.attention.indexer import HF_INDEXER, IndexerShape
from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent, with_shared_indexers
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.hyper_connections import HyperConnectionShape, ReadoutShape, hf_hyper_connection
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape, hf_mlp
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, hf_fused_experts, sparse_after_first
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import TO_HEADS, Row, Table, Under


def read_attentions(hf: HfConfig, norm: NormShape) -> list[LatentShape]:
    """Returns each layer's sparse MLA, in which most layers reuse an earlier layer's selection."""
    hf.per_layer("layer_types", str, ["indexed_attention"])
    hf.ignore("learnable_sink_init", "head_dim")  # Sinks start at 0, and transformers replaces the head size.
    attention = LatentShape.read(hf, sinks=True, gate="channel")
    keys = CompressorShape(
        norm.size, NormShape(hf.get("index_head_dim"), norm.epsilon, centered=True), attention.rotary
    )
    kinds = hf.per_layer("indexer_types", lambda n: "full" if n == 0 or n % 4 == 1 else "shared", ("full", "shared"))
    return with_shared_indexers([replace(attention, indexer=IndexerShape.read(hf, keys))] * len(kinds), kinds)


def read(hf: HfConfig) -> DecoderShape:
    """Reads Hy4's architecture from its config."""
    hf.assume(rms_norm_eps=1e-5, n_shared_experts=1, routed_scaling_factor=2.827, swiglu_limit=10.0, hc_magnitude=2.0)
    hf.assume(initializer_range=0.006)
    hf.require("hidden_act", "silu")
    norm = NormShape.read(hf)
    dense = MlpShape.read(hf)
    unlimited = ExpertsShape.read(hf, RouterShape.read_grouped(hf))
    experts = replace(unlimited, expert=replace(unlimited.expert, limit=hf.number("swiglu_limit")))
    streams = HyperConnectionShape.read(hf, mixing="identity", write_range=hf.number("hc_magnitude"))
    streams = replace(streams, least_write=streams.epsilon)
    parts = zip(read_attentions(hf, norm), sparse_after_first(hf, 1), strict=True)
    layers = tuple(
        LayerShape(attention, experts if is_sparse else dense, norm, streams=streams) for attention, is_sparse in parts
    )
    return DecoderShape.read(hf, layers, norm, readout=ReadoutShape(streams))


_OWN = Under(
    "attention",
    "self_attn",
    Row("gate.kernel", "linear_gate.weight", TO_HEADS, also=("gate_proj.weight",)),
    Row("sinks", "learnable_sink_param", also=("sinks",)),
)
_MLP_NAMES = "{linear_gate,up_proj,down_proj}"
HF_WEIGHTS = Table(  # The names that transformers saves come first, and then the others that it loads.
    HF_ENDS,
    hf_hyper_connection("readout", "model.hc_pre.hc_head.hc_head_"),
    hf_hyper_connection("readout", "model.hc_head.hc_head_"),
    hf_layers(
        hf_latent(),
        HF_INDEXER,
        _OWN,
        HF_NORMS,
        Under("mlp", "mlp", hf_fused_experts()),
        hf_mlp("mlp", "mlp", _MLP_NAMES),
        hf_mlp("mlp.shared", "mlp.shared_experts", _MLP_NAMES),
        HF_EXPERTS,
        HF_MLP,
        *(
            hf_hyper_connection("attention_streams", name)
            for name in ("hc_pre.hc_attn_layer.hc_", "hc_attn_layer.hc_pre.hc_")
        ),
        *(hf_hyper_connection("mlp_streams", name) for name in ("hc_pre.hc_mlp_layer.hc_", "hc_mlp_layer.hc_pre.hc_")),
    ),
    optional_prefix="model.",
)
MODULE_NAMES = (
    (r"\.linear_gate\.", ".gate_proj."),
    (r"\.learnable_sink_param", ".sinks"),
    (r"\.hc_pre\.hc_head\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_pre\.hc_attn_layer\.hc_", ".attn_hc."),
    (r"\.hc_pre\.hc_mlp_layer\.hc_", ".ffn_hc."),
)
FAMILY = Family("hy_v4", read, Block, weights={"hf": HF_WEIGHTS}, module_names=MODULE_NAMES)
