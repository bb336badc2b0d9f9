"""Defines the transformer layers of a tower: the standard block, with bidirectional attention."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.block import Block, LayerShape
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.layers.stack import Stack
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.plan.remat import LAYER_INPUT
from maxdeck.engine.weight_maps.table import TO_HEADS, Row, Under


def plain_layer(norm: NormShape, heads: int, hidden: int, activation: str, rotary: Rotary | None = None) -> LayerShape:
    """Returns the shape of a ViT-style layer, which has biases and an MLP without a gate."""
    width = norm.size
    dim = norm.size // heads
    if width % heads:
        raise InputError(f"A tower's {heads} heads must divide its width of {width}.")
    attention = AttentionShape(width, heads, heads, dim, dim**-0.5, rotary, bias=True, is_causal=False)
    return LayerShape(attention, MlpShape(width, hidden, activation, gated=False, bias=True), norm)


@dataclass(frozen=True)
class EncoderShape:
    """Describes `depth` identical layers."""

    layer: LayerShape
    depth: int
    taps: tuple[int, ...] = ()  # The intermediate layers whose outputs are returned too.

    def make(self, build: Build) -> Stack:
        """Creates the layers, without values."""
        taps = (self.taps.index(n) if n in self.taps else None for n in range(self.depth))
        return Stack([(self.layer, tap) for tap in taps], _TappedBlock, build)

    def run(self, layers: Stack, x: Array, segments: Array, coordinates: Array | None = None) -> list[Array]:
        """Runs `layers` on x [rows, length, embed]. Returns the last layer's output, followed by those of `taps`."""
        positions = jnp.broadcast_to(jnp.arange(x.shape[1]), segments.shape)
        ctx = Context(positions, positions, segments, coordinates=coordinates)
        return layers([x, *[jnp.zeros_like(x)] * len(self.taps)], ctx)[0]


class _TappedBlock(Block):
    """Runs a block on `carry[0]`, and also stores its output in the carry if it is one of the taps."""

    def __init__(self, shape: tuple[LayerShape, int | None], build: Build) -> None:
        super().__init__(shape[0], build)
        self.width = shape[0].norm.size
        self.tap = shape[1]

    def cost(self) -> Cost:
        """Returns the size of the layer's input, which remat saves."""
        return Cost(name=LAYER_INPUT, named=self.width)

    def __call__(self, carry: Any, ctx: Context, cache: None) -> tuple[Any, None]:
        x, _ = super().__call__(carry[0], ctx, cache)
        return [x, *(x if n == self.tap else kept for n, kept in enumerate(carry[1:]))], None


def hf_linear(ours: str, theirs: str, axes: str = TRANSPOSED, bias_axes: str = "") -> Under:
    """Returns the Hugging Face rows of a linear layer's weight and bias."""
    return Under(ours, theirs, Row("kernel", "weight", axes), Row("bias", "bias", bias_axes))


def hf_norm(ours: str, theirs: str) -> Under:
    """Returns the Hugging Face rows of a norm's weight and bias."""
    return Under(ours, theirs, Row("scale", "weight"), Row("bias", "bias"))


HF_QKV = hf_linear("attention.{q,k,v}", "self_attn.{q,k,v}_proj", TO_HEADS, "(heads dim) -> heads dim")
