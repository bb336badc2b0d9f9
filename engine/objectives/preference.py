"""Learning from a chosen and a rejected answer: DPO (arXiv:2305.18290), ORPO (2403.07691) and SimPO (2405.14734)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid

from maxdeck.engine.config.post_training import DpoConfig
from maxdeck.engine.data.loader.batches import Batch, WithKnown, rows_and_known
from maxdeck.engine.layers.base import Context, Reports
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss, reference_of


def answer_logprobs(model: Decoder, sides: Batch, key: Array | None = None) -> tuple[Array, dict[str, Reports]]:
    """[rows, 2], and the layers' reports."""
    rows = Batch(*(x.reshape(-1, x.shape[-1]) for x in sides))
    hidden, _, reports = model(Context(rows.tokens, rows.positions, rows.segments, key))
    logprobs = model.head.token_logprobs(hidden, rows.targets, wanted=rows.weights > 0)
    return (logprobs * rows.weights).sum(-1).reshape(-1, 2), reports


@dataclass(frozen=True)
class Preference:
    config: DpoConfig

    def weights(self, batch: Batch | WithKnown) -> Terms:
        sides, _ = rows_and_known(batch)
        lengths = sides.weights.sum(-1)
        tokens = (sides.segments > 0).sum()
        return {"preference": (lengths[:, 0] > 0).sum(), "chosen": lengths[:, 0].sum(), "layer_loss": tokens}

    def loss(
        self, model: Decoder, frozen: Arrays, batch: Batch | WithKnown, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        sides, known = rows_and_known(batch)
        config = self.config
        lengths = sides.weights.sum(-1)
        (logprobs, reports) = answer_logprobs(model, sides, key)
        is_pair = lengths[:, 0] > 0
        means = logprobs / jnp.maximum(lengths, 1)
        others = layer_loss(reports) if key is not None else {}
        if config.dpo_algo == "orpo":
            rewards = config.orpo_lambda * means
            log_odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, -1e-7)))  # A certain answer has no finite odds.
            losses = -config.orpo_lambda * log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
            others |= {"chosen": -logprobs[:, 0].sum()}
        else:
            if config.dpo_algo == "simpo":
                rewards = config.beta * means
                wanted_lead = config.simpo_gamma
            else:
                known = answer_logprobs(reference_of(model, frozen), sides)[0] if known is None else known
                rewards = config.beta * (logprobs - known)
                wanted_lead = 0.0
            lead = rewards[:, 0] - rewards[:, 1] - wanted_lead
            doubt = config.dpo_label_smoothing
            losses = -(1 - doubt) * log_sigmoid(lead) - doubt * log_sigmoid(-lead)
        (chosen, rejected) = rewards.T
        pairs = is_pair.sum()
        logged = {"accuracy": chosen > rejected, "margin": chosen - rejected}
        logged |= {"chosen_reward": chosen, "rejected_reward": rejected}
        averaged = {name: ((x * is_pair).sum(), pairs) for name, x in logged.items()}
        stats = Stats((sides.segments > 0).sum(), {}, reports, averaged)
        return {"preference": (losses * is_pair).sum(), **others}, stats
