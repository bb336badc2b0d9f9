"""Multi-head latent attention: every head's keys and values come from one small vector, which is all that is cached."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.dispatch import Attending, require_even_split
from maxdeck.engine.layers.attention.indexer import Indexer, IndexerShape
from maxdeck.engine.layers.attention.qk_clip import ClipsScores
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary, rotary_parameters, yarn_growth
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under


@dataclass(frozen=True)
class LatentShape:
    width: int
    heads: int
    query_rank: int | None
    rank: int
    plain_dim: int  # Of a query or key, before its rotary part.
    rotary_dim: int  # That part of the keys is the same for all heads.
    value_dim: int
    scale: float
    rotary: Rotary | None
    epsilon: float = 1e-6  # Of the latent vectors' norms.
    bias: bool = False
    sinks: bool = False
    gate: Literal["head", "channel"] | None = None
    indexer: IndexerShape | None = None
    window = None

    @staticmethod
    def read(hf: HfConfig, **changes: Any) -> "LatentShape":
        heads = hf.get("num_attention_heads")
        plain = hf.get("qk_nope_head_dim")
        turned = hf.get("qk_rope_head_dim", 64)
        # transformers derives these.
        hf.ignore_at(num_key_value_heads=heads, head_dim=turned, qk_head_dim=plain + turned)
        rotary = None
        scale = (plain + turned) ** -0.5
        if turned:
            rotary = Rotary.read(hf, turned, interleaved=hf.get("rope_interleave", True), at_end=True)
            parameters = rotary_parameters(hf)
            scale *= yarn_growth(parameters, HfConfig(parameters).get("mscale_all_dim", 0.0)) ** 2
        ranks = hf.optional("q_lora_rank", int), hf.get("kv_lora_rank")
        shape = LatentShape(hf.get("hidden_size"), heads, *ranks, plain, turned, hf.get("v_head_dim"), scale, rotary)
        return replace(shape, bias=hf.get("attention_bias", False), **changes)

    @property
    def head_dim(self) -> int:
        return self.plain_dim + self.rotary_dim

    def make(self, build: Build) -> "LatentAttention":
        return LatentAttention(self, build)


def with_shared_picks(shapes: list[Any], kinds: list[str]) -> list[Any]:
    """A layer of the kind `shared` takes the picks of the layer before it. Layers with no indexer stay as they are."""
    has_indexer = [getattr(shape, "indexer", None) is not None for shape in shapes]
    borrows = [has and kind == "shared" for has, kind in zip(has_indexer, kinds, strict=True)]
    if any(borrowing and not before for borrowing, before in zip(borrows, [False, *has_indexer], strict=False)):
        raise InputError("The model's config has a shared indexer that follows no other. Change indexer_types.")
    return [
        replace(shape, indexer=replace(shape.indexer, borrows=borrowing, lends=lending)) if has else shape
        for shape, has, borrowing, lending in zip(shapes, has_indexer, borrows, [*borrows[1:], False], strict=True)
    ]


class LatentAttention(ClipsScores):
    def __init__(self, shape: LatentShape, build: Build) -> None:
        require_even_split(shape.heads, build)
        self.shape = shape
        self.build = build
        self.attending = Attending(build, shape.scale, indexer=shape.indexer)
        self.kernel_names = self.attending.kernel_names
        embed = {"embed": shape.width}
        heads = {"heads": shape.heads}
        rank = shape.query_rank
        self.q_down = Linear(embed, {"rank": rank}, build, bias=shape.bias, name="query_proj") if rank else None
        self.q_norm = Norm(NormShape(rank, shape.epsilon), build) if rank else None
        self.q = Linear({"rank": rank} if rank else embed, {**heads, "dim": shape.head_dim}, build, name="query_proj")
        self.kv_down = Linear(embed, {"rank": shape.rank + shape.rotary_dim}, build, bias=shape.bias, name="key_proj")
        self.kv_norm = Norm(NormShape(shape.rank, shape.epsilon), build)
        self.kv = Linear(
            {"rank": shape.rank}, {**heads, "dim": shape.plain_dim + shape.value_dim}, build, name="value_proj"
        )
        values = {**heads, "dim": shape.value_dim}
        self.gate = (
            Linear(embed, values if shape.gate == "channel" else {**heads, "dim": 1}, build) if shape.gate else None
        )
        self.out = Linear(values, embed, build, bias=shape.bias, name="out_proj")
        self.sinks = build.weight("bias", 0.0, **heads) if shape.sinks else None
        self.indexer = Indexer(shape.indexer, build) if shape.indexer else None

    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        shape = self.shape
        selection = None
        (cache, index_cache) = cache or (None, None)
        queries = x if self.q_down is None or self.q_norm is None else self.q_norm(self.q_down(x))
        q = self.q(queries)
        (latent, turned) = jnp.split(self.kv_down(x)[:, :, None], [shape.rank], -1)
        latent = self.kv_norm(latent)  # [batch, length, 1, rank]
        if shape.rotary:
            q = shape.rotary(q, ctx.positions)
            turned = shape.rotary(turned, ctx.positions)
        if self.indexer is not None:
            selection, index_cache = self.indexer(x, queries, ctx, index_cache)
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        if cache is None:
            k, v = jnp.split(self.kv(latent[:, :, 0]), [shape.plain_dim], -1)
            k = jnp.concatenate([k, jnp.broadcast_to(turned, (*k.shape[:3], shape.rotary_dim))], -1)
            self.watch(q, k, ctx, shape.scale)
            mixed = self.attending(q, (k, v), ctx, sinks, selection)
        else:  # The queries go into the latent space, and the result comes out of it, so no key is ever expanded.
            cache = cache.appended(jnp.concatenate([latent, turned], -1), latent[..., :0], ctx.real_positions)
            plain = self.kv.einsum("blhd,rhd->blhr", q[..., : shape.plain_dim], slice(shape.plain_dim))
            q = jnp.concatenate([plain, q[..., shape.plain_dim :]], -1)
            mixed = self.attending(q, cache, ctx, sinks, selection)[..., : shape.rank]
            mixed = self.kv.einsum("blhr,rhd->blhd", mixed, slice(shape.plain_dim, None))
        if self.gate is not None:
            mixed *= jax.nn.sigmoid(self.gate(x))
        return self.out(mixed), cache and (cache, index_cache)

    def shrink(self, factors: Array) -> None:
        """The keys' rotary part serves all heads, so there the queries take the whole factor."""
        plain = self.shape.plain_dim
        values = self.shape.value_dim
        root = jnp.sqrt(factors)
        self.q.scale_outputs(jnp.where(jnp.arange(self.shape.head_dim) < plain, root, factors))
        self.kv.scale_outputs(jnp.where(jnp.arange(plain + values) < plain, root, 1))

    def empty_cache(self, slots: int, length: int) -> Any:
        cache = KeyValueCache.empty(slots, 1, length, self.shape.rank + self.shape.rotary_dim, self.build.dtype, 0)
        return cache, None if self.indexer is None else self.indexer.empty_cache(slots, length)

    def cost(self) -> Cost:
        shape = self.shape
        size = shape.heads * (shape.head_dim + shape.value_dim)
        window = shape.indexer.reach if shape.indexer else None
        cost = Cost(
            flops_per_key=2 * size, window=window, saved_activations=2 * size, cached=shape.rank + shape.rotary_dim
        )
        return replace(cost, name="context", named=shape.heads * shape.value_dim, is_wide=True)


def hf_latent(theirs: str = "self_attn", out: str = "o_proj") -> Under:
    return Under(
        "attention",
        theirs,
        Row("{q,kv}_down.kernel", "{q_a_proj,kv_a_proj_with_mqa}.weight", TRANSPOSED),
        Row("{q,kv}_down.bias", "{q_a_proj,kv_a_proj_with_mqa}.bias"),
        Row("{q,kv}_norm.scale", "{q,kv}_a_layernorm.weight"),
        Row("q.kernel", "q_b_proj.weight", TO_HEADS, beside="q_down.kernel"),
        Row("q.kernel", "q_proj.weight", TO_HEADS),
        Row("kv.kernel", "kv_b_proj.weight", TO_HEADS),
        Row("out.kernel", f"{out}.weight", FROM_HEADS),
        Row("out.bias", f"{out}.bias"),
    )
