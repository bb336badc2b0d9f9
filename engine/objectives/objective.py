"""Defines the protocol that the training step needs from a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.layers.base import LOSS_PREFIX, MEAN_LOSS_PREFIX, Reports
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, arrays_of, bind

Terms = dict[str, Array]
# It sums `function(microbatch, its index)` over the microbatches of a batch.
SumOverBatch = Callable[[Callable[[Any, Array], Any], Any], Any]


class Stats(NamedTuple):
    """Holds the statistics of a microbatch as sums, which the step adds up over the whole batch."""

    tokens: Array  # The number of real tokens, without padding.
    per_token: Terms  # These are logged after division by `tokens`.
    layers: dict[str, Reports]  # The layers' reports, for their `after_step`.
    averaged: dict[str, tuple[Array, Array]] = {}  # Each is a sum and its count. These are logged in evaluation too.


class Objective(Protocol):
    """Defines a loss as named terms: loss = the total over the terms of sum / count.

    Counts are taken over the global batch before the first microbatch, so that no split of the batch changes the
    gradient. A row of zeros must count for nothing, because such rows pad a batch to fit the mesh.
    """

    def weights(self, batch: Any) -> Terms:
        """Returns each term's count, such as its number of target tokens."""

    def loss(self, model: Decoder, frozen: Any, batch: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Returns each term's sum. `frozen` holds a teacher's or reference's arrays. `key` is None in evaluation."""


@runtime_checkable
class NeedsWholeBatch(Protocol):
    """Marks an objective in which each example's loss depends on a statistic of the whole batch."""

    def for_batch(self, model: Decoder, frozen: Any, batch: Any, summed: SumOverBatch) -> Objective:
        """Returns the objective with that statistic. It runs before the first microbatch, and has no gradient."""


def layer_loss(reports: dict[str, Reports]) -> Terms:
    """Returns the term for the layers' auxiliary losses, or {} if there are none. Its count is the real tokens."""
    found: dict[str, list[Array]] = {}
    for name, totals in (report for layers in reports.values() for report in layers.items()):
        if name.startswith((LOSS_PREFIX, MEAN_LOSS_PREFIX)):
            found.setdefault(name, []).append(totals.ravel())
    each = [(jnp.sum if name.startswith(LOSS_PREFIX) else jnp.mean)(jnp.concatenate(x)) for name, x in found.items()]
    return {"layer_loss": jnp.stack(each).sum()} if each else {}


def reference_of(model: Decoder, frozen: Arrays) -> Decoder:
    """Returns the reference model. `frozen` holds the initial values of the arrays that training changes."""
    return bind(model, arrays_of(model) | frozen)
