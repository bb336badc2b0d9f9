"""Defines the policy-gradient loss of GRPO (arXiv:2402.03300) and its variants.

loss = -min(ratio * advantage, clip(ratio, 1 - epsilon, 1 + epsilon_high) * advantage) + beta * KL

The importance ratio is p / p_old for each token in GRPO, Dr. GRPO (arXiv:2503.20783) and DAPO (arXiv:2503.14476). It
is the geometric mean of those over the completion in GSPO (arXiv:2507.18071), and their product in RLOO
(arXiv:2402.14740).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.multimodal.towers import Media
from maxdeck.engine.layers.prefixes import Prefixes
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss, reference_of

if TYPE_CHECKING:
    from maxdeck.engine.rl.config import RlConfig

_LARGEST_LOG_RATIO = 20.0  # A product over a long completion could overflow.


class Sampled(NamedTuple):
    """Holds the sampler's results and the advantages for a batch of completions."""

    logprobs: Any  # [rows, length]: the sampler's, at its temperature.
    advantages: Any  # [rows, length]
    logged: dict[str, Any]  # Each is [rows, 2]. Its columns sum to a metric's total and its count.
    routes: Any = None  # The sampler's experts, to replay: [rows, length, layers, chosen].
    prefixes: Prefixes | None = None
    media: Media | None = None

    def context(self, rows: Batch) -> Context:
        """Returns the model's inputs for the completions, without routes, media or a random key."""
        return Context(rows.tokens, rows.positions, rows.segments, prefixes=self.prefixes)

    def averaged(self) -> dict[str, tuple[Array, Array]]:
        """Returns the total and the count of each logged metric."""
        return {name: (x[:, 0].sum(), x[:, 1].sum()) for name, x in self.logged.items()}


def _completion_sums(x: Array, segments: Array) -> Array:
    """Returns, at each position, the sum of `x` over that position's completion."""
    sums = jax.vmap(partial(jax.ops.segment_sum, num_segments=x.shape[1] + 1))(x, segments)
    return jnp.take_along_axis(sums, segments, 1)


def _sequence_mean_weights(rows: Batch) -> Array:
    """Returns each token's weight in a mean over its completion."""
    return rows.weights / jnp.maximum(_completion_sums(rows.weights, rows.segments), 1)


def clipped_losses(
    config: "RlConfig", logprobs: Array, old: Array, advantages: Array, rows: Batch
) -> tuple[Array, Array]:
    """Returns each token's clipped surrogate loss, and whether clipping removed its gradient."""
    log_ratio = (logprobs - old) * rows.weights
    if config.loss_algo == "rloo":
        log_ratio = jnp.minimum(_completion_sums(log_ratio, rows.segments), _LARGEST_LOG_RATIO)
    elif config.loss_algo in ("gspo", "gspo-token"):
        mean = _completion_sums(log_ratio * _sequence_mean_weights(rows), rows.segments)
        log_ratio = mean if config.loss_algo == "gspo" else stop_gradient(mean) + log_ratio - stop_gradient(log_ratio)
    low = 1 - config.grpo_epsilon
    high = 1 + (config.variant.epsilon_high or config.grpo_epsilon)
    unclipped = jnp.exp(log_ratio) * advantages
    clipped = jnp.clip(jnp.exp(log_ratio), low, high) * advantages
    is_clipped = clipped < unclipped
    return -jnp.where(is_clipped, clipped, unclipped), is_clipped


def sampler_weights(config: "RlConfig", old: Array, sampled: Array, rows: Batch) -> Array:
    """Returns each token's importance weight for having been drawn by the sampler, and not by the trainer's policy."""
    level, _, beyond_cap = config.sampler_correction.partition("_")
    log_ratio = (old - sampled) * rows.weights
    ratio = jnp.exp(_completion_sums(log_ratio, rows.segments) if level == "sequence" else log_ratio)
    cap = config.sampler_correction_cap
    return jnp.where(ratio > cap, cap if beyond_cap == "truncate" else 0, ratio)


