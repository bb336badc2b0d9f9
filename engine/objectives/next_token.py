"""Next-token cross-entropy, with z-loss and whatever losses the layers report."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.data.batches import Batch
from maxdeck.engine.layers.base import LOSS_PREFIX, Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.objectives.objective import Stats, Terms


@dataclass(frozen=True)
class NextToken:
    z_loss: float = 0.0

    def weights(self, batch: Batch) -> Terms:
        return {"next_token": batch.weights.sum(), "layer_loss": (batch.segments > 0).sum()}

    def loss(self, model: Decoder, frozen: Any, batch: Batch, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        hidden, _, reports = model(Context(batch.tokens, batch.positions, batch.segments, key))
        tokens = (batch.segments > 0).sum()
        if key is None:  # Held-out loss is plain cross-entropy, comparable between runs.
            logprobs = model.head.token_logprobs(hidden, batch.targets)
            return {"next_token": -(logprobs * batch.weights).sum()}, Stats(tokens, {}, {})
        total, parts = model.head.weighted_loss(hidden, batch.targets, batch.weights, self.z_loss)
        reported = [x.sum() for layer in reports.values() for name, x in layer.items() if name.startswith(LOSS_PREFIX)]
        extra = {"layer_loss": jnp.stack(reported).sum()} if reported else {}
        logged = extra | ({"z_loss": parts.z_loss} if self.z_loss else {})
        return {"next_token": total, **extra}, Stats(tokens, logged, reports)
