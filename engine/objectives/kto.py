"""Defines KTO (arXiv:2402.01306), which learns from single answers that are each desirable or undesirable.

loss = desirable_weight * sigmoid(beta * (KL - log-ratio)) for a desirable answer
loss = undesirable_weight * sigmoid(beta * (log-ratio - KL)) for an undesirable one

The log-ratio is log p - log p_reference. KL is the batch's mean log-ratio of mismatched answers, each of which follows
another row's prompt. It is at least 0, and has no gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.objectives.examples import Examples
from maxdeck.engine.objectives.objective import Stats, SumOverBatch, Terms, layer_loss, reference_of

if TYPE_CHECKING:
    from maxdeck.engine.jobs.kinds.kto import KtoConfig


class KtoExtras(NamedTuple):
    """Accompanies the rows of the labelled answers."""

    own: Any  # Their extras, whose values say which are desirable.
    mismatched: Any  # A batch of its own.


def kto_batch(batch: Batch, pack: Callable[[Any], Any] | None) -> BatchWithExtras:
    """Splits the loader's sides (desirable, undesirable, mismatched), of which one of the first two is empty."""
    is_desirable = batch.weights[:, 0].any(-1)
    labelled = Batch(*(np.where(is_desirable[:, None], x[:, 0], x[:, 1])[:, None] for x in batch))
    parts = BatchWithExtras(labelled, is_desirable), Batch(*(x[:, 2:] for x in batch))
    (rows, own), mismatched = map(pack, parts) if pack else parts
    return BatchWithExtras(rows, KtoExtras(own, mismatched))


def _answers(batch: BatchWithExtras) -> Examples:
    return Examples.of(BatchWithExtras(batch.rows, batch.extras.own), 1)


def _log_ratios(answers: Examples, model: Decoder, frozen: Arrays, key: Array | None) -> tuple[Array, Any]:
    logprobs, reports = answers.logprobs(model, key)
    with jax.named_scope("reference"):
        reference_logprobs, _ = answers.logprobs(reference_of(model, frozen))
    return (logprobs - reference_logprobs)[:, 0], reports


@dataclass(frozen=True)
class KtoLoss:
    """Computes KTO's loss on the batches that `kto_batch` makes."""

    config: "KtoConfig"
    kl: Array | float = 0.0

    def for_batch(self, model: Decoder, frozen: Arrays, batch: BatchWithExtras, summed: SumOverBatch) -> "KtoLoss":
        """Returns the loss with the KL estimate of the whole batch."""

        def total_and_count(part: Any, _: Array) -> tuple[Array, Array]:
            answers = Examples.of(part, 1)
            return _log_ratios(answers, model, frozen, None)[0].sum(), (answers.lengths > 0).sum()

        total, count = summed(total_and_count, batch.extras.mismatched)
        return replace(self, kl=jnp.maximum(total / jnp.maximum(count, 1), 0))

    def weights(self, batch: BatchWithExtras) -> Terms:
        """Returns each term's count: the answers, and all real tokens."""
        answers = _answers(batch)
        return {"kto": (answers.lengths > 0).sum(), "layer_loss": answers.tokens}

    def loss(
        self, model: Decoder, frozen: Arrays, batch: BatchWithExtras, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        """Returns each term's sum. `frozen` holds the reference model's arrays."""
        config = self.config
        answers = _answers(batch)
        log_ratios, reports = _log_ratios(answers, model, frozen, key)
        exists = answers.lengths[:, 0] > 0
        is_desirable = exists & answers.values
        is_undesirable = exists & ~answers.values
        lead = config.kto_beta * (log_ratios - self.kl)
        losses = config.kto_desirable_weight * is_desirable * jax.nn.sigmoid(-lead)
        losses += config.kto_undesirable_weight * is_undesirable * jax.nn.sigmoid(lead)
        rewards = config.kto_beta * log_ratios
        logged = {
            "desirable_reward": (rewards, is_desirable),
            "undesirable_reward": (rewards, is_undesirable),
            "kl": (self.kl, exists),
        }
        averaged = {name: ((values * among).sum(), among.sum()) for name, (values, among) in logged.items()}
        terms = {"kto": losses.sum(), **(layer_loss(reports) if key is not None else {})}
        return terms, Stats(answers.tokens, {}, reports, averaged)
