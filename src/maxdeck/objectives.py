"""Exports the parts from which a custom loss is built. See docs/python.md."""

from maxdeck.engine.data.loader.batches import Batch, rows_and_known
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.objectives.objective import Objective, Stats, Terms, layer_loss, reference_of
from maxdeck.engine.objectives.token_loss import TokenLoss

__all__ = [
    "Batch", "Context", "Decoder", "NextToken", "Objective", "Stats", "Terms", "TokenLoss",
    "layer_loss", "reference_of", "rows_and_known",
]  # fmt: skip
