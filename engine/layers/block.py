"""Defines the standard transformer block: an attention branch and an MLP branch, each added to the residual.

    x = x + attention(norm(x))
    x = x + mlp(norm(x))

A family whose block differs composes its own from the same layers.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import jax
from flax import nnx
from jax import Array

from maxdeck.engine.layers.attention.self_attention import HF_ATTENTION
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.hyper_connections import Merge
from maxdeck.engine.layers.mlp import HF_MLP, Mlp
from maxdeck.engine.layers.moe.experts import Experts
from maxdeck.engine.layers.norm import Norm, NormShape, apply_norm
from maxdeck.engine.weight_maps.table import Row, Under


class ModuleShape(Protocol):
    """Describes a module with a frozen, hashable record that can create it."""

    def make(self, build: Build) -> Any:
        """Creates the module, without values."""


@dataclass(frozen=True)
class LayerShape:
    """Describes one `Block`: its attention, its MLP, and how its norms and residual connections are arranged."""

    attention: Any  # An AttentionShape, a LatentShape, a DeltaShape, or your own record with a `make` method.
    mlp: Any  # An MlpShape or an ExpertsShape.
    norm: NormShape
    _: KW_ONLY
    norms_before: bool = True  # Normalizes each branch's input (pre-norm).
    norms_after: bool = False  # Normalizes each branch's output, before it is added to the residual.
    branch_scale: float = 1.0  # Multiplies each branch's output.
    streams: ModuleShape | None = None  # Hyper-connections, in place of plain residual connections.
    parallel: bool = False  # Both branches read the layer's input, as in GPT-J.
    shares_norm: bool = False  # Parallel branches share the attention's input norm.


class Block(nnx.Module):
    """Computes one transformer layer on x [batch, length, embed]. With hyper-connections, x has a streams axis too."""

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
        self.attention_streams = shape.streams.make(build) if shape.streams else None
        self.mlp_streams = shape.streams.make(build) if shape.streams else None

    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        # x = x + attention(norm(x))
        attention_input, add_to_residual = _residual_connection(x, self.attention_streams)
        normed = ctx.show("attention input", apply_norm(self.attention_norm, attention_input))
        attended, cache = self.attention(normed, ctx, cache)
        attended = ctx.show("attention", attended)
        x = add_to_residual(self._branch_output(attended, self.attention_out_norm, ctx, "attention_output"))

        # x = x + mlp(norm(x))
        mlp_input, add_to_residual = _residual_connection(x, self.mlp_streams)
        if self.parallel:
            mlp_input = normed if self.mlp_norm is None else attention_input
        x = add_to_residual(
            self._branch_output(self.feed_forward(mlp_input, ctx), self.mlp_out_norm, ctx, "mlp_output")
        )
        return self.build.dropout(x, ctx, "layer_output"), cache

    def feed_forward(self, x: Array, ctx: Context) -> Array:
        """Returns `mlp(norm(x))`. A subclass can override this to change the MLP branch."""
        x = ctx.show("mlp input", apply_norm(self.mlp_norm, x))
        takes_context = isinstance(self.mlp, Experts) or type(self.mlp) is Mlp  # A family's own MLP takes only `x`.
        return ctx.show("mlp", self.mlp(x, ctx) if takes_context else self.mlp(x))

    def _branch_output(self, y: Array, norm: Norm | None, ctx: Context, site: str) -> Array:
        """Applies the output norm, dropout and `branch_scale` to a branch's result."""
        y = self.build.dropout(apply_norm(norm, y), ctx, site)
        with jax.named_scope("residual"):
            return y if self.branch_scale == 1 else y * self.branch_scale

    def cache_spec(self) -> Any:
        """Describes what the attention keeps for decoding. See `layers.cache`."""
        return self.attention.cache_spec()


def _residual_connection(x: Array, streams: Any) -> tuple[Array, Merge]:
    """Returns a branch's input, and a function that adds the branch's output to the residual."""
    branch_input, merge = (x, lambda y: x + y) if streams is None else streams(x)
    return branch_input, jax.named_scope("residual")(merge)


def hf_layers(*rows: Any) -> Under:
    """Puts `rows` under each layer's prefix in a Hugging Face checkpoint."""
    return Under("layers.{n}", "model.layers.{n}", *rows)


HF_NORMS = Row("{attention,mlp}_norm.scale", "{input,post_attention}_layernorm.weight")
HF_NORMS_AROUND = Under(
    "",
    "",
    Row("{attention,mlp}_norm.scale", "{input,pre_feedforward}_layernorm.weight"),
    Row("{attention,mlp}_out_norm.scale", "post_{attention,feedforward}_layernorm.weight"),
)
HF_LAYERS = hf_layers(HF_ATTENTION, HF_MLP, HF_NORMS)
