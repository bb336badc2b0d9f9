"""Next-token cross-entropy, with z-loss, the tokens after the next, and whatever losses the layers report."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.data.loader.batches import Batch, WithKnown, rows_and_known
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss


@dataclass(frozen=True)
class NextToken:
    z_loss: float = 0.0
    further_tokens: int = 0  # As many as the model has predictors.
    further_weight: float = 0.1  # Of their mean loss.
    is_masked: bool = False  # Many targets have no weight.

    def weights(self, given: Batch | WithKnown) -> Terms:
        batch, _ = rows_and_known(given)
        further = {f"further_{depth}": _ahead(batch, depth + 1).weights.sum() for depth in range(self.further_tokens)}
        return {"next_token": batch.weights.sum(), "layer_loss": (batch.segments > 0).sum(), **further}

    def loss(self, model: Decoder, frozen: Any, given: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        batch, media = rows_and_known(given)
        hidden, _, reports = model(model.with_media(Context(batch.tokens, batch.positions, batch.segments, key), media))
        tokens = (batch.segments > 0).sum()
        if key is None:  # Held-out loss is plain cross-entropy, comparable between runs.
            logprobs = model.head.token_logprobs(hidden, batch.targets)
            return {"next_token": -(logprobs * batch.weights).sum()}, Stats(tokens, {}, {})
        total, parts = model.head.weighted_loss(hidden, batch.targets, batch.weights, self.z_loss, self.is_masked)
        further = {}
        for depth in range(self.further_tokens):
            ahead = _ahead(batch, depth + 1)
            ctx = Context(ahead.tokens, ahead.positions, ahead.segments, jax.random.fold_in(key, depth))
            hidden, _, more = model.predict_further(depth, hidden, ctx)
            summed, _ = model.head.weighted_loss(hidden, ahead.targets, ahead.weights, is_masked=self.is_masked)
            further[f"further_{depth}"] = summed * self.further_weight / self.further_tokens
            reports = reports | more
        extra = layer_loss(reports)
        logged = extra | ({"z_loss": parts.z_loss} if self.z_loss else {})
        logged |= {"mtp_loss": jnp.stack([*further.values()]).sum()} if further else {}
        return {"next_token": total, **extra, **further}, Stats(tokens, logged, reports)


def _ahead(batch: Batch, distance: int) -> Batch:
    """Each place takes the token and the target from `distance` later, or counts for nothing past its document."""

    def later(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, distance)))[:, distance:]

    weights = later(batch.weights) * (later(batch.segments) == batch.segments)
    return batch._replace(tokens=later(batch.tokens), targets=later(batch.targets), weights=weights)
