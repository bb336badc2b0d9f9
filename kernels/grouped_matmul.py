"""Each row times its own group's matrix, as experts need. Rows are sorted by group, so that none is dropped.

A plan gives each row a place in a buffer where every group starts on a whole tile. In XLA the tiles are then one
batched matmul. A TPU's kernel takes groups of any size, so there a tile is one row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.blocks import LANES


class Plan(NamedTuple):
    places: Array  # [rows]: where in the buffer each row goes. Past its end for a row of no group.
    sources: Array  # [buffer]: the row at each place. Past the last row for padding.
    tile_groups: Array  # [tiles]
    sizes: Array  # [groups + 1], with their padding. The last is the unused end of the buffer.


def reference_matmul(x: Array, kernels: Array, groups: Array) -> Array:
    """x [rows, inputs], kernels [groups, inputs, outputs], groups [rows]. A row of no group gives zeros."""
    return jnp.einsum("ri,gio,rg->ro", x, kernels, jax.nn.one_hot(groups, len(kernels), dtype=x.dtype))


def tile_rows(rows: int, group_count: int) -> int:
    """About a quarter of a mean group: smaller tiles copy more weights, and larger ones compute more padding."""
    mean = rows // group_count
    return 1 << (max(mean // 4, min(mean, 32), 1).bit_length() - 1)


def make_plan(groups: Array, group_count: int, tile: int, multiple: int = 1) -> Plan:
    """`groups` [rows] has `group_count` for a row that is left out. The buffer's length is a multiple of `multiple`."""
    rows = len(groups)
    tiles = min(rows, rows // tile + group_count)
    tiles += -tiles % multiple
    counts = jnp.bincount(groups, length=group_count + 1)[:-1]
    sizes = -(-counts // tile) * tile
    ends = jnp.cumsum(sizes)
    shifts = jnp.append(ends - sizes - (jnp.cumsum(counts) - counts), tiles * tile)  # From sorted order to the buffer.
    order = jnp.argsort(groups)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(rows) + shifts[groups[order]], unique_indices=True)
    sources = jnp.full(tiles * tile, rows).at[places].set(jnp.arange(rows), mode="drop")
    tile_groups = jnp.searchsorted(ends[:-1], tile * jnp.arange(tiles), side="right", method="compare_all")
    return Plan(places, sources, tile_groups, jnp.append(sizes, tiles * tile - ends[-1]))


@jax.custom_vjp
def moved(x: Array, sources: Array, places: Array) -> Array:
    """`x[sources]`, with zeros where those are out of range. `places` is the inverse, so the gradient gathers too."""
    return x.at[sources].get(mode="fill", fill_value=0)


moved.defvjp(
    lambda x, sources, places: (moved(x, sources, places), (places, sources)),
    lambda back, slope: (moved(slope, *back), None, None),
)


@dataclass(frozen=True)
class Tiles:
    """In plain XLA. `rows` is a tile's."""

    rows: int | None = None
    matmul: Callable[[Array, Array], Array] = jnp.matmul
    name = "tiles"

    def plan(self, groups: Array, group_count: int, usual_rows: int) -> Plan:
        return make_plan(groups, group_count, self.rows or tile_rows(usual_rows, group_count))

    def multiply(self, buffer: Array, kernels: Array, plan: Plan) -> Array:
        @jax.checkpoint  # The tiles' copies of the kernels are several times their size: gather them again.
        def products(tiles: Array, kernels: Array) -> Array:
            return self.matmul(tiles, kernels.at[plan.tile_groups].get(mode="clip", indices_are_sorted=True))

        return products(buffer.reshape(len(plan.tile_groups), -1, buffer.shape[-1]), kernels).reshape(len(buffer), -1)


@dataclass(frozen=True)
class Megablox:
    """JAX's kernel for TPUs. It has no matrix for the plan's last size, and so skips those rows and leaves zeros."""

    rows: int | None = None
    interpret: bool = False
    name = "megablox"

    def _rows(self, count: int) -> int:
        return -(-self.rows // LANES) * LANES if self.rows else LANES if count <= 4096 - LANES else 4 * LANES

    def plan(self, groups: Array, group_count: int, usual_rows: int) -> Plan:
        return make_plan(groups, group_count, 1, self._rows(len(groups)))

    def multiply(self, buffer: Array, kernels: Array, plan: Plan) -> Array:
        from jax.experimental.pallas.ops.tpu import megablox  # Pallas is slow to import.

        side = min(4 * LANES, -(-min(kernels.shape[1:]) // LANES) * LANES)
        tiling = self._rows(len(buffer)), side, side
        return megablox.gmm(buffer, kernels, plan.sizes, buffer.dtype, tiling, None, None, False, self.interpret)


@dataclass(frozen=True)
class Hopper:
    """Ours, for an H100 or H200. It reads each matrix where it lies, and passes over the unused end of the buffer."""

    cores: int
    interpret: bool = False
    name = "hopper"

    def plan(self, groups: Array, group_count: int, usual_rows: int) -> Plan:
        from maxdeck.kernels.grouped_matmul_gpu import ROWS  # Pallas is slow to import.

        return make_plan(groups, group_count, ROWS)

    def multiply(self, buffer: Array, kernels: Array, plan: Plan) -> Array:
        from maxdeck.kernels.grouped_matmul_gpu import grouped_matmul

        return grouped_matmul(buffer, kernels, plan.sizes[:-1], cores=self.cores, interpret=self.interpret)


GroupedKernel = Tiles | Megablox | Hopper


def grouped_product(kernel: GroupedKernel, x: Array, kernels: Array, groups: Array) -> Array:
    """All the steps of `reference_matmul`, for a trial. A layer sorts once for its three products."""
    plan = kernel.plan(groups, len(kernels), len(x))
    return moved(kernel.multiply(moved(x, plan.sources, plan.places), kernels, plan), plan.places, plan.sources)
