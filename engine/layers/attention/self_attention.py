"""Grouped-query causal self-attention, for training and for decoding."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.dispatch import Attending, Seen, require_even_split
from maxdeck.engine.layers.attention.indexer import Indexer, IndexerShape
from maxdeck.engine.layers.attention.qk_clip import ClipsScores
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache, window_capacity
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.norm import Norm, NormShape, optional_norm, through
from maxdeck.engine.layers.rotary import GLOBAL, LOCAL, Rotary
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under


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
    out_bias: bool | None = None  # If it is not as `bias` says.
    norms_heads_together: bool = False
    norms_after_rotary: bool = False
    value_norm: NormShape | None = None
    keys_as_values: bool = False  # One projection serves both.
    is_chunked: bool = False  # The window does not slide.
    cap: float | None = None
    sinks: bool = False
    gated: bool = False
    warming: tuple[int, float] | None = None  # Queries grow by the second number x log(1 + position // the first).
    lends: str | None = None  # The name under which later layers find this one's keys and values.
    borrows: str | None = None
    indexer: IndexerShape | None = None
    is_two_way: bool = False  # It heeds `Context.ahead`.
    is_causal: bool = True  # If not, as in a tower, a token sees the whole of its segment.
    key_bias: bool = True  # If `bias` is.

    def __post_init__(self) -> None:
        if self.kv_heads <= 0 or self.heads % self.kv_heads:
            raise InputError(f"base_num_kv_heads={self.kv_heads} must divide the {self.heads} query heads.")
        if self.window is not None and (type(self.window) is not int or self.window <= 0):
            raise InputError(f"The attention's window is {self.window!r}, and should be a positive whole number.")

    @staticmethod
    def read(hf: HfConfig, default_head_dim: int | None = None, **changes: Any) -> "AttentionShape":
        width = hf.get("hidden_size")
        heads = hf.get("num_attention_heads")
        kv_heads = hf.get("num_key_value_heads", heads)
        dim = hf.size("head_dim", default_head_dim or width // heads)
        shape = AttentionShape(
            width, heads, kv_heads, dim, dim**-0.5, None if "rotary" in changes else Rotary.read(hf, dim)
        )
        return replace(shape, **{"bias": hf.get("attention_bias", False)} | changes)

    def with_head_norm(self, norm: NormShape, **changes: Any) -> "AttentionShape":
        return replace(self, head_norm=replace(norm, size=self.head_dim), **changes)

    def make(self, build: Build) -> "Attention":
        return Attention(self, build)


def read_windows(hf: HfConfig, period: int, window: int | None) -> list[int | None]:
    """For each layer. Without `layer_types`, the last layer of each period sees everything."""
    windows = {GLOBAL: None, LOCAL: window}
    kinds = hf.per_layer("layer_types", lambda n: LOCAL if (n + 1) % period else GLOBAL, windows)
    return [windows[kind] for kind in kinds]


def read_late_windows(hf: HfConfig) -> list[int | None]:
    """For each layer, where a switch turns on the windows of those from `max_window_layers` on."""
    hf.assume(sliding_window=4096)
    first = hf.get("max_window_layers", 28)
    width = hf.optional("sliding_window", int)
    windows = {GLOBAL: None, LOCAL: width if hf.get("use_sliding_window", False) else None}
    return [windows[kind] for kind in hf.per_layer("layer_types", lambda n: GLOBAL if n < first else LOCAL, windows)]


class Attention(ClipsScores):
    def __init__(self, shape: AttentionShape, build: Build) -> None:
        require_even_split(shape.heads, build)
        self.shape = shape
        self.build = build
        sight = shape.window, shape.is_chunked, shape.cap, shape.indexer, shape.is_causal, shape.is_two_way
        self.attending = Attending(build, shape.scale, *sight)
        self.kernel_names = self.attending.kernel_names
        embed = {"embed": shape.width}
        dim = {"dim": shape.head_dim}
        has_keys = not shape.borrows
        heads = {"heads": shape.heads, **dim}
        kv_heads = {"kv_heads": shape.kv_heads, **dim}
        self.q = Linear(embed, heads, build, bias=shape.bias, name="query_proj")
        key_bias = shape.bias and shape.key_bias
        self.k = Linear(embed, kv_heads, build, bias=key_bias, name="key_proj") if has_keys else None
        has_values = has_keys and not shape.keys_as_values
        self.v = Linear(embed, kv_heads, build, bias=shape.bias, name="value_proj") if has_values else None
        self.gate = Linear(embed, heads, build, bias=shape.bias, name="query_proj") if shape.gated else None
        out_bias = shape.bias if shape.out_bias is None else shape.out_bias
        self.out = Linear(heads, embed, build, bias=out_bias, name="out_proj")
        self.q_norm, self.k_norm = self._head_norm(shape.heads), self._head_norm(shape.kv_heads) if has_keys else None
        self.v_norm = optional_norm(shape.value_norm, build) if has_keys else None
        self.sinks = build.weight("bias", 0.0, heads=shape.heads) if shape.sinks else None
        self.indexer = Indexer(shape.indexer, build) if shape.indexer else None

    def _head_norm(self, heads: int) -> Norm | None:
        norm = self.shape.head_norm
        together = self.shape.norms_heads_together
        return optional_norm(replace(norm, size=heads * norm.size) if norm and together else norm, self.build)

    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        shape = self.shape
        selection = None
        q = self._placed(self.q(x), self.q_norm, ctx)  # [batch, length, heads, dim]
        if shape.warming:
            period, rate = shape.warming
            q *= (1 + rate * jnp.log1p((ctx.positions + 1) // period))[..., None, None].astype(q.dtype)
        if self.indexer is not None:
            cache, index_cache = cache or (None, None)
            selection, index_cache = self.indexer(x, x, ctx, index_cache)
        seen, cache = self._keys_and_values(x, ctx, cache)
        self.watch(q, seen[0], ctx, shape.scale, shape.window)
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        mixed = self.attending(q, seen, ctx, sinks, selection)
        if self.gate is not None:
            mixed *= jax.nn.sigmoid(self.gate(x))
        return self.out(mixed), cache if self.indexer is None or cache is None else (cache, index_cache)

    @property
    def clips(self) -> bool:
        """A norm on the queries would undo it, and bounds the scores anyway."""
        return super().clips and self.q_norm is None

    def shrink(self, factors: Array) -> None:
        """Keys that serve anything else stay as they are."""
        shape = self.shape
        if self.k is not None and self.v is not None and shape.kv_heads == shape.heads and not shape.lends:
            self.k.scale_outputs(factors := jnp.sqrt(factors))
        self.q.scale_outputs(factors)

    def _placed(self, x: Array, norm: Norm | None, ctx: Context) -> Array:
        def normed(x: Array) -> Array:
            return through(norm, x.reshape(*x.shape[:2], -1) if shape.norms_heads_together else x).reshape(x.shape)

        shape = self.shape
        x = x if shape.norms_after_rotary else normed(x)
        if shape.rotary:
            x = shape.rotary(x, ctx.coordinates if shape.rotary.axes and ctx.coordinates is not None else ctx.positions)
        return normed(x) if shape.norms_after_rotary else x

    def _keys_and_values(
        self, x: Array, ctx: Context, cache: KeyValueCache | None
    ) -> tuple[Seen, KeyValueCache | None]:
        if self.k is None:
            return ctx.shared[str(self.shape.borrows)], None
        k = self.k(x)
        k, v = self._placed(k, self.k_norm, ctx), through(self.v_norm, k if self.v is None else self.v(x))
        seen, cache = ((k, v), None) if cache is None else cache.with_new(k, v, ctx.real_positions, self.shape.window)
        if self.shape.lends:
            ctx.shared[self.shape.lends] = seen
        return seen, cache

    def empty_cache(self, slots: int, length: int) -> Any:
        shape = self.shape
        if shape.borrows:
            return None
        capacity = window_capacity(length, shape.window)
        cache = KeyValueCache.empty(slots, shape.kv_heads, capacity, shape.head_dim, self.build.dtype)
        return cache if self.indexer is None else (cache, self.indexer.empty_cache(slots, length))

    def cost(self) -> Cost:
        shape = self.shape
        queries = shape.heads * shape.head_dim
        keys = 0 if shape.borrows else shape.kv_heads * shape.head_dim
        window = shape.indexer.reach if shape.indexer else shape.window
        cost = Cost(flops_per_key=4 * queries, window=window, saved_activations=2 * queries + keys, cached=2 * keys)
        return replace(cost, is_chunked=shape.is_chunked, name="context", named=queries, is_wide=True)


HF_ATTENTION = Under(
    "attention",
    "self_attn",
    Row("{q,k,v}.kernel", "{q,k,v}_proj.weight", TO_HEADS),
    Row("{q,k,v}.bias", "{q,k,v}_proj.bias", "(heads dim) -> heads dim"),
    Row("out.kernel", "o_proj.weight", FROM_HEADS),
    Row("out.bias", "o_proj.bias"),
    Row("{q,k}_norm.scale", "{q,k}_norm.weight"),
    Row("sinks", "sinks"),
)
