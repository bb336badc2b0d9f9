"""Defines grouped-query self-attention (GQA), for training and for decoding."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher, KeysAndValues, require_even_split
from maxdeck.engine.layers.attention.indexer import Indexer, IndexerShape
from maxdeck.engine.layers.attention.qk_clip import QkClipAttention
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache, KeyValueSpec
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.norm import Norm, NormShape, apply_norm, optional_norm
from maxdeck.engine.layers.rotary import GLOBAL, LOCAL, Rotary
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under


@dataclass(frozen=True)
class AttentionShape:
    """Describes a self-attention layer."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # This multiplies the scores.
    rotary: Rotary | None = None
    window: int | None = None  # The sliding window, which includes the query's own token.
    bias: bool = False
    head_norm: NormShape | None = None  # QK norm: a norm on each head of the queries and keys, before RoPE.
    out_bias: bool | None = None  # Whether the output projection has a bias. By default it follows `bias`.
    norms_heads_together: bool = False  # The QK norm is over all heads at once, as in OLMo.
    norms_after_rotary: bool = False  # The QK norm comes after RoPE.
    value_norm: NormShape | None = None
    keys_as_values: bool = False  # The key projection also gives the values.
    is_chunked: bool = False  # Chunked attention: the window does not slide.
    cap: float | None = None  # The attention logit softcap.
    sinks: bool = False  # Each head has a learned attention sink.
    gated: bool = False  # A sigmoid gate multiplies the output, before its projection.
    # Attention temperature tuning, as (period, rate): q *= 1 + rate * log(1 + (position + 1) // period).
    warming: tuple[int, float] | None = None
    lends: str | None = None  # KV sharing: the name under which later layers find this layer's keys and values.
    borrows: str | None = None  # KV sharing: the name of the keys and values that this layer reuses.
    indexer: IndexerShape | None = None
    is_two_way: bool = False  # Bidirectional within an image: tokens attend to the later ones in `Context.ahead`.
    is_causal: bool = True  # If false, as in a tower, a token attends to its whole segment.
    key_bias: bool = True  # If false, the keys have no bias even with `bias`.

    def __post_init__(self) -> None:
        if self.kv_heads <= 0 or self.heads % self.kv_heads:
            raise InputError(f"base_num_kv_heads={self.kv_heads} must divide the {self.heads} query heads.")
        if self.window is not None and (type(self.window) is not int or self.window <= 0):
            raise InputError(f"The sliding window is {self.window!r}, but should be a positive whole number.")

    @staticmethod
    def read(hf: HfConfig, default_head_dim: int | None = None, **changes: Any) -> "AttentionShape":
        """Reads the standard attention keys, then applies `changes`."""
        width = hf.get("hidden_size")
        heads = hf.get("num_attention_heads")
        kv_heads = hf.get("num_key_value_heads", heads)
        dim = hf.size("head_dim", default_head_dim or width // heads)
        rotary = None if "rotary" in changes else Rotary.read(hf, dim)
        shape = AttentionShape(width, heads, kv_heads, dim, dim**-0.5, rotary)
        return replace(shape, **{"bias": hf.get("attention_bias", False)} | changes)

    def with_head_norm(self, norm: NormShape, **changes: Any) -> "AttentionShape":
        """Returns this shape with a QK norm like `norm`, but of the heads' size, and with `changes` applied."""
        return replace(self, head_norm=replace(norm, size=self.head_dim), **changes)

    def make(self, build: Build) -> "Attention":
        """Creates the layer, without values."""
        return Attention(self, build)


def read_windows(hf: HfConfig, period: int, window: int | None) -> list[int | None]:
    """Returns each layer's sliding window, or None for a global layer.

    Without `layer_types`, the last layer of each `period` is global.
    """
    windows = {GLOBAL: None, LOCAL: window}
    kinds = hf.per_layer("layer_types", lambda n: LOCAL if (n + 1) % period else GLOBAL, windows)
    return [windows[kind] for kind in kinds]


def read_late_windows(hf: HfConfig) -> list[int | None]:
    """Returns each layer's sliding window, or None for a global layer.

    Here `use_sliding_window` gives a window to the layers from `max_window_layers` on.
    """
    hf.assume(sliding_window=4096)
    first = hf.get("max_window_layers", 28)
    width = hf.optional("sliding_window", int)
    windows = {GLOBAL: None, LOCAL: width if hf.get("use_sliding_window", False) else None}
    return [windows[kind] for kind in hf.per_layer("layer_types", lambda n: GLOBAL if n < first else LOCAL, windows)]


class Attention(QkClipAttention):
    """Computes self-attention on x [batch, length, embed], and returns the output and the updated cache."""

    def __init__(self, shape: AttentionShape, build: Build) -> None:
        require_even_split(shape.heads, build)
        self.shape = shape
        self.build = build
        self.attending = AttentionDispatcher(
            build,
            shape.scale,
            window=shape.window,
            is_chunked=shape.is_chunked,
            cap=shape.cap,
            has_sinks=shape.sinks,
            indexer=shape.indexer,
            is_causal=shape.is_causal,
            is_two_way=shape.is_two_way,
        )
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
        self.q_norm = self._qk_norm(shape.heads)
        self.k_norm = self._qk_norm(shape.kv_heads) if has_keys else None
        self.v_norm = optional_norm(shape.value_norm, build) if has_keys else None
        self.sinks = build.weight("bias", 0.0, heads=shape.heads) if shape.sinks else None
        self.indexer = Indexer(shape.indexer, build) if shape.indexer else None

    def _qk_norm(self, heads: int) -> Norm | None:
        norm = self.shape.head_norm
        together = self.shape.norms_heads_together
        return optional_norm(replace(norm, size=heads * norm.size) if norm and together else norm, self.build)

    @jax.named_scope("attention")
    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        shape = self.shape
        selection = None
        q = self._norm_and_rotate(self.q(x), self.q_norm, ctx)  # [batch, length, heads, dim]
        if shape.warming:
            period, rate = shape.warming
            q *= (1 + rate * jnp.log1p((ctx.positions + 1) // period))[..., None, None].astype(q.dtype)
        if self.indexer is not None:
            cache, index_cache = cache or (None, None)
            selection, index_cache = self.indexer(x, x, ctx, index_cache)
        seen, cache = self._keys_and_values(x, ctx, cache)
        if not isinstance(seen, KeyValueCache):
            self.watch(q, seen[0], ctx, shape.scale, shape.window)
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        output = self.attending(q, seen, ctx, sinks, selection)
        if self.gate is not None:
            output *= jax.nn.sigmoid(self.gate(x))
        return self.out(output), cache if self.indexer is None or cache is None else (cache, index_cache)

    @property
    def clips(self) -> bool:
        """Returns whether QK-Clip applies. A QK norm would undo it, and bounds the scores anyway."""
        return super().clips and self.q_norm is None

    def shrink(self, factors: Array) -> None:
        """Scales each head's scores for QK-Clip. Keys that other heads, layers or the values use are left alone."""
        shape = self.shape
        if self.k is not None and self.v is not None and shape.kv_heads == shape.heads and not shape.lends:
            factors = jnp.sqrt(factors)
            self.k.scale_outputs(factors)
        self.q.scale_outputs(factors)

    def _norm_and_rotate(self, x: Array, norm: Norm | None, ctx: Context) -> Array:
        def normed(x: Array) -> Array:
            return apply_norm(norm, x.reshape(*x.shape[:2], -1) if shape.norms_heads_together else x).reshape(x.shape)

        shape = self.shape
        x = x if shape.norms_after_rotary else normed(x)
        if shape.rotary:
            x = shape.rotary(x, ctx.coordinates if shape.rotary.axes and ctx.coordinates is not None else ctx.positions)
        return normed(x) if shape.norms_after_rotary else x

    def _keys_and_values(
        self, x: Array, ctx: Context, cache: KeyValueCache | None
    ) -> tuple[KeysAndValues, KeyValueCache | None]:
        if self.k is None:
            return ctx.shared[str(self.shape.borrows)], None
        projected = self.k(x)
        k = self._norm_and_rotate(projected, self.k_norm, ctx)
        v = apply_norm(self.v_norm, projected if self.v is None else self.v(x))
        seen: KeysAndValues = (k, v)
        if cache is not None:
            seen = cache = cache.appended(k, v, ctx.real_positions)
        if self.shape.lends:
            ctx.shared[self.shape.lends] = seen
        return seen, cache

    def cache_spec(self) -> Any:
        """Describes the KV cache, paired with any indexer's. A layer that reuses another's keys has None."""
        shape = self.shape
        if shape.borrows:
            return None
        spec = KeyValueSpec(shape.kv_heads, shape.head_dim, self.build.dtype, window=shape.window)
        return spec if self.indexer is None else (spec, self.indexer.cache_spec())

    def cost(self) -> Cost:
        """Returns the cost of attention itself, without the projections."""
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
