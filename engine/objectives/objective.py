"""What the loop needs from a loss."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.layers.base import LOSS_PREFIX, MEAN_LOSS_PREFIX, Reports
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, arrays_of, bind

Terms = dict[str, Array]


class Stats(NamedTuple):
    """Sums over a microbatch. They are added up over the whole batch."""

    tokens: Array  # Real tokens, without padding.
    per_token: Terms  # Logged after division by `tokens`.
    layers: dict[str, Reports]  # For the layers' `after_step`.
    averaged: dict[str, tuple[Array, Array]] = {}  # Each a sum and its count. These are logged in evaluation too.


class Objective(Protocol):
    """The loss is the total, over its terms, of sum / count.

    Counts are taken over the global batch before the first microbatch, so that no split changes the gradient.
    A row of zeros must count for nothing: such rows pad a batch to fit the mesh.
    """

    def weights(self, batch: Any) -> Terms:
        """Each term's count."""

    def loss(self, model: Decoder, frozen: Any, batch: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Each term's sum. `frozen` is a teacher or reference, and `key` is None in evaluation."""


def layer_loss(reports: dict[str, Reports]) -> Terms:
    """The term for the losses that layers report, if any do. Its count is the real tokens."""
    found: dict[str, list[Array]] = {}
    for name, totals in (report for layers in reports.values() for report in layers.items()):
        if name.startswith((LOSS_PREFIX, MEAN_LOSS_PREFIX)):
            found.setdefault(name, []).append(totals.ravel())
    each = [(jnp.sum if name.startswith(LOSS_PREFIX) else jnp.mean)(jnp.concatenate(x)) for name, x in found.items()]
    return {"layer_loss": jnp.stack(each).sum()} if each else {}


def reference_of(model: Decoder, frozen: Arrays) -> Decoder:
    """The model as it began. `frozen` has the starting values of whatever training changes."""
    return bind(model, arrays_of(model) | frozen)
