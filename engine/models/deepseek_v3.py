"""Defines DeepSeek V3, V3.1 and Kimi-K2: MLA, and group-limited sigmoid routing with auxiliary-loss-free balancing.

V3.2 adds sparse attention (DSA), in which an indexer selects each query's keys.
"""

from dataclasses import replace
from functools import partial

from maxdeck.engine.layers.attention.compressor import CompressorShape
from maxdeck.engine.layers.attention.indexer import HF_INDEXER, IndexerShape
from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape, hf_ignored_mtp_layer
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, sparse_after_first
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext_mixers import latent_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig, is_indexed: bool = False) -> DecoderShape:
    """Reads DeepSeek V3's architecture from its config, or V3.2's if `is_indexed`."""
    hf.assume(q_lora_rank=1536, n_shared_experts=1, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    hf.assume(num_nextn_predict_layers=1)
    hf.require("mlp_bias", False)
    norm = NormShape.read(hf)
    attention = LatentShape.read(hf)
    dense = MlpShape.read(hf)
    if is_indexed:
        hf.per_layer("layer_types", str, ["indexed_attention"])
        rotary = attention.rotary and replace(attention.rotary, interleaved=False, at_end=False)
        keys = CompressorShape(norm.size, NormShape(hf.get("index_head_dim"), 1e-6, centered=True), rotary)
        attention = replace(attention, indexer=IndexerShape.read(hf, keys))
    experts = ExpertsShape.read(hf, RouterShape.read_grouped(hf))
    layers = tuple(
        LayerShape(attention, experts if is_sparse else dense, norm) for is_sparse in sparse_after_first(hf, 3)
    )
    return DecoderShape.read(hf, layers, norm)


def hf_weights(shape: DecoderShape) -> Table:
    """Returns the Hugging Face weight table, which ignores an MTP layer that the model omits."""
    layers = hf_layers(hf_latent(), HF_INDEXER, HF_NORMS, HF_EXPERTS, HF_MLP)
    return Table(HF_ENDS, layers, hf_ignored_mtp_layer(shape), optional_prefix="model.")


MAXTEXT_WEIGHTS = partial(latent_table, decoder_block="deepseek", model_name="deepseek3-671b")
FAMILY = Family("deepseek_v3", read, Block, weights={"hf": hf_weights, "maxtext": MAXTEXT_WEIGHTS})
INDEXED_FAMILY = Family(
    "deepseek_v32", partial(read, is_indexed=True), Block, weights={"hf": hf_weights, "maxtext": MAXTEXT_WEIGHTS}
)
