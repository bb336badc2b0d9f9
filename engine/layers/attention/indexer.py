"""Defines the indexer of sparse attention (DSA, arXiv:2512.02556): a small attention that selects each query's keys.

The top-k selection has no gradient. The indexer learns only from its own loss, KL(attention weights || softmax(index
scores)), which reaches no other parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from maxdeck.engine.layers.attention.compressor import Compressor, CompressorCache, CompressorShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.norm import NormShape, apply_norm, optional_norm
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import TO_HEADS, Row, Under
from maxdeck.kernels.attention import attention_weights, group_heads, ungroup_heads, weighted_values
from maxdeck.kernels.blocks import over_query_blocks
from maxdeck.kernels.sparse_attention import TokenPositions, as_mask, index_scores, masked_kl_divergence, top_k_entries

_QUERY_BLOCK = 128


@dataclass(frozen=True)
class IndexerShape:
    """Describes an indexer, and the compressed entries that it selects from."""

    query_width: int
    heads: int
    count: int  # The top-k: how many entries a query selects.
    keys: CompressorShape
    keeps_tail: bool = True  # A query also attends to the recent keys that no complete entry covers yet.
    query_norm: NormShape | None = None
    weighs_heads: bool = True  # Each head's score has a learned, token-dependent weight.
    borrows: bool = False  # It has no parameters, and reuses the previous layer's selection.
    lends: bool = False  # The next layer reuses this one's selection.

    @staticmethod
    def read(hf: HfConfig, keys: CompressorShape, **changes: Any) -> "IndexerShape":
        """Reads an indexer whose queries are projected from MLA's latent queries."""
        count = changes.pop("count", hf.get("index_topk"))
        return IndexerShape(hf.get("q_lora_rank"), hf.get("index_n_heads"), count, keys, **changes)

    @property
    def reach(self) -> int:
        """Returns the number of tokens that a query's selected entries cover."""
        return self.count * self.keys.size


class IndexerLossInputs(NamedTuple):
    """Holds what the indexer's loss needs: its weight, and the indexer's queries and keys."""

    weight: float
    queries: tuple[Array, Array]  # The queries, and each head's weight.
    keys: Array


class Selection(NamedTuple):
    """Holds the entries that each query selected."""

    picks: Array | None  # [batch, queries, count], or None if all entries are selected.
    entries: TokenPositions
    loss_inputs: IndexerLossInputs | None = None


class CandidateKeys(NamedTuple):
    """Holds the keys and values that a block of queries may attend to."""

    k: Array  # [batch, kv_heads, keys, dim]
    v: Array
    mask: Array  # [batch, queries, keys], before the selection is applied.
    entries: Array  # [batch, keys]: the entry that must be selected for each key, or -1 if none needs to be.


