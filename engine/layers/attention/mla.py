"""Defines multi-head latent attention (MLA, arXiv:2405.04434).

Every head's keys and values are projected from one small latent vector. Only that and one shared RoPE key are cached.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher, require_even_split
from maxdeck.engine.layers.attention.indexer import Indexer, IndexerShape
from maxdeck.engine.layers.attention.qk_clip import QkClipAttention
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueSpec
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary, rotary_parameters, yarn_mscale
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under


@dataclass(frozen=True)
class LatentShape:
    """Describes an MLA layer. The comments give the names of the config's keys."""

    width: int
    heads: int
    query_rank: int | None  # q_lora_rank
    rank: int  # kv_lora_rank
    plain_dim: int  # qk_nope_head_dim: the part of a query or key without RoPE, which comes first.
    rotary_dim: int  # qk_rope_head_dim: the part with RoPE. All heads share this part of the keys.
    value_dim: int  # v_head_dim
    scale: float
    rotary: Rotary | None
    epsilon: float = 1e-6  # The epsilon of the latent vectors' norms.
    bias: bool = False
    sinks: bool = False
    gate: Literal["head", "channel"] | None = None  # A sigmoid gate on the output, per head or per channel.
    indexer: IndexerShape | None = None
    window = None

    @staticmethod
    def read(hf: HfConfig, **changes: Any) -> "LatentShape":
        """Reads an MLA layer from DeepSeek's keys, then applies `changes`."""
        heads = hf.get("num_attention_heads")
        nope_dim = hf.get("qk_nope_head_dim")
        rope_dim = hf.get("qk_rope_head_dim", 64)
        # transformers derives these.
        hf.ignore_at(num_key_value_heads=heads, head_dim=rope_dim, qk_head_dim=nope_dim + rope_dim)
        rotary = None
        scale = (nope_dim + rope_dim) ** -0.5
        if rope_dim:
            rotary = Rotary.read(hf, rope_dim, interleaved=hf.get("rope_interleave", True), at_end=True)
            parameters = rotary_parameters(hf)
            scale *= yarn_mscale(parameters, HfConfig(parameters).get("mscale_all_dim", 0.0)) ** 2
        ranks = hf.optional("q_lora_rank", int), hf.get("kv_lora_rank")
        width = hf.get("hidden_size")
        shape = LatentShape(width, heads, *ranks, nope_dim, rope_dim, hf.get("v_head_dim"), scale, rotary)
        return replace(shape, bias=hf.get("attention_bias", False), **changes)

    @property
    def head_dim(self) -> int:
        """Returns the size of a query or key head."""
        return self.plain_dim + self.rotary_dim

    def make(self, build: Build) -> "LatentAttention":
        """Creates the layer, without values."""
        return LatentAttention(self, build)


def with_shared_indexers(shapes: list[Any], kinds: list[str]) -> list[Any]:
    """Makes each layer whose kind is `shared` reuse the previous layer's selection.

    Layers without an indexer stay as they are.
    """
    has_indexer = [getattr(shape, "indexer", None) is not None for shape in shapes]
    borrows = [has and kind == "shared" for has, kind in zip(has_indexer, kinds, strict=True)]
    if any(borrowing and not before for borrowing, before in zip(borrows, [False, *has_indexer], strict=False)):
        raise InputError(
            "The model's config has a shared indexer with no indexer in the layer before it. Change indexer_types."
        )
    return [
        replace(shape, indexer=replace(shape.indexer, borrows=borrowing, lends=lending)) if has else shape
        for shape, has, borrowing, lending in zip(shapes, has_indexer, borrows, [*borrows[1:], False], strict=True)
    ]


class LatentAttention(QkClipAttention):
    """Computes MLA on x [batch, length, embed]. Training expands the keys and values, and decoding does not."""

    def __init__(self, shape: LatentShape, build: Build) -> None:
        require_even_split(shape.heads, build)
        self.shape = shape
        self.build = build
        self.attending = AttentionDispatcher(build, shape.scale, indexer=shape.indexer)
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
        gates = values if shape.gate == "channel" else {**heads, "dim": 1}
        self.gate = Linear(embed, gates, build) if shape.gate else None
        self.out = Linear(values, embed, build, bias=shape.bias, name="out_proj")
        self.sinks = build.weight("bias", 0.0, **heads) if shape.sinks else None
        self.indexer = Indexer(shape.indexer, build) if shape.indexer else None

    @jax.named_scope("attention")
    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        shape = self.shape
        selection = None
        cache, index_cache = cache or (None, None)
        queries = x if self.q_down is None or self.q_norm is None else self.q_norm(self.q_down(x))
        q = self.q(queries)
        latent, k_rope = jnp.split(self.kv_down(x)[:, :, None], [shape.rank], -1)
        latent = self.kv_norm(latent)  # [batch, length, 1, rank]
        if shape.rotary:
            q = shape.rotary(q, ctx.positions)
            k_rope = shape.rotary(k_rope, ctx.positions)
        if self.indexer is not None:
            selection, index_cache = self.indexer(x, queries, ctx, index_cache)
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        if cache is None:
            k, v = jnp.split(self.kv(latent[:, :, 0]), [shape.plain_dim], -1)
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, (*k.shape[:3], shape.rotary_dim))], -1)
            self.watch(q, k, ctx, shape.scale)
            output = self.attending(q, (k, v), ctx, sinks, selection)
        else:  # Weight absorption: attention runs in the latent space, so no key or value is ever expanded.
            cache = cache.appended(jnp.concatenate([latent, k_rope], -1), None, ctx.real_positions)
            nope = self.kv.einsum("blhd,rhd->blhr", q[..., : shape.plain_dim], slice(shape.plain_dim))
            q = jnp.concatenate([nope, q[..., shape.plain_dim :]], -1)
            output = self.attending(q, cache, ctx, sinks, selection)[..., : shape.rank]
            output = self.kv.einsum("blhr,rhd->blhd", output, slice(shape.plain_dim, None))
        if self.gate is not None:
            output *= jax.nn.sigmoid(self.gate(x))
        return self.out(output), cache and (cache, index_cache)

    def shrink(self, factors: Array) -> None:
        """Scales each head's scores for QK-Clip. All heads share the RoPE key, so there q takes the whole factor."""
        nope = self.shape.plain_dim
        values = self.shape.value_dim
        root = jnp.sqrt(factors)
        self.q.scale_outputs(jnp.where(jnp.arange(self.shape.head_dim) < nope, root, factors))
        self.kv.scale_outputs(jnp.where(jnp.arange(nope + values) < nope, root, 1))

    def cache_spec(self) -> Any:
        """Describes the cache of latent vectors and RoPE keys, and the indexer's cache or None."""
        spec = KeyValueSpec(1, self.shape.rank + self.shape.rotary_dim, self.build.dtype, has_values=False)
        return spec, None if self.indexer is None else self.indexer.cache_spec()

    def cost(self) -> Cost:
        """Returns the cost of attention itself, without the projections."""
        shape = self.shape
        size = shape.heads * (shape.head_dim + shape.value_dim)
        window = shape.indexer.reach if shape.indexer else None
        cost = Cost(
            flops_per_key=2 * size, window=window, saved_activations=2 * size, cached=shape.rank + shape.rotary_dim
        )
        return replace(cost, name="context", named=shape.heads * shape.value_dim, is_wide=True)


def hf_latent(theirs: str = "self_attn", out: str = "o_proj") -> Under:
    """Returns the Hugging Face rows of an MLA layer named `theirs`, whose output projection is named `out`."""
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
