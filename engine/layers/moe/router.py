"""Defines the router, which chooses each token's experts. It computes in float32.

Loads can be balanced in three ways: an auxiliary loss, a bias on the choice (auxiliary-loss-free), and a capacity
limit.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import ROUTES, Build, Context, Reports
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig

SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda x: jnp.sqrt(jax.nn.softplus(x) + 1e-30),
}


@dataclass(frozen=True)
class RouterShape:
    """Describes a top-k router."""

    width: int
    experts: int
    chosen: int  # The number of experts per token.
    score: str = "softmax"
    normalized: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    scale: float = 1.0
    bias: bool = False  # The logits have a trained bias.
    balancing_bias: bool = False  # A bias on the choice but not on the weights. Loads update it, not gradients.
    groups: int = 1  # Group-limited routing: experts come from the best `groups_chosen` of this many groups.
    groups_chosen: int = 1
    group_votes: int = 1  # A group's score is the sum of this many of its highest scores.
    hashed_vocabulary: int | None = None  # Hash routing: a table of this size maps each token id to its experts.

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise InputError(f"The router's score {self.score!r} is not supported. Use one of: {', '.join(SCORES)}.")
        size = self.experts // max(self.groups, 1)
        if size * self.groups != self.experts or not 0 < self.groups_chosen <= self.groups:
            raise InputError(
                f"The router cannot choose {self.groups_chosen} of {self.groups} equal groups of {self.experts} "
                "experts. Change num_experts, n_routing_groups or topk_routing_group."
            )
        if self.chosen > size * self.groups_chosen:
            raise InputError(
                f"num_experts_per_tok={self.chosen} is more than the {size * self.groups_chosen} experts that the "
                "router can choose from. Lower it."
            )

    @staticmethod
    def read(hf: HfConfig, **changes: Any) -> "RouterShape":
        """Reads the numbers of experts and of experts per token, under any of their names."""
        hf.require("router_jitter_noise", 0)
        experts = hf.get(hf.spelling("n_routed_experts", "num_local_experts", "num_experts"))
        chosen = hf.get(hf.spelling("num_experts_per_tok", "num_experts_per_token", "top_k_experts"))
        return RouterShape(hf.get("hidden_size"), experts, chosen, **changes)

    @staticmethod
    def read_grouped(hf: HfConfig) -> "RouterShape":
        """Reads DeepSeek-V3's router: sigmoid scores, a balancing bias and group-limited routing."""
        hf.require("scoring_func", "sigmoid")
        hf.require("topk_method", "noaux_tc")
        return replace(
            RouterShape.read(hf, score="sigmoid", balancing_bias=True, group_votes=2),
            normalized=hf.get(hf.spelling("norm_topk_prob", "moe_renormalize"), True),
            scale=hf.get("routed_scaling_factor", 1.0),
            groups=hf.get(hf.spelling("n_group", "num_expert_group"), 1),
            groups_chosen=hf.get("topk_group", 1),
        )

    def best(self, merit: Array) -> Array:
        """Returns the indices [..., chosen] of the experts with the highest `merit` [..., experts], within the best
        groups.
        """
        if self.groups_chosen < self.groups:
            grouped = merit.reshape(*merit.shape[:-1], self.groups, -1)
            votes = lax.top_k(grouped, min(self.group_votes, grouped.shape[-1]))[0].sum(-1)
            is_chosen = jax.nn.one_hot(lax.top_k(votes, self.groups_chosen)[1], self.groups, dtype=bool).any(-2)
            merit = jnp.where(is_chosen[..., None], grouped, -jnp.inf).reshape(merit.shape)
        return lax.top_k(merit, self.chosen)[1]


class Routes(NamedTuple):
    """Holds each token's chosen experts and their weights."""

    experts: Array  # [batch, length, chosen]. An index equal to the number of experts means none, as for padding.
    weights: Array


@dataclass(frozen=True)
class _EvenTable:
    """Initializes the hash-routing table: each token id gets consecutive experts, from a random first one."""

    experts: int

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        return (jax.random.randint(key, (shape[0], 1), 0, self.experts) + jnp.arange(shape[1])) % self.experts


def _as_fractions(loads: Array) -> Array:
    return loads / jnp.maximum(loads.sum(-1, keepdims=True), 1)