class TokenScores(NamedTuple):
    """Holds the results of the model for each token [rows, length]. They are 0 for tokens that are not learned."""

    logprobs: Array
    entropies: Array
    reference_logprobs: Array | None


@dataclass(frozen=True)
class Policy:
    """Computes the policy loss on completions of up to `longest` tokens, which were sampled at `temperature`."""

    config: "RlConfig"
    temperature: float
    longest: int

    def weights(self, batch: BatchWithExtras) -> Terms:
        """Returns each term's count: tokens or completions for the policy, as `loss_agg_mode` says."""
        rows, sampled = batch
        tokens = rows.weights.sum()
        is_by_token = self.config.variant.loss_agg_mode == "token-mean"
        policy = tokens if is_by_token else rows.segments.max(1).sum()
        return {"policy": policy, "entropy": tokens, "layer_loss": sampled.context(rows).sequence_counts.sum()}

    def loss(
        self, model: Decoder, frozen: Arrays, batch: BatchWithExtras, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        """Returns each term's sum. `frozen` holds the reference model's arrays, for the KL penalty."""
        rows, sampled = batch
        is_learned = rows.weights > 0
        ctx = sampled.context(rows)
        hidden, _, reports = model(model.with_media(replace(ctx, key=key, routes=sampled.routes), sampled.media))
        logprobs, entropies = model.head.logprobs_and_entropies(hidden, rows.targets, is_learned, self.temperature)
        reference_logprobs = None
        if self.config.grpo_beta:
            with jax.named_scope("reference"):
                reference = reference_of(model, frozen)
                hidden = reference(reference.with_media(ctx, sampled.media)).hidden
                reference_logprobs = reference.head.token_logprobs(hidden, rows.targets, is_learned, self.temperature)
        scores = jax.tree.map(lambda x: x * rows.weights, TokenScores(logprobs, entropies, reference_logprobs))
        terms, by_token = self.terms(scores, rows, sampled)
        averaged = {name: ((x * rows.weights).sum(), rows.weights.sum()) for name, x in by_token.items()}
        averaged |= sampled.averaged()
        return terms | layer_loss(reports), Stats((rows.segments > 0).sum(), {}, reports, averaged)

    def terms(self, scores: TokenScores, rows: Batch, sampled: Sampled) -> tuple[Terms, dict[str, Array]]:
        """Returns the sums of the policy's terms, and each token's metrics."""
        config = self.config
        logprobs = scores.logprobs
        # On policy, the old policy is the current one. Otherwise it is the sampler's, and the ratio includes their gap.
        is_on_policy = config.num_iterations == 1 and not config.off_policy_steps
        old = stop_gradient(logprobs) if is_on_policy or config.sampler_correction != "none" else sampled.logprobs
        losses, is_clipped = clipped_losses(config, logprobs, old, sampled.advantages, rows)
        if config.sampler_correction != "none":
            losses *= sampler_weights(config, old, sampled.logprobs, rows)
        by_token = {"clip_fraction": is_clipped, "sampler_gap": jnp.abs(logprobs - sampled.logprobs)}
        by_token["entropy"] = scores.entropies
        if scores.reference_logprobs is not None:
            reference_log_ratio = scores.reference_logprobs - logprobs
            by_token["kl"] = jnp.expm1(reference_log_ratio) - reference_log_ratio  # Schulman's k3 estimator.
            losses += config.grpo_beta * by_token["kl"]
        terms = {"policy": (losses * self._token_weights(rows)).sum()}
        if config.entropy_coef:
            terms["entropy"] = -config.entropy_coef * scores.entropies.sum()
        return terms, by_token

    def _token_weights(self, rows: Batch) -> Array:
        mode = self.config.variant.loss_agg_mode
        if mode == "token-mean":
            return rows.weights
        return rows.weights / self.longest if mode == "sequence-mean-token-scale" else _sequence_mean_weights(rows)