class Indexer(nnx.Module):
    """Scores the compressed entries for each query, and selects the top k."""

    def __init__(self, shape: IndexerShape, build: Build) -> None:
        self.shape = shape
        self.losses = build.losses
        self.block = build.attention_block or _QUERY_BLOCK
        if not shape.borrows:
            heads = {"index_heads": shape.heads}
            self.q = Linear({"rank": shape.query_width}, {**heads, "dim": shape.keys.norm.size}, build)
            self.q_norm = optional_norm(shape.query_norm, build)
            self.keys = Compressor(shape.keys, build)
            self.head_weights = Linear({"embed": shape.keys.width}, heads, build) if shape.weighs_heads else None

    def __call__(
        self, x: Array, queries: Array, ctx: Context, cache: CompressorCache | None
    ) -> tuple[Selection, CompressorCache | None]:
        if self.shape.borrows:
            selection = ctx.shared.pop("selection")
        else:
            selection, cache = self._select(stop_gradient(x), stop_gradient(queries), ctx, cache)
        if self.shape.lends:
            ctx.shared["selection"] = selection._replace(loss_inputs=None)
        return selection, cache

    def _select(
        self, x: Array, queries: Array, ctx: Context, cache: CompressorCache | None
    ) -> tuple[Selection, CompressorCache | None]:
        shape = self.shape
        (keys, entries), cache = self.keys(x, ctx, cache)
        q = apply_norm(self.q_norm, self.q(queries))
        q = shape.keys.rotary(q, ctx.positions) if shape.keys.rotary else q
        weights = jnp.ones(q.shape[:3]) if self.head_weights is None else self.head_weights(x) * shape.heads**-0.5
        weights = weights.astype(jnp.float32) * q.shape[-1] ** -0.5
        loss_weight = 0.0 if ctx.key is None else self.losses.indexer_loss_scaling_factor
        lesson = IndexerLossInputs(loss_weight, (q, weights), keys) if loss_weight else None
        if keys.shape[1] <= shape.count or (lesson and not self.losses.indexer_sparse_training):
            return Selection(None, entries, lesson), cache

        def pick(block: tuple[Array, Array, TokenPositions]) -> Array:
            return top_k_entries(index_scores(*block[:2], stop_gradient(keys)), block[2].sees(entries), shape.count)

        picks = over_query_blocks(pick, stop_gradient((q, weights, token_positions(ctx))), self.block)
        return Selection(picks, entries, lesson), cache

    def cache_spec(self) -> CompressorCache | None:
        """Describes the cache of the indexer's keys. It is None if it reuses another layer's selection."""
        return None if self.shape.borrows else self.keys.cache_spec()

    def cost(self) -> Cost:
        """Returns the FLOPs per query and token of context."""
        size = self.shape.heads * (self.shape.keys.norm.size + 1)
        return Cost(flops_per_key=0 if self.shape.borrows else 2 * size // self.shape.keys.size)


def token_positions(ctx: Context) -> TokenPositions:
    """Returns the positions and segments of the context's tokens."""
    return TokenPositions(ctx.real_positions, ctx.segments)


@jax.named_scope("kernel")
def selected_attention(
    q: Array,
    keys_for: Callable[[TokenPositions, Array], CandidateKeys],
    selection: Selection,
    ctx: Context,
    sinks: Array | None,
    *,
    scale: float,
    block: int | None,
    keeps_tail: bool = True,
) -> Array:
    """Attends q [batch, length, heads, dim] to the selected keys, and reports the indexer's loss if it has one.

    `keys_for` takes the positions of a block of queries, and the index in the row of its first query.
    """
    picks, entries, lesson = selection
    count = entries.positions.shape[1]

    def attend(queries: tuple[Any, ...]) -> tuple[Array, Array | None]:
        q, places, indices, picks, index_queries = queries
        keys = keys_for(places, indices[0, 0])
        complete = places.sees(entries)
        picked = complete if picks is None else as_mask(picks, count)
        admitted = jnp.pad(picked | ~complete if keeps_tail else picked, ((0, 0), (0, 0), (0, 1)), constant_values=True)
        mask = keys.mask & jnp.take_along_axis(admitted, keys.entries[:, None], -1)
        weights, totals = attention_weights(group_heads(q, keys.k.shape[1]), keys.k, mask, sinks, scale=scale)
        output = ungroup_heads(weighted_values(weights, totals, keys.v))
        if lesson is None:
            return output, None
        by_key = stop_gradient(weights / totals).sum((1, 2))
        by_entry = jax.vmap(lambda x, ids: jax.ops.segment_sum(x.T, ids, count).T)(by_key, keys.entries)
        return output, masked_kl_divergence(
            by_entry, index_scores(index_queries[0], index_queries[1], lesson.keys), picked
        )

    queries = (q, token_positions(ctx), jnp.arange(q.shape[1])[None], picks, lesson and lesson.queries)
    output, losses = over_query_blocks(attend, queries, block or _QUERY_BLOCK)
    if lesson is not None:
        ctx.report_loss("indexer", lesson.weight * (losses * (ctx.segments > 0)).sum(), averaged=True)
    return output


HF_INDEXER = Under(
    "attention.indexer",
    "self_attn.indexer",
    Row("q.kernel", "wq_b.weight", TO_HEADS),
    Row("{keys.value,head_weights}.kernel", "{wk,weights_proj}.weight", TRANSPOSED),
    Row("keys.norm.{scale,bias}", "k_norm.{weight,bias}"),
)
