"""Defines the objectives on preference pairs: DPO and its relatives, and the loss of a reward model.

DPO (arXiv:2305.18290), with log-ratio = log p - log p_reference:
    loss = -log sigmoid(beta * (chosen log-ratio - rejected log-ratio))
IPO (arXiv:2310.12036):
    loss = (chosen mean log-ratio - rejected mean log-ratio - 1 / (2 * beta))^2
SimPO (arXiv:2405.14734):
    loss = -log sigmoid(beta * (chosen mean log p - rejected mean log p) - gamma)
ORPO (arXiv:2403.07691):
    loss = cross-entropy of the chosen answer - lambda * log sigmoid(chosen log-odds - rejected log-odds)
A reward model (Bradley-Terry):
    loss = -log sigmoid(chosen score - rejected score) + centering * (chosen score + rejected score)^2
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.layers.base import Reports
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.objectives.examples import Examples
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss, reference_of

if TYPE_CHECKING:
    from maxdeck.engine.jobs.kinds.dpo import DpoConfig


@dataclass(frozen=True)
class Preference:
    """Computes a preference loss on pairs, whose first side is the chosen answer."""

    config: "DpoConfig"

    def weights(self, batch: Batch | BatchWithExtras) -> Terms:
        """Returns each term's count."""
        return _counts(Examples.of(batch, 2))

    def loss(
        self, model: Decoder, frozen: Arrays, batch: Batch | BatchWithExtras, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        """Returns each term's sum. The reference model runs unless the batch has its cached log-probabilities."""
        config = self.config
        pairs = Examples.of(batch, 2)
        logprobs, reports = pairs.logprobs(model, key)
        reference_logprobs = pairs.values
        if config.needs_reference and reference_logprobs is None:
            with jax.named_scope("reference"):
                reference_logprobs, _ = pairs.logprobs(reference_of(model, frozen))
        losses, rewards = self._losses_and_rewards(logprobs, reference_logprobs, jnp.maximum(pairs.lengths, 1))
        terms, stats = _summed(pairs, losses, rewards, reports, is_training=key is not None)
        if sft_weight := 1.0 if config.dpo_algo == "orpo" else config.dpo_sft_weight:
            terms["chosen"] = -sft_weight * logprobs[:, 0].sum()
        return terms, stats

    def _losses_and_rewards(self, logprobs: Array, reference_logprobs: Array, lengths: Array) -> tuple[Array, Array]:
        """Returns each pair's loss, without any SFT term, and each answer's implicit reward."""
        config = self.config
        means = logprobs / lengths
        if config.dpo_algo == "orpo":
            log_odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, -1e-7)))  # A probability of 1 has infinite odds.
            return -config.orpo_lambda * log_sigmoid(_lead(log_odds)), config.orpo_lambda * means
        if config.dpo_algo == "simpo":
            rewards = config.beta * means
            return self._sigmoid_losses(_lead(rewards) - config.simpo_gamma), rewards
        log_ratios = logprobs - reference_logprobs
        rewards = config.beta * log_ratios
        if config.dpo_algo == "ipo":
            return jnp.square(_lead(log_ratios / lengths) - 1 / (2 * config.beta)), rewards
        return self._sigmoid_losses(_lead(rewards)), rewards

    def _sigmoid_losses(self, margins: Array) -> Array:
        smoothing = self.config.dpo_label_smoothing
        return -(1 - smoothing) * log_sigmoid(margins) - smoothing * log_sigmoid(-margins)


@dataclass(frozen=True)
class BradleyTerry:
    """Computes a reward model's loss on pairs. Each side has one loss token, at which its score is read."""

    centering: float

    def weights(self, batch: Batch | BatchWithExtras) -> Terms:
        """Returns each term's count."""
        return _counts(Examples.of(batch, 2))

    def loss(
        self, model: Decoder, frozen: Arrays, batch: Batch | BatchWithExtras, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        """Returns each term's sum."""
        pairs = Examples.of(batch, 2)
        hidden, _, reports = pairs.forward(model, key)
        scores = pairs.sums(model.scores(hidden))
        losses = -log_sigmoid(_lead(scores)) + self.centering * jnp.square(scores.sum(1))
        return _summed(pairs, losses, scores, reports, is_training=key is not None)


def _lead(values: Array) -> Array:
    """Returns each pair's value for the chosen answer, less that for the rejected one."""
    return values[:, 0] - values[:, 1]


def _counts(pairs: Examples) -> Terms:
    """Returns the numbers of the pairs, of the chosen answers' tokens, and of all sequences' tokens."""
    chosen = pairs.lengths[:, 0]
    return {"preference": (chosen > 0).sum(), "chosen": chosen.sum(), "layer_loss": pairs.context.sequence_counts.sum()}


def _summed(
    pairs: Examples, losses: Array, rewards: Array, reports: dict[str, Reports], *, is_training: bool
) -> tuple[Terms, Stats]:
    """Sums the losses and the metrics over the pairs, without the empty places."""
    is_pair = pairs.lengths[:, 0] > 0
    chosen, rejected = rewards.T
    logged = {"accuracy": chosen > rejected, "margin": chosen - rejected}
    logged |= {"chosen_reward": chosen, "rejected_reward": rejected}
    averaged = {name: ((x * is_pair).sum(), is_pair.sum()) for name, x in logged.items()}
    terms = {"preference": (losses * is_pair).sum(), **(layer_loss(reports) if is_training else {})}
    return terms, Stats(pairs.tokens, {}, reports, averaged)
