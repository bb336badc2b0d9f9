"""Exports the parts from which a custom model family is built. See docs/python.md."""

from maxdeck.engine.layers.attention.mla import LatentShape, hf_latent
from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.block import HF_LAYERS, HF_NORMS, HF_NORMS_AROUND, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import HF_MLP, TRANSPOSED, MlpShape
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.models.common.family import Family, MediaFamily
from maxdeck.engine.models.common.maxtext import maxtext_table
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Ignore, Row, Table, Under

__all__ = [
    "FROM_HEADS", "HF_ATTENTION", "HF_ENDS", "HF_EXPERTS", "HF_LAYERS", "HF_MLP", "HF_NORMS", "HF_NORMS_AROUND",
    "TO_HEADS", "TRANSPOSED",
    "AttentionShape", "Block", "Build", "Context", "DecoderShape", "DeltaShape", "ExpertsShape", "Family", "HfConfig",
    "Ignore", "LatentShape", "LayerShape", "Linear", "MediaFamily", "MlpShape", "Norm", "NormShape", "Rotary",
    "RouterShape", "Row", "Table", "Under", "hf_latent", "hf_layers", "maxtext_table",
]  # fmt: skip
