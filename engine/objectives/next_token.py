"""Defines next-token cross-entropy, with z-loss, multi-token prediction (MTP) and the layers' auxiliary losses."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras, rows_and_known
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss


@dataclass(frozen=True)
class NextToken:
    """Computes the language-modelling loss: -log p(target) + z_loss * log(Z)^2, plus the MTP and auxiliary losses."""

    z_loss: float = 0.0
    further_tokens: int = 0  # The MTP depth, which must equal the model's number of MTP layers.
    further_weight: float = 0.1  # The weight of the MTP layers' mean loss.
    is_masked: bool = False  # Many targets have no weight, as in SFT, so their logits are skipped.

    def weights(self, given: Batch | BatchWithExtras) -> Terms:
        """Returns each term's count over the batch."""
        batch, _ = rows_and_known(given)
        mtp_terms = {
            f"further_{depth}": _shifted(batch, depth + 1).weights.sum() for depth in range(self.further_tokens)
        }
        return {"next_token": batch.weights.sum(), "layer_loss": (batch.segments > 0).sum(), **mtp_terms}

    def loss(self, model: Decoder, frozen: Any, given: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Returns each term's sum over the batch, and the statistics to log."""
        batch, media = rows_and_known(given)
        hidden, _, reports = model(model.with_media(Context(batch.tokens, batch.positions, batch.segments, key), media))
        tokens = (batch.segments > 0).sum()
        if key is None:  # Evaluation uses plain cross-entropy, which is comparable between runs.
            wanted = batch.weights > 0 if self.is_masked else None
            logprobs, hits = model.head.logprobs_and_hits(hidden, batch.targets, wanted)
            accuracy = {"token_accuracy": ((hits * batch.weights).sum(), batch.weights.sum())}
            return {"next_token": -(logprobs * batch.weights).sum()}, Stats(tokens, {}, {}, accuracy)
        total, parts = model.head.weighted_loss(hidden, batch.targets, batch.weights, self.z_loss, self.is_masked)
        mtp_terms = {}
        for depth in range(self.further_tokens):
            shifted = _shifted(batch, depth + 1)
            ctx = Context(shifted.tokens, shifted.positions, shifted.segments, jax.random.fold_in(key, depth))
            hidden, _, mtp_reports = model.predict_further(depth, hidden, ctx)
            summed, _ = model.head.weighted_loss(hidden, shifted.targets, shifted.weights, is_masked=self.is_masked)
            mtp_terms[f"further_{depth}"] = summed * self.further_weight / self.further_tokens
            reports = reports | mtp_reports
        extra = layer_loss(reports)
        logged = extra | ({"z_loss": parts.z_loss} if self.z_loss else {})
        if mtp_terms:
            logged["mtp_loss"] = jnp.stack([*mtp_terms.values()]).sum()
        accuracy = {"token_accuracy": (parts.correct, batch.weights.sum())}
        return {"next_token": total, **extra, **mtp_terms}, Stats(tokens, logged, reports, accuracy)


def _shifted(batch: Batch, distance: int) -> Batch:
    """Shifts the tokens and targets left by `distance`. A position that passes its document's end has no weight."""

    def later(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, distance)))[:, distance:]

    weights = later(batch.weights) * (later(batch.segments) == batch.segments)
    return batch._replace(tokens=later(batch.tokens), targets=later(batch.targets), weights=weights)
