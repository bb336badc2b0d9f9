"""Policy gradients against a group's mean reward: GRPO (arXiv:2402.03300), and GSPO and GSPO-token (2507.18071)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from maxdeck.engine.config.post_training import RlConfig
from maxdeck.engine.data.loader.batches import Batch, WithKnown
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss, reference_of


class Sampled(NamedTuple):
    """What is known of a batch of completions."""

    logprobs: Any  # [rows, length]: the sampler's, at its temperature.
    advantages: Any  # [rows, length]
    logged: dict[str, Any]  # Each [rows, 2], which add up to a total and its count.
    routes: Any = None  # The sampler's experts, to replay: [rows, length, layers, chosen].


def _over_its_completion(x: Array, segments: Array) -> Array:
    """At each place, the sum."""
    sums = jax.vmap(partial(jax.ops.segment_sum, num_segments=x.shape[1] + 1))(x, segments)
    return jnp.take_along_axis(sums, segments, 1)


def _shares(rows: Batch) -> Array:
    """Each token's, of its completion."""
    return rows.weights / jnp.maximum(_over_its_completion(rows.weights, rows.segments), 1)


def clipped_losses(
    config: RlConfig, logprobs: Array, old: Array, advantages: Array, rows: Batch
) -> tuple[Array, Array]:
    """For each token, and whether the clip took its gradient away."""
    change = (logprobs - old) * rows.weights
    if config.loss_algo != "grpo":
        mean = _over_its_completion(change * _shares(rows), rows.segments)
        change = mean if config.loss_algo == "gspo" else stop_gradient(mean) + change - stop_gradient(change)
    low = 1 - config.grpo_epsilon
    high = 1 + (config.epsilon_high or config.grpo_epsilon)
    gains = jnp.exp(change) * advantages, jnp.clip(jnp.exp(change), low, high) * advantages
    is_clipped = gains[1] < gains[0]
    return -jnp.where(is_clipped, gains[1], gains[0]), is_clipped


@dataclass(frozen=True)
class Policy:
    config: RlConfig
    temperature: float

    def weights(self, batch: WithKnown) -> Terms:
        return {"policy": self._weights(batch.rows).sum(), "layer_loss": (batch.rows.segments > 0).sum()}

    def loss(
        self, model: Decoder, frozen: Arrays, batch: WithKnown, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        (rows, sampled) = batch
        config = self.config
        weights = batch.rows.weights

        def logprobs_of(model: Decoder, key: Array | None, routes: Array | None = None) -> tuple[Array, Any]:
            hidden, _, reports = model(Context(rows.tokens, rows.positions, rows.segments, key, routes=routes))
            return model.head.token_logprobs(hidden, rows.targets, weights > 0, self.temperature) * weights, reports

        logprobs, reports = logprobs_of(model, key, sampled.routes)
        # A single update is made by the weights that sampled, whatever the sampler's rounding says.
        old = stop_gradient(logprobs) if config.num_iterations == 1 else sampled.logprobs
        losses, is_clipped = clipped_losses(config, logprobs, old, sampled.advantages, rows)
        by_token = {"clip_fraction": is_clipped, "sampler_gap": jnp.abs(logprobs - sampled.logprobs)}
        if config.grpo_beta:
            lead = logprobs_of(reference_of(model, frozen), None)[0] - logprobs
            by_token["kl"] = jnp.expm1(lead) - lead
            losses += config.grpo_beta * by_token["kl"]
        averaged = {name: ((x * weights).sum(), weights.sum()) for name, x in by_token.items()}
        averaged |= {name: (x[:, 0].sum(), x[:, 1].sum()) for name, x in sampled.logged.items()}
        stats = Stats((rows.segments > 0).sum(), {}, reports, averaged)
        return {"policy": (losses * self._weights(rows)).sum(), **layer_loss(reports)}, stats

    def _weights(self, rows: Batch) -> Array:
        return rows.weights if self.config.loss_agg_mode == "token-mean" else _shares(rows)
