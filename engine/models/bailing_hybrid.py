"""Defines Ling 3: Kimi Delta Attention interleaved with MLA that has a gate per head, and group-limited experts."""

from dataclasses import replace
from typing import Any

from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape, hf_ignored_mtp_layer
from maxdeck.engine.layers.gated_deltanet import DELTA_BY_CHANNEL_MODULES, DeltaShape, hf_delta_by_channel
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, sparse_after_first
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.hybrid import interleaved_mixers
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table


def read_mixers(hf: HfConfig) -> list[Any]:
    """Returns each layer's token mixer, which is KDA or MLA."""
    # When transformers saves a config, it moves the linear layers' head size out of `head_dim`.
    heads = hf.get(hf.spelling("linear_num_heads", "num_attention_heads"))
    dim = hf.get(hf.spelling("linear_head_dim", "head_dim"))
    taps = hf.get(hf.spelling("linear_conv_kernel_dim", "short_conv_kernel_size"))
    least = hf.get("kda_lower_bound", -5.0)
    linear = DeltaShape.by_channel(
        hf, heads, dim, taps, least_log_decay=least if hf.get("kda_safe_gate", True) else None
    )
    return interleaved_mixers(hf, linear, LatentShape.read(hf, gate="head"), hf.get("layer_group_size"))


def read_mlps(hf: HfConfig) -> list[Any]:
    """Returns each layer's dense MLP or experts, with that layer's SwiGLU limits."""

    def limited(mlp: MlpShape | None, limit: float) -> Any:
        return replace(mlp, limit=limit, limits_activated_gate=True) if mlp and limit else mlp

    dense = MlpShape.read(hf)
    plain = ExpertsShape.read(hf, RouterShape.read_grouped(hf))
    limits = (hf.per_layer(f"{kind}_swiglu_limit_list", lambda n: 0) for kind in ("expert", "share_expert"))
    return [
        replace(plain, expert=limited(plain.expert, own), shared=limited(plain.shared, shared)) if is_sparse else dense
        for is_sparse, own, shared in zip(sparse_after_first(hf, 2), *limits, strict=True)
    ]


def read(hf: HfConfig) -> DecoderShape:
    """Reads Ling 3's architecture from its config."""
    hf.assume(head_dim=128, short_conv_kernel_size=4, layer_group_size=6, rope_theta=6e6, routed_scaling_factor=2.5)
    hf.assume(num_shared_experts=1, num_expert_group=8, topk_group=4, num_nextn_predict_layers=1)
    hf.ignore("model_max_length", "mtp_loss_scaling_factor")
    norm = NormShape.read(hf)
    layers = tuple(LayerShape(*parts, norm) for parts in zip(read_mixers(hf), read_mlps(hf), strict=True))
    return DecoderShape.read(hf, layers, norm)


def hf_weights(shape: DecoderShape) -> Table:
    """Returns the Hugging Face weight table."""
    layers = hf_layers(
        hf_latent("attention", out="dense"),
        hf_delta_by_channel("attention", out="o_proj"),
        HF_NORMS,
        Row("mlp.router.balancing_bias", "mlp.gate.expert_bias"),
        HF_EXPERTS,
        HF_MLP,
    )
    embedding = Row("embed.table", "model.word_embeddings.weight", also=("lm_head.weight",))
    return Table(embedding, HF_ENDS, layers, hf_ignored_mtp_layer(shape), optional_prefix="model.")


MODULE_NAMES = (
    (r"\bword_embeddings\.", "embed_tokens."),
    (r"\.attention\.", ".self_attn."),
    (r"\.self_attn\.dense\.", ".self_attn.o_proj."),
    (r"\.expert_bias", ".e_score_correction_bias"),
    *DELTA_BY_CHANNEL_MODULES,
)
FAMILY = Family("bailing_hybrid", read, Block, weights={"hf": hf_weights}, module_names=MODULE_NAMES)
