"""Describes rows in which several sequences share a prefix, such as their prompt, whose tokens are stored once.

A row might hold `prompt, first answer, second answer`. The first two are segment 1. Segment 2 is the second answer
alone, with positions that continue from the prompt. Layers that treat each token separately need to know nothing of
this. A layer that mixes tokens either masks by `members`, or expands its inputs to whole sequences.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Prefixes(NamedTuple):
    """Says which tokens of its row make up each sequence. Indices count from 1, so that a row of zeros is empty."""

    members: Any  # [batch, segment id, length]: whether a token belongs to that segment's sequence.
    # These two are None if attention masks by `members`, and no layer expands.
    sources: Any = None  # [batch, expanded rows, sequence length]: each expanded token's index in the row.
    places: Any = None  # [batch, length]: each token's index in its row's expanded rows, laid end to end.

    def expanded(self, x: Array) -> Array:
        """Turns x [batch, length, ...] into ordinary packed rows, [batch * expanded rows, sequence length, ...]."""
        return jax.lax.collapse(_gathered(x, self.sources), 0, 2)

    def collapsed(self, x: Array) -> Array:
        """Reverses `expanded`, by keeping one copy of each shared token."""
        return _gathered(x.reshape(len(self.places), -1, *x.shape[2:]), self.places)


def _gathered(x: Array, indices: Array) -> Array:
    beyond_the_row = x.shape[1]
    from_zero = jnp.where(indices > 0, indices - 1, beyond_the_row)
    return jax.vmap(lambda row, wanted: row.at[wanted].get(mode="fill", fill_value=0))(x, from_zero)
