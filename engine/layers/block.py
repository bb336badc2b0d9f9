"""The usual transformer block: a branch that mixes tokens, then one that does not, each added to the residual.

A family that differs composes its own from the same parts.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from flax import nnx
from jax import Array

from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.hyper_connections import Merge
from maxdeck.engine.layers.mlp import HF_MLP, Mlp
from maxdeck.engine.layers.moe.experts import Experts
from maxdeck.engine.layers.norm import Norm, NormShape, through
from maxdeck.engine.weight_maps.table import Row, Under


class Part(Protocol):
    """A frozen shape that makes its own module."""

    def make(self, build: Build) -> Any: ...


@dataclass(frozen=True)
class LayerShape:
    attention: Any  # A Part: AttentionShape, LatentShape, DeltaShape, or one of your own.
    mlp: Any  # MlpShape or ExpertsShape.
    norm: NormShape
    _: KW_ONLY
    norms_before: bool = True  # On each branch's input.
    norms_after: bool = False  # On each branch's output.
    branch_scale: float = 1.0
    streams: Part | None = None
    parallel: bool = False  # Both branches read the layer's input.
    shares_norm: bool = False  # And through one norm.


class Block(nnx.Module):
    def __init__(self, shape: LayerShape, build: Build) -> None:
        self.build = build
        self.branch_scale = shape.branch_scale
        self.parallel = shape.parallel
        self.attention = shape.attention.make(build)
        self.mlp = shape.mlp.make(build)
        self.attention_norm = Norm(shape.norm, build) if shape.norms_before else None
        self.mlp_norm = Norm(shape.norm, build) if shape.norms_before and not shape.shares_norm else None
        self.attention_out_norm = Norm(shape.norm, build) if shape.norms_after else None
        self.mlp_out_norm = Norm(shape.norm, build) if shape.norms_after else None
        self.attention_streams, self.mlp_streams = (shape.streams and shape.streams.make(build) for _ in range(2))

    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        inner, merge = _branch(x, self.attention_streams)  # [batch, length, embed]
        normed = ctx.show("attention input", through(self.attention_norm, inner))
        attended, cache = self.attention(normed, ctx, cache)
        x = merge(self._finished(ctx.show("attention", attended), self.attention_out_norm, ctx, "attention_output"))
        beside = normed if self.mlp_norm is None else inner
        inner, merge = _branch(x, self.mlp_streams)
        inner = beside if self.parallel else inner
        x = merge(self._finished(self.feed_forward(inner, ctx), self.mlp_out_norm, ctx, "mlp_output"))
        return self.build.dropout(x, ctx, "layer_output"), cache

    def feed_forward(self, x: Array, ctx: Context) -> Array:
        x = ctx.show("mlp input", through(self.mlp_norm, x))
        takes_context = isinstance(self.mlp, Experts) or type(self.mlp) is Mlp  # A family's own MLP takes only `x`.
        return ctx.show("mlp", self.mlp(x, ctx) if takes_context else self.mlp(x))

    def _finished(self, y: Array, norm: Norm | None, ctx: Context, site: str) -> Array:
        y = self.build.dropout(through(norm, y), ctx, site)
        return y if self.branch_scale == 1 else y * self.branch_scale

    def empty_cache(self, slots: int, length: int) -> Any:
        return self.attention.empty_cache(slots, length)


PreNormBlock = Block  # What it is with a LayerShape's defaults.


def _branch(x: Array, streams: Any) -> tuple[Array, Merge]:
    return (x, lambda y: x + y) if streams is None else streams(x)


def hf_layers(*rows: Any) -> Under:
    return Under("layers.{n}", "model.layers.{n}", *rows)


HF_NORMS = Row("{attention,mlp}_norm.scale", "{input,post_attention}_layernorm.weight")
HF_NORMS_AROUND = Under(
    "",
    "",
    Row("{attention,mlp}_norm.scale", "{input,pre_feedforward}_layernorm.weight"),
    Row("{attention,mlp}_out_norm.scale", "post_{attention,feedforward}_layernorm.weight"),
)
HF_LAYERS = hf_layers(HF_ATTENTION, HF_MLP, HF_NORMS)
