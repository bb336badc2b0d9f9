"""Defines DeepSeek V2: MLA, and softmax routing, optionally group-limited, to fine-grained and shared experts."""

from dataclasses import replace
from functools import partial

from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, sparse_after_first
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext_mixers import latent_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read_router(hf: HfConfig) -> RouterShape:
    """Reads the router, which is group-limited if `topk_method` says so."""
    hf.require("scoring_func", "softmax")
    hf.require("norm_topk_prob", False)  # transformers and the authors' code disagree on what true means.
    router = RouterShape.read(hf, normalized=False, scale=hf.get("routed_scaling_factor", 1.0))
    groups = {"groups": hf.get("n_group", 1), "groups_chosen": hf.get("topk_group", 1)}
    if hf.get("topk_method", "greedy") == "greedy":
        return router
    hf.require("topk_method", "group_limited_greedy")
    return replace(router, **groups)


def read(hf: HfConfig) -> DecoderShape:
    """Reads DeepSeek V2's architecture from its config."""
    hf.assume(q_lora_rank=1536, n_shared_experts=2)
    hf.require("mlp_bias", False)
    norm = NormShape.read(hf)
    attention = LatentShape.read(hf)
    dense = MlpShape.read(hf)
    experts = ExpertsShape.read(hf, read_router(hf))
    layers = tuple(
        LayerShape(attention, experts if is_sparse else dense, norm) for is_sparse in sparse_after_first(hf, 0)
    )
    return DecoderShape.read(hf, layers, norm)


HF_WEIGHTS = Table(HF_ENDS, hf_layers(hf_latent(), HF_NORMS, HF_EXPERTS, HF_MLP), optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(latent_table, decoder_block="deepseek", model_name="deepseek2-16b")
FAMILY = Family("deepseek_v2", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS})
