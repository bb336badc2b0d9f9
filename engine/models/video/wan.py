"""Defines Wan 2.1's diffusion transformer (arXiv:2503.20314), which predicts a velocity from noisy latents."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build, Context, Reports, Weight
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.kernel_registry import attention_kernel
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.multimodal.encoder import hf_linear
from maxdeck.engine.layers.norm import Norm, NormShape, apply_norm, optional_norm
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.layers.stack import Stack
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.plan.remat import LAYER_INPUT
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Ignore, Row, Table, Under
from maxdeck.kernels import full_attention

_BASE = 10_000.0  # The base of the RoPE frequencies, and of the timestep embedding's.
_CAPTION_TOKENS = 512  # This is used only to estimate costs.


@dataclass(frozen=True)
class BlockShape:
    """Describes one block of the transformer."""

    heads: int
    head_dim: int
    rotary: Rotary
    mlp: MlpShape
    norm: NormShape  # It has no parameters: the timestep gives its scale and shift (adaLN).
    norms_before_caption: bool


@dataclass(frozen=True, kw_only=True)
class WanShape(DecoderShape):
    """Describes the transformer. The planner treats it as a decoder without a vocabulary."""

    channels: int
    patch: tuple[int, ...]  # The frames, rows and columns of latents in one token.
    caption_width: int
    time_width: int


def read(hf: HfConfig) -> WanShape:
    """Reads the transformer's config."""
    for name in ("image_dim", "added_kv_proj_dim", "pos_embed_seq_len"):  # These are for image-to-video.
        hf.require(name, None)
    hf.require("qk_norm", "rms_norm_across_heads")
    channels = hf.get("in_channels")
    hf.require("out_channels", channels)
    hf.ignore("rope_max_seq_len")
    heads = hf.get("num_attention_heads")
    dim = hf.get("attention_head_dim")
    if dim % 2 or hf.get("freq_dim") % 2:
        raise InputError("The model's config should have an even attention_head_dim and freq_dim.")
    norm = NormShape(heads * dim, hf.get("eps", 1e-6), centered=True, learned=False)
    mlp = MlpShape(norm.size, hf.get("ffn_dim"), "gelu_new", gated=False, bias=True)
    side = 2 * (dim // 6)  # The part of a head that the row rotates, and likewise the column. The frame has the rest.
    rotary = Rotary.by_axis([dim - 2 * side, side, side], _BASE, interleaved=True)
    layers = (BlockShape(heads, dim, rotary, mlp, norm, hf.get("cross_attn_norm", True)),) * hf.get("num_layers")
    widths = {"caption_width": hf.get("text_dim"), "time_width": hf.get("freq_dim")}
    return WanShape(0, layers, norm, channels=channels, patch=tuple(hf.get("patch_size", [1, 2, 2])), **widths)


@jax.named_scope("kernel")
def _sharded_attention(q: Array, k: Array, v: Array, build: Build) -> Array:
    """Computes unmasked attention. Each device has a shard of the queries, and all the keys of its heads."""
    layout = build.layout
    block = build.attention_block
    kernels: dict[str, Any] = {
        "splash": partial(attention_kernel(build), segments=None, scale=q.shape[-1] ** -0.5, is_causal=False),
        "cudnn": full_attention.cudnn_attention,
        "xla": partial(full_attention.blockwise_attention, block=block),
        "reference": full_attention.reference_attention,
    }
    query_spec, key_spec = (layout.spec(q.shape, ("batch", length, "heads", None)) for length in ("length", None))
    output = layout.per_shard(kernels[build.attention], (query_spec, key_spec, key_spec), query_spec)(q, k, v)
    return output if build.attention == "splash" else checkpoint_name(output, "context")


class PerClip(Linear):
    """Projects the timestep or the caption. That happens once per clip, so it costs next to nothing per token."""

    def cost(self) -> Cost:
        """Returns no cost per token."""
        return Cost()


class WanAttention(nnx.Module):
    """Computes self-attention with 3D RoPE, or with `to_caption` cross-attention to the caption."""

    def __init__(self, shape: BlockShape, build: Build, *, to_caption: bool) -> None:
        self.build = build
        self.width = shape.norm.size
        self.rotary = shape.rotary
        self.to_caption = to_caption
        embed = {"embed": self.width}
        heads = {"heads": shape.heads, "head_dim": shape.head_dim}
        self.q = Linear(embed, heads, build, bias=True, name="query_proj")
        self.k = (PerClip if to_caption else Linear)(embed, heads, build, bias=True, name="key_proj")
        self.v = (PerClip if to_caption else Linear)(embed, heads, build, bias=True, name="value_proj")
        self.out = Linear(heads, embed, build, bias=True, name="out_proj")
        self.q_norm = Norm(NormShape(self.width, shape.norm.epsilon), build)
        self.k_norm = Norm(NormShape(self.width, shape.norm.epsilon), build)

    @jax.named_scope("attention")
    def __call__(self, x: Array, source: Array, coordinates: Array | None = None) -> Array:
        q = self.q(x)
        k = self.k(source)
        q, k = (norm(y.reshape(*y.shape[:2], -1)).reshape(y.shape) for norm, y in ((self.q_norm, q), (self.k_norm, k)))
        if coordinates is not None:
            q = self.rotary(q, coordinates)
            k = self.rotary(k, coordinates)
        return self.out(_sharded_attention(q, k, self.v(source), self.build))

    def cost(self) -> Cost:
        """Returns the cost of attention itself, without the projections."""
        cost = Cost(saved_activations=self.width, name="context", named=self.width, is_wide=True)
        per_key = 4 * self.width
        if self.to_caption:
            return replace(cost, flops=per_key * _CAPTION_TOKENS)
        return replace(cost, flops_per_key=2 * per_key)  # The manifest counts half the keys, as under a causal mask.


def _modulation(count: int, width: int, build: Build) -> Weight:
    return build.weight("bias", None, part=count, norm=width)


@jax.named_scope("modulation")
def _modulated(norm: Norm, x: Array, shift: Array, scale: Array) -> Array:
    return (norm(x.astype(jnp.float32)) * (1 + scale) + shift).astype(x.dtype)


class WanBlock(nnx.Module):
    """Computes self-attention, cross-attention and an MLP. The timestep modulates and gates the first and last."""

    def __init__(self, shape: BlockShape, build: Build) -> None:
        self.attention = WanAttention(shape, build, to_caption=False)
        self.cross_attention = WanAttention(shape, build, to_caption=True)
        self.mlp = shape.mlp.make(build)
        self.attention_norm = Norm(shape.norm, build)
        self.mlp_norm = Norm(shape.norm, build)
        self.cross_norm = optional_norm(
            replace(shape.norm, learned=True) if shape.norms_before_caption else None, build
        )
        self.modulation = _modulation(6, shape.norm.size, build)

    def __call__(self, x: Array, ctx: Context, cache: None) -> tuple[Array, None]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(ctx.shared["time"] + self.modulation[...], 6, 1)
        y = _modulated(self.attention_norm, x, shift, scale)
        x = (x + gate * self.attention(y, y, ctx.positions)).astype(x.dtype)
        x += self.cross_attention(apply_norm(self.cross_norm, x), ctx.shared["caption"])
        return (x + mlp_gate * self.mlp(_modulated(self.mlp_norm, x, mlp_shift, mlp_scale))).astype(x.dtype), cache


class Patches(nnx.Module):
    """Embeds patches of latents. The planner reads the model's width from the second axis of `embed.table`."""

    def __init__(self, shape: WanShape, build: Build) -> None:
        self.build = build
        width = shape.norm.size
        sides = dict(zip(("frames", "rows", "columns"), shape.patch, strict=True))
        std = (shape.channels * math.prod(shape.patch)) ** -0.5
        self.table = replace(build, init_std=std).weight("embedding", channels=shape.channels, embed=width, **sides)
        self.bias = build.weight("bias", 0.0, embed=width)

    @jax.named_scope("embedding")
    def __call__(self, patches: Array) -> Array:
        patches, table, bias = (x.astype(self.build.dtype) for x in (patches, self.table[...], self.bias[...]))
        x = jnp.einsum("bfthrwsc,cetrs->bfhwe", patches, table) + bias
        return self.build.layout.constrain(x.reshape(len(x), -1, x.shape[-1]), "batch", "residual", "embed")


class Wan(nnx.Module):
    """Predicts the flow's velocity for noisy latents."""

    def __init__(self, shape: WanShape, build: Build) -> None:
        width = shape.norm.size
        self.shape = shape
        build = replace(build, init_std=width**-0.5)
        self.build = build
        embed = {"embed": width}
        hidden = {"mlp": width}
        exact = replace(build, dtype="float32", quantization="")
        self.embed = Patches(shape, build)
        self.time_in = PerClip({"time": shape.time_width}, hidden, exact, bias=True)
        self.time_out = PerClip(hidden, embed, exact, bias=True)
        self.time_to_blocks = PerClip(embed, {"part": 6, "norm": width}, exact, bias=True)
        self.caption_in = PerClip({"caption": shape.caption_width}, hidden, build, bias=True)
        self.caption_out = PerClip(hidden, embed, build, bias=True)
        self.layers = Stack(shape.layers, WanBlock, build)
        self.final_norm = Norm(shape.norm, build)
        self.modulation = _modulation(2, width, build)
        self.out = Linear(embed, {"patch": shape.channels * math.prod(shape.patch)}, build, bias=True)

    def __call__(self, latents: Array, timesteps: Array, captions: Array) -> Array:
        """Returns the velocity, in the shape of `latents` [batch, frames, height, width, channels].

        `timesteps` is [batch], and `captions` is [batch, tokens, width].
        """
        rows, *sides, channels = latents.shape
        patch = self.shape.patch
        half = self.shape.time_width // 2
        grid = [side // size for side, size in zip(sides, patch, strict=True)]
        x = self.embed(latents.reshape(rows, *np.stack([grid, patch], 1).ravel(), channels))
        angles = timesteps[:, None, None] * _BASE ** (-np.arange(half) / half)
        time = self.time_out(jax.nn.silu(self.time_in(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1))))
        shared = {
            "time": self.time_to_blocks(jax.nn.silu(time))[:, 0],
            "caption": self.caption_out(jax.nn.gelu(self.caption_in(captions.astype(x.dtype)))),
        }
        coordinates = jnp.broadcast_to(jnp.indices(grid).reshape(3, -1).T, (*x.shape[:2], 3))
        ones = jnp.ones(x.shape[:2], jnp.int32)
        x, _ = self.layers(x, Context(ones, coordinates, ones, shared=shared))
        x = self.out(_modulated(self.final_norm, x, *jnp.split(time + self.modulation[...], 2, 1)))
        return x.reshape(rows, *grid, *patch, channels).transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(latents.shape)

    def after_step(self, reports: dict[str, Reports]) -> Reports:
        """Does nothing, because the model has no buffers to update and no metrics."""
        return {}

    def cost(self) -> Cost:
        """Returns the size of a layer's input, which remat saves."""
        return Cost(name=LAYER_INPUT, named=self.shape.norm.size)


_MODULATION = Row("modulation", "scale_shift_table", "1 part embed -> part embed")
_ATTENTION = (
    hf_linear("{q,k,v}", "to_{q,k,v}", TO_HEADS, "(heads dim) -> heads dim"),
    hf_linear("out", "to_out.0", FROM_HEADS),
    Row("{q,k}_norm.scale", "norm_{q,k}.weight"),
)
WEIGHTS = Table(
    Row("embed.table", "patch_embedding.weight", "embed channels t h w -> channels embed t h w"),
    Row("embed.bias", "patch_embedding.bias"),
    Under(
        "",
        "condition_embedder",
        hf_linear("time_{in,out}", "time_embedder.linear_{1,2}"),
        hf_linear("caption_{in,out}", "text_embedder.linear_{1,2}"),
        hf_linear("time_to_blocks", "time_proj", "(part out) embed -> embed part out", "(part out) -> part out"),
    ),
    Under(
        "layers.{n}",
        "blocks.{n}",
        Under("attention", "attn1", *_ATTENTION),
        Under("cross_attention", "attn2", *_ATTENTION),
        Row("cross_norm.{scale,bias}", "norm2.{weight,bias}"),
        hf_linear("mlp.{up,down}", "ffn.net.{0.proj,2}"),
        _MODULATION,
    ),
    _MODULATION,
    hf_linear("out", "proj_out"),
    Ignore("*.norm_added_q.*", "some releases have it, and nothing reads it"),
)
