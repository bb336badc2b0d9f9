"""Defines OLMo 3: norms after each branch and not before, a QK norm over all heads, and YaRN in the global layers."""

from dataclasses import replace
from functools import partial

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape, read_windows
from maxdeck.engine.layers.block import HF_NORMS_AROUND, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.rotary import GLOBAL, LOCAL, local_and_global, with_both_spellings_by_layer
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    attention_rows,
    head_sizes,
    layers_table,
    local_and_global_of,
    mlp_rows,
    require,
    sizes,
    yarn,
)
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table

_ALL_SCALED = "rope_scaling_in_every_layer"  # This key makes the model run as it does in MaxText.


def read(hf: HfConfig) -> DecoderShape:
    """Reads OLMo 3's architecture from its config."""
    hf.assume(sliding_window=4096, rope_theta=5e5)
    norm = NormShape.read(hf, 1e-5)
    mlp = MlpShape.read(hf)
    attention = AttentionShape.read(hf, rotary=None).with_head_norm(norm, norms_heads_together=True)
    local, global_rotary = local_and_global(hf, attention.head_dim, "rope_theta")
    if hf.get(_ALL_SCALED, False):
        local = global_rotary
        hf.settle(
            rope_parameters=dict.fromkeys(
                (LOCAL, GLOBAL), dict(global_rotary.parameters) | {"rope_type": global_rotary.kind}
            )
        )
    windows = read_windows(hf, 4, hf.get("sliding_window"))
    attentions = (replace(attention, window=window, rotary=local if window else global_rotary) for window in windows)
    layers = tuple(LayerShape(each, mlp, norm, norms_before=False, norms_after=True) for each in attentions)
    return DecoderShape.read(hf, layers, norm)


HF_WEIGHTS = Table(HF_ENDS, hf_layers(HF_ATTENTION, HF_MLP, HF_NORMS_AROUND), optional_prefix="model.")
EXPORTED_CONFIG = partial(with_both_spellings_by_layer, local_base_key="rope_theta")


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings. MaxText applies YaRN in every layer."""
    local, global_rotary = local_and_global_of(shape, 4)
    require(
        local.rotary == global_rotary, f"YaRN in its global layers alone (architecture.{_ALL_SCALED}=true changes that)"
    )
    settings = (
        sizes(shape, "olmo3", "olmo3-7b")
        | head_sizes(local)
        | yarn(global_rotary)
        | {"sliding_window_size": local.window}
    )
    norms = Row("{attention,mlp}_out_norm.scale", "post_{self_attention,mlp}_layer_norm.scale")
    return layers_table(settings, norms, attention_rows("attention"), mlp_rows(), scanning=Scanning(4))


FAMILY = Family("olmo3", read, Block, {"hf": HF_WEIGHTS, "maxtext": maxtext_weights}, EXPORTED_CONFIG)
