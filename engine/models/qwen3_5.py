"""Defines the text models of Qwen3.5 and 3.8: Gated DeltaNet interleaved with gated attention, and an MLP or experts.

On text alone, the three sections of their multimodal RoPE all hold the same position, so it equals plain RoPE.
"""

from functools import partial

from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.hybrid import hf_hybrid_attention, interleaved_mixers, read_gated_attention
from maxdeck.engine.models.common.maxtext_mixers import hybrid_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table


def read(hf: HfConfig, is_sparse: bool = False) -> DecoderShape:
    """Reads Qwen3.5's architecture from its config, with experts if `is_sparse`."""
    hf.assume(partial_rotary_factor=0.25, num_key_value_heads=2 if is_sparse else 4, full_attention_interval=4)
    hf.require("mlp_only_layers", [])
    hf.require("norm_topk_prob", True)
    norm = NormShape.read(hf, offset=1.0)
    mlp = ExpertsShape.read_with_gated_shared(hf) if is_sparse else MlpShape.read(hf)
    mixers = interleaved_mixers(
        hf, DeltaShape.read(hf), read_gated_attention(hf, norm), hf.get("full_attention_interval")
    )
    return DecoderShape.read(hf, tuple(LayerShape(mixer, mlp, norm) for mixer in mixers), norm)


HF_WEIGHTS = Table(HF_ENDS, hf_layers(hf_hybrid_attention(), HF_NORMS, HF_EXPERTS, HF_MLP), optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(hybrid_table, decoder_block="qwen3_5", model_name="qwen3.5-35b-a3b", member="layer_")
FAMILY = Family("qwen3_5_text", read, Block, weights={"hf": HF_WEIGHTS})
SPARSE_FAMILY = Family(
    "qwen3_5_moe_text", partial(read, is_sparse=True), Block, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS}
)
