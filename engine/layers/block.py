"""The usual transformer block. A family that differs composes its own from the same parts."""

from dataclasses import dataclass

from flax import nnx
from jax import Array

from maxdeck.engine.layers.attention import HF_ATTENTION, Attention, AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache
from maxdeck.engine.layers.mlp import HF_MLP, Mlp, MlpShape
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.table import Row, Under


@dataclass(frozen=True)
class LayerShape:
    attention: AttentionShape
    mlp: MlpShape
    norm: NormShape


class PreNormBlock(nnx.Module):
    def __init__(self, shape: LayerShape, build: Build) -> None:
        self.dropout_rate = build.dropout_rate
        self.attention_norm, self.attention = Norm(shape.norm, build), Attention(shape.attention, build)
        self.mlp_norm, self.mlp = Norm(shape.norm, build), Mlp(shape.mlp, build)

    def __call__(self, x: Array, ctx: Context, cache: KeyValueCache | None) -> tuple[Array, KeyValueCache | None]:
        attended, cache = self.attention(self.attention_norm(x), ctx, cache)  # [batch, length, embed]
        x = x + ctx.dropout(attended, self.dropout_rate, site=0)
        return x + ctx.dropout(self.mlp(self.mlp_norm(x)), self.dropout_rate, site=1), cache

    def empty_cache(self, slots: int, length: int) -> KeyValueCache:
        return self.attention.empty_cache(slots, length)


HF_LAYERS = Under(
    "layers.{n}",
    "model.layers.{n}",
    HF_ATTENTION,
    HF_MLP,
    Row("{attention,mlp}_norm.scale", "{input,post_attention}_layernorm.weight"),
)
