"""One shard's tokens to their experts and back: across the mesh if the experts are dealt out, then sorted by expert."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.mesh_checks import require_even
from maxdeck.engine.plan.sharding import MeshAxes
from maxdeck.kernels.grouped_matmul import GroupedKernel, Plan, make_plan, moved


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


@dataclass(frozen=True)
class Dispatch:
    """What lies between `sort` and `put_back` has a leading axis of 1, along which the shards join."""

    platform: str
    kernel: GroupedKernel
    axes: MeshAxes
    shards: int
    own_experts: int

    @staticmethod
    def on(layout: Layout, experts: int, kernel: GroupedKernel) -> "Dispatch":
        axes = layout.plan.in_use["expert"]
        shards = layout.ways("expert")
        require_even(layout.plan, axes, experts, "experts")
        return Dispatch(layout.platform, kernel, axes, shards, experts // shards)

    def sort(self, copies: Array, experts: Array) -> tuple[Array, Plan, Any]:
        """`copies` [batch, length, chosen, embed] has a row for each of `experts`. The last result is the way back."""
        rows = copies.reshape(experts.size, -1)
        groups = experts.ravel()
        way_back = None
        if self.axes:
            outward = make_plan(groups // self.own_experts, self.shards, 1)
            room = self._room(experts)
            there, back = there_and_back(outward.sizes[:-1], room, self.axes)
            transfer = (there, self.shards * room, room, self.axes)
            way_back = (back, outward.destinations, outward.sources)
            rows = self._exchange(moved(rows, outward.sources, outward.destinations), *transfer)
            from_one = padded_exchange(groups[outward.sources] % self.own_experts + 1, *transfer)
            groups = jnp.where(from_one > 0, from_one - 1, self.own_experts)
        plan = self.kernel.plan(groups, self.own_experts, experts.size)
        return jax.tree.map(lambda x: x[None], (moved(rows, plan.sources, plan.destinations), plan, way_back))

    def put_back(self, rows: Array, plan: Plan, way_back: Any, experts: Array) -> Array:
        rows = moved(rows[0], plan.destinations[0], plan.sources[0])
        if self.axes:
            back, places, sources = jax.tree.map(lambda x: x[0], way_back)
            rows = moved(self._exchange(rows, back, experts.size, self._room(experts), self.axes), places, sources)
        return rows.reshape(*experts.shape, -1)

    def _room(self, experts: Array) -> int:
        """The most rows that one shard can send another: a token picks an expert only once."""
        return experts[..., : self.own_experts].size

    @property
    def _exchange(self) -> Callable[..., Array]:
        return padded_exchange if self.platform == "cpu" else ragged_exchange
