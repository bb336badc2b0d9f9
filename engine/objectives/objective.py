"""What the loop needs from a loss."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from maxdeck.engine.layers.base import Reports
from maxdeck.engine.layers.decoder import Decoder

Terms = dict[str, Array]


class Stats(NamedTuple):
    """Sums over a microbatch. They are added up over the whole batch."""

    tokens: Array  # Real tokens, without padding.
    per_token: Terms  # Logged after division by `tokens`.
    layers: dict[str, Reports]  # For the layers' `after_step`.


class Objective(Protocol):
    """The loss is the total, over its terms, of sum / count.

    Counts are taken over the global batch before the first microbatch, so that no split changes the gradient.
    A row of zeros must count for nothing: such rows pad a batch to fit the mesh.
    """

    def weights(self, batch: Any) -> Terms:
        """Each term's count."""

    def loss(self, model: Decoder, frozen: Any, batch: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Each term's sum. `frozen` is a teacher or reference, and `key` is None in evaluation."""
