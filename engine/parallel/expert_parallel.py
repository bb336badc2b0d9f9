"""Dispatches one shard's tokens to their experts, and brings the results back.

With expert parallelism, the tokens first cross the mesh in an all-to-all. They are then sorted by expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.mesh_checks import require_even
from maxdeck.engine.plan.sharding import MeshAxes
from maxdeck.kernels.grouped_matmul import GroupedKernel, SortPlan, make_plan, permute_rows


class Transfer(NamedTuple):
    """Describes a ragged all-to-all. Each array is [shards], in the order of `lax.ragged_all_to_all`'s arguments."""

    starts: Array  # Where the rows for each shard start in this shard's input.
    counts: Array
    arrivals: Array  # Where those rows start in the receiving shard's output.
    received_counts: Array


def plan_transfers(counts: Array, capacity: int, axes: MeshAxes) -> tuple[Transfer, Transfer]:
    """Returns the outward and the return transfer, for rows that are sorted by destination shard.

    The rows from shard n arrive at index n * `capacity`.
    """
    starts = jnp.cumsum(counts) - counts
    indices = capacity * jnp.arange(len(counts))
    their_starts, their_counts = _all_to_all(jnp.stack([starts, counts], 1), axes).T
    mine = jnp.full_like(counts, capacity * lax.axis_index(axes))
    return Transfer(starts, counts, mine, their_counts), Transfer(indices, their_counts, their_starts, counts)


def _all_to_all(x: Array, axes: MeshAxes) -> Array:
    return lax.all_to_all(x, axes, 0, 0, tiled=True)


def padded_exchange(rows: Array, transfer: Transfer, length: int, capacity: int, axes: MeshAxes) -> Array:
    """Carries out a transfer into `length` rows, with zeros where nothing arrives.

    It pads each shard's rows to `capacity`, and so runs on any platform.
    """

    def indices(starts: Array, counts: Array, outside: int) -> Array:
        return jnp.where(jnp.arange(capacity) < counts[:, None], starts[:, None] + jnp.arange(capacity), outside)

    sent = rows.at[indices(transfer.starts, transfer.counts, len(rows))].get(mode="fill", fill_value=0)
    arrivals = indices(_all_to_all(transfer.arrivals, axes), transfer.received_counts, length)
    return jnp.zeros((length, *rows.shape[1:]), rows.dtype).at[arrivals].add(_all_to_all(sent, axes), mode="drop")


def ragged_exchange(rows: Array, transfer: Transfer, length: int, capacity: int, axes: MeshAxes) -> Array:
    """Carries out a transfer like `padded_exchange`, but sends no padding. XLA supports it on TPUs and GPUs."""
    return lax.ragged_all_to_all(rows, jnp.zeros((length, *rows.shape[1:]), rows.dtype), *transfer, axis_name=axes)


@dataclass(frozen=True)
class ExpertDispatch:
    """Moves rows to their experts and back, inside `shard_map`.

    Between `sort` and `put_back`, arrays have a leading axis of size 1, along which the shards are concatenated.
    """

    platform: str
    kernel: GroupedKernel
    axes: MeshAxes
    shards: int
    own_experts: int  # The number of experts on each shard.

    @staticmethod
    def on(layout: Layout, experts: int, kernel: GroupedKernel) -> "ExpertDispatch":
        """Creates the dispatch for `experts` experts, which the mesh must divide evenly."""
        axes = layout.plan.in_use["expert"]
        shards = layout.ways("expert")
        require_even(layout.plan, axes, experts, "experts")
        return ExpertDispatch(layout.platform, kernel, axes, shards, experts // shards)

    def sort(self, copies: Array, experts: Array) -> tuple[Array, SortPlan, Any]:
        """Sends each row to its expert's shard and sorts it there. Returns the rows, their plan and the return route.

        `copies` [batch, length, chosen, embed] has one row for each entry of `experts`.
        """
        rows = copies.reshape(experts.size, -1)
        groups = experts.ravel()
        return_route = None
        if self.axes:
            outward = make_plan(groups // self.own_experts, self.shards, 1)
            capacity = self._capacity(experts)
            there, back = plan_transfers(outward.sizes[:-1], capacity, self.axes)
            transfer = (there, self.shards * capacity, capacity, self.axes)
            return_route = (back, outward.destinations, outward.sources)
            rows = self._exchange(permute_rows(rows, outward.sources, outward.destinations), *transfer)
            one_based_experts = padded_exchange(groups[outward.sources] % self.own_experts + 1, *transfer)
            groups = jnp.where(one_based_experts > 0, one_based_experts - 1, self.own_experts)
        plan = self.kernel.plan(groups, self.own_experts, experts.size)
        return jax.tree.map(
            lambda x: x[None], (permute_rows(rows, plan.sources, plan.destinations), plan, return_route)
        )

    def put_back(self, rows: Array, plan: SortPlan, return_route: Any, experts: Array) -> Array:
        """Reverses `sort` for the experts' outputs, and returns [batch, length, chosen, embed]."""
        rows = permute_rows(rows[0], plan.destinations[0], plan.sources[0])
        if self.axes:
            back, indices, sources = jax.tree.map(lambda x: x[0], return_route)
            rows = permute_rows(
                self._exchange(rows, back, experts.size, self._capacity(experts), self.axes), indices, sources
            )
        return rows.reshape(*experts.shape, -1)

    def _capacity(self, experts: Array) -> int:
        """Returns the most rows that one shard can send to another, given that a token picks an expert only once."""
        return experts[..., : self.own_experts].size

    @property
    def _exchange(self) -> Callable[..., Array]:
        return padded_exchange if self.platform == "cpu" else ragged_exchange
