"""What a family of your own is made of. See docs/python.md."""

from maxdeck.engine.layers.attention import HF_ATTENTION, AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.block import HF_LAYERS, HF_NORMS, Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.delta import DeltaShape
from maxdeck.engine.layers.experts import HF_EXPERTS, ExpertsShape
from maxdeck.engine.layers.family import Family, MediaFamily
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.latent import LatentShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import HF_MLP, MlpShape
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.router import RouterShape
from maxdeck.engine.layers.table import Ignore, Row, Table, Under

__all__ = [
    "HF_ATTENTION", "HF_ENDS", "HF_EXPERTS", "HF_LAYERS", "HF_MLP", "HF_NORMS",
    "AttentionShape", "Block", "Build", "Context", "DecoderShape", "DeltaShape", "ExpertsShape", "Family", "HfConfig",
    "Ignore", "LatentShape", "LayerShape", "Linear", "MediaFamily", "MlpShape", "Norm", "NormShape", "RouterShape",
    "Row", "Table", "Under", "hf_layers",
]  # fmt: skip