class Router(nnx.Module):
    """Chooses experts for x [batch, length, embed], and in training reports their loads and the balancing loss."""

    def __init__(self, shape: RouterShape, build: Build) -> None:
        self.shape = shape
        self.settings = build.losses
        self.layout = build.layout
        ids = shape.hashed_vocabulary
        self.kernel = build.weight("router", embed=shape.width, expert=shape.experts)
        self.bias = build.weight("bias", 0.0, expert=shape.experts) if shape.bias else None
        self.balancing_bias = build.buffer(expert=shape.experts) if shape.balancing_bias else None
        self.table = build.buffer(_EvenTable(shape.experts), "int32", ids=ids, chosen=shape.chosen) if ids else None

    @jax.named_scope("router")
    def __call__(self, x: Array, ctx: Context) -> Routes:
        shape = self.shape
        is_real = ctx.segments[..., None] > 0
        # A GPU computes "highest" without its tensor cores. TF32 still rounds less than 16-bit activations do.
        precision = "tensorfloat32" if self.layout.platform == "gpu" and x.dtype == jnp.bfloat16 else "highest"
        logits = jnp.matmul(x.astype(jnp.float32), self.kernel[...].astype(jnp.float32), precision=precision)
        if self.bias is not None:
            logits += self.bias[...]
        logits = self.layout.constrain(logits, "batch", "length", None)
        scores = SCORES[shape.score](logits)
        experts = self._choose(logits, scores) if self.table is None else self.table[...][ctx.tokens]
        if ctx.reports_routes:
            ctx.reports[ROUTES] = experts.astype(jnp.int16)
        # Routing replay (arXiv:2510.11370). The weights are still this router's, so it still has a gradient.
        if ctx.routes is not None:
            own = experts
            counts = ctx.sequence_counts[..., None]
            experts = ctx.routes[..., : shape.chosen].astype(experts.dtype)
            ctx.report("rerouted", jnp.where((experts[..., None] != own[..., None, :]).all(-1), counts, 0).sum())
        one_hot = jax.nn.one_hot(experts, shape.experts)
        if self.layout.platform == "gpu":  # XLA would turn the sum below into a gather, on which JAX 0.12.1 can abort.
            weights = jnp.take_along_axis(scores, experts, -1, fill_value=0)
        else:
            weights = (one_hot * scores[..., None, :]).sum(-1)
        if shape.normalized:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        if ctx.key is not None:
            one_hot *= is_real[..., None]
            self._report(one_hot.sum(-2), scores, ctx)
            if self.settings.capacity_factor > 0:
                is_real &= self._within_capacity(one_hot, ctx)
        return Routes(jnp.where(is_real, experts, shape.experts), shape.scale * weights)

    def _choose(self, logits: Array, scores: Array) -> Array:
        shape = self.shape
        # If only the order matters, use the logits, which still differ after a sigmoid has rounded to 1.
        merit = logits if shape.group_votes == 1 and self.balancing_bias is None else scores
        if self.balancing_bias is not None:
            merit += self.balancing_bias[...]
        by_token = self.layout.spec(merit.shape[:2], ("batch", "length"))
        # Run per shard, or XLA would all-gather every token's scores for the top-k.
        return self.layout.per_shard(shape.best, by_token, by_token)(lax.stop_gradient(merit))

    def _report(self, one_hot: Array, scores: Array, ctx: Context) -> None:
        """Reports the loads, and the loss experts * sum(fraction of choices * mean probability), which is 1 if even."""
        counts = ctx.sequence_counts[..., None]  # A shared token counts once for each of its sequences.
        loads = (one_hot * counts).sum((0, 1))
        ctx.report("expert_load", loads)
        weight = self.settings.load_balance_loss_weight
        if not weight or self.table is not None:
            return
        if self.settings.load_balance_scope == "batch":
            shares = _as_fractions(loads) * counts
        elif ctx.prefixes:  # Each token uses the loads of its own sequences.
            einsum = partial(jnp.einsum, precision="highest")
            members = ctx.prefixes.members.astype(jnp.float32)
            shares = einsum("bsl,bse->ble", members, _as_fractions(einsum("bsl,ble->bse", members, one_hot)))
        else:
            by_document = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, len(ids) + 1))(one_hot, ctx.segments)
            shares = _as_fractions(jnp.take_along_axis(by_document, ctx.segments[..., None], 1))
        per_token = (shares * scores).sum(-1) / (scores.sum(-1) + 1e-20) * (ctx.segments > 0)
        ctx.report_loss("balance", weight * self.shape.experts * per_token.sum(), averaged=True)

    def _within_capacity(self, one_hot: Array, ctx: Context) -> Array:
        """Returns which choices are kept. In each row, an expert takes the first tokens up to its capacity."""
        batch, length, chosen, experts = one_hot.shape
        capacity = max(1, int(math.ceil(length * chosen / experts) * self.settings.capacity_factor))
        ranks = (jnp.cumsum(one_hot.reshape(batch, -1, experts), 1).reshape(one_hot.shape) * one_hot).sum(-1)
        ctx.report("expert_drops", (ranks > capacity).sum())
        return ranks <= capacity

    def after_step(self, stats: Reports) -> None:
        """Updates the balancing bias: bias += rate * sign(mean load - load)."""
        rate = self.settings.routed_bias_update_rate
        if self.balancing_bias is not None and rate:
            self.balancing_bias[...] += rate * jnp.sign(stats["expert_load"].mean() - stats["expert_load"])

    def summary(self, stats: Reports) -> Reports:
        """Returns the largest load over the mean, and the fractions of idle experts, drops and rerouted choices."""
        load = stats["expert_load"]
        total = jnp.maximum(stats["expert_load"].sum(), 1)
        shares: Reports = {name: stats[name] / total for name in ("expert_drops", "rerouted") if name in stats}
        return {"expert_load": load.max() * len(load) / total, "experts_idle": (load == 0).mean(), **shares}

    def cost(self) -> Cost:
        """Returns the FLOPs and saved activations per token."""
        return Cost(flops=2 * self.shape.width * self.shape.experts, saved_activations=4 * self.shape.experts)
