"""Expert parallelism's all-to-all: each shard sends every other a run of rows, whose length only the data knows.

Nothing is dropped, so a receiver keeps room for the longest run that each sender could have.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from maxdeck.engine.plan.sharding import MeshAxes


class Transfer(NamedTuple):
    """Each is [shards], in the order of `lax.ragged_all_to_all`'s arguments."""

    starts: Array  # Of the run for each shard, here.
    counts: Array
    arrivals: Array  # Where each run starts once it is there.
    received_counts: Array


def there_and_back(counts: Array, room: int, axes: MeshAxes) -> tuple[Transfer, Transfer]:
    """For rows that are sorted by their destination. The run from shard n arrives at n x `room`."""
    starts = jnp.cumsum(counts) - counts
    places = room * jnp.arange(len(counts))
    their_starts, their_counts = _swapped(jnp.stack([starts, counts], 1), axes).T
    mine = jnp.full_like(counts, room * lax.axis_index(axes))
    return Transfer(starts, counts, mine, their_counts), Transfer(places, their_counts, their_starts, counts)


def _swapped(x: Array, axes: MeshAxes) -> Array:
    return lax.all_to_all(x, axes, 0, 0, tiled=True)


def padded_exchange(rows: Array, transfer: Transfer, length: int, room: int, axes: MeshAxes) -> Array:
    """`length` rows, with zeros where none arrives. It sends every run padded to `room`, and runs on any platform."""

    def places(starts: Array, counts: Array, outside: int) -> Array:
        return jnp.where(jnp.arange(room) < counts[:, None], starts[:, None] + jnp.arange(room), outside)

    sent = rows.at[places(transfer.starts, transfer.counts, len(rows))].get(mode="fill", fill_value=0)
    arrivals = places(_swapped(transfer.arrivals, axes), transfer.received_counts, length)
    return jnp.zeros((length, *rows.shape[1:]), rows.dtype).at[arrivals].add(_swapped(sent, axes), mode="drop")


def ragged_exchange(rows: Array, transfer: Transfer, length: int, room: int, axes: MeshAxes) -> Array:
    """The same, sending no padding. XLA has it for TPUs and GPUs."""
    return lax.ragged_all_to_all(rows, jnp.zeros((length, *rows.shape[1:]), rows.dtype), *transfer, axis_name=axes)
