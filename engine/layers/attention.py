"""Grouped-query causal self-attention, for training and for decoding."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.kernel_choice import attention_kernel
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.layers.table import Row, Under
from maxdeck.engine.plan.manifest import Cost
from maxdeck.kernels.attention import group_heads, masked_attention, ungroup_heads, visible


@dataclass(frozen=True)
class AttentionShape:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    bias: bool = False
    head_norm: NormShape | None = None  # On each head of the queries and keys, before rotary.

    @staticmethod
    def read(hf: HfConfig, default_head_dim: int | None = None, **changes: Any) -> "AttentionShape":
        width, heads = hf.get("hidden_size"), hf.get("num_attention_heads")
        kv_heads, dim = hf.get("num_key_value_heads", heads), hf.get("head_dim", default_head_dim or width // heads)
        shape = AttentionShape(width, heads, kv_heads, dim, dim**-0.5, Rotary.read(hf, dim))
        return replace(shape, bias=hf.get("attention_bias", False), **changes)


class Attention(nnx.Module):
    def __init__(self, shape: AttentionShape, build: Build) -> None:
        if shape.heads % build.layout.ways("heads"):
            fitting = ", ".join(str(ways) for ways in range(1, shape.heads + 1) if shape.heads % ways == 0)
            raise InputError(f"ici_tensor_parallelism must divide the {shape.heads} query heads: one of {fitting}.")
        self.shape, self.build = shape, build
        embed = {"embed": shape.width}
        heads, kv_heads = (
            {"heads": shape.heads, "dim": shape.head_dim},
            {"kv_heads": shape.kv_heads, "dim": shape.head_dim},
        )
        self.q = Linear(embed, heads, build, bias=shape.bias, name="query_proj")
        self.k = Linear(embed, kv_heads, build, bias=shape.bias, name="key_proj")
        self.v = Linear(embed, kv_heads, build, bias=shape.bias, name="value_proj")
        self.out = Linear(heads, embed, build, bias=shape.bias, name="out_proj")
        self.q_norm = Norm(shape.head_norm, build) if shape.head_norm else None
        self.k_norm = Norm(shape.head_norm, build) if shape.head_norm else None

    def __call__(self, x: Array, ctx: Context, cache: KeyValueCache | None) -> tuple[Array, KeyValueCache | None]:
        q, k, v = self.q(x), self.k(x), self.v(x)  # [batch, length, heads, dim]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.shape.rotary:
            q, k = self.shape.rotary(q, ctx.positions), self.shape.rotary(k, ctx.positions)
        if cache is None:
            return self.out(self._over_rows(q, k, v, ctx.segments)), None
        mixed, cache = self._over_cache(q, k, v, jnp.where(ctx.segments > 0, ctx.positions, -1), cache)
        return self.out(mixed), cache

    def _over_rows(self, q: Array, k: Array, v: Array, segments: Array) -> Array:
        shape, layout = self.shape, self.build.layout
        copies = math.lcm(shape.kv_heads, layout.ways("heads")) // shape.kv_heads  # Each shard needs whole heads.
        if copies > 1:
            k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
        kernel = partial(attention_kernel(self.build), scale=shape.scale, window=shape.window)
        heads, rows = layout.spec(q.shape, ("batch", None, "heads", None)), layout.by_example(segments.shape).spec
        packing = None if self.build.max_segments == 1 else segments
        return layout.per_shard(kernel, (heads, heads, heads, rows), heads)(q, k, v, packing)

    def _over_cache(
        self, q: Array, k: Array, v: Array, positions: Array, cache: KeyValueCache
    ) -> tuple[Array, KeyValueCache]:
        updated = cache.appended(k, v, positions)
        # In a window's ring, late tokens overwrite keys that early tokens of the same call still need.
        seen = cache.followed_by(k, v, positions) if self.shape.window and q.shape[1] > 1 else updated
        mask = visible(positions, seen.positions, self.shape.window)
        mixed = masked_attention(group_heads(q, k.shape[2]), seen.keys, seen.values, mask, scale=self.shape.scale)
        return ungroup_heads(mixed), updated

    def empty_cache(self, slots: int, length: int) -> KeyValueCache:
        shape, constrain = self.shape, self.build.layout.constrain
        capacity = min(length, shape.window or length)
        keys, values, positions = KeyValueCache.empty(slots, shape.kv_heads, capacity, shape.head_dim, self.build.dtype)
        axes = ("batch", "kv_heads", None, None)
        return KeyValueCache(constrain(keys, *axes), constrain(values, *axes), constrain(positions, "batch", None))

    def cost(self) -> Cost:
        queries, keys = self.shape.heads * self.shape.head_dim, self.shape.kv_heads * self.shape.head_dim
        return Cost(
            flops_per_key=4 * queries, window=self.shape.window, saved_activations=2 * queries + keys, cached=2 * keys
        )


HF_ATTENTION = Under(
    "attention",
    "self_attn",
    Row("{q,k,v}.kernel", "{q,k,v}_proj.weight", "(heads dim) embed -> embed heads dim"),
    Row("{q,k,v}.bias", "{q,k,v}_proj.bias", "(heads dim) -> heads dim"),
    Row("out.kernel", "o_proj.weight", "embed (heads dim) -> heads dim embed"),
    Row("out.bias", "o_proj.bias"),
    Row("{q,k}_norm.scale", "{q,k}_norm.weight"),
)
