"""Defines Qwen3-Next: three Gated DeltaNet layers per layer of gated attention, and experts."""

from functools import partial

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.block import HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.hyper_connections import HyperConnectionShape, ReadoutShape
from maxdeck.engine.layers.mlp import HF_MLP, TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape, sparse_by_step
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.hybrid import hf_hybrid_attention, interleaved_mixers, read_gated_attention
from maxdeck.engine.models.common.maxtext_mixers import hybrid_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import TO_HEADS, Row, Table


def read(hf: HfConfig) -> DecoderShape:
    """Reads Qwen3-Next's architecture from its config."""
    hf.assume(partial_rotary_factor=0.25, num_key_value_heads=2, full_attention_interval=4)
    hf.require("use_sliding_window", False)
    norm = NormShape.read(hf, offset=1.0)
    dense = MlpShape.read(hf)
    experts = ExpertsShape.read_with_gated_shared(hf)
    mixers = interleaved_mixers(
        hf, DeltaShape.read(hf), read_gated_attention(hf, norm), hf.get("full_attention_interval")
    )
    streams = HyperConnectionShape.read(hf) if hf.get("hc_mult", 1) > 1 else None  # No published model has these.
    parts = zip(mixers, sparse_by_step(hf), strict=True)
    layers = tuple(LayerShape(x, experts if is_sparse else dense, norm, streams=streams) for x, is_sparse in parts)
    return DecoderShape.read(hf, layers, norm, readout=streams and ReadoutShape(streams, learned=False))


def hf_weights(shape: DecoderShape) -> Table:
    """Returns the Hugging Face weight table, or refuses a model with hyper-connections."""
    if shape.readout:
        raise InputError(
            "transformers' Qwen3-Next has no hyper-connections, so only maxdeck's format holds this model."
        )
    mixers = (layer.attention for layer in shape.layers if isinstance(layer, LayerShape))
    groups = next((mixer.key_heads for mixer in mixers if isinstance(mixer, DeltaShape)), 1)
    projections = (  # These are fused, and grouped by key head.
        Row("{q,k,v,gate}.kernel", "in_proj_qkvz.weight", TO_HEADS, groups=groups),
        Row("{strength,decay}.kernel", "in_proj_ba.weight", TRANSPOSED, groups=groups),
    )
    return Table(
        HF_ENDS, hf_layers(hf_hybrid_attention(projections), HF_NORMS, HF_EXPERTS, HF_MLP), optional_prefix="model."
    )


MAXTEXT_WEIGHTS = partial(hybrid_table, decoder_block="qwen3_next", model_name="qwen3-next-80b-a3b", member=None)
FAMILY = Family("qwen3_next", read, Block, weights={"hf": hf_weights, "maxtext": MAXTEXT_WEIGHTS})
