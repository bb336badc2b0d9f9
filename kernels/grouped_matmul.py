"""Computes the grouped matmul (GMM) of a dropless mixture of experts: each row times the matrix of its own group.

A plan sorts the rows by group into a buffer in which every group starts on a tile boundary. In XLA the tiles are then
one batched matmul. The TPU kernel takes groups of any size, so there a tile is one row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.blocks import LANES


class SortPlan(NamedTuple):
    """Holds the permutation that sorts rows by group into a padded buffer, and the sizes of the groups there."""

    destinations: Array  # [rows]: each row's index in the buffer. It is out of range for a row of no group.
    sources: Array  # [buffer]: the row at each index of the buffer. It is out of range for padding.
    tile_groups: Array  # [tiles]: the group of each tile.
    sizes: Array  # [groups + 1], including padding. The last size is that of the unused end of the buffer.


def reference_matmul(x: Array, kernels: Array, groups: Array) -> Array:
    """Multiplies each row of x [rows, inputs] by `kernels[groups[row]]`, for kernels [groups, inputs, outputs].

    A row of no group gives zeros.
    """
    return jnp.einsum("ri,gio,rg->ro", x, kernels, jax.nn.one_hot(groups, len(kernels), dtype=x.dtype))


def tile_rows(rows: int, group_count: int) -> int:
    """Returns the rows per tile: a power of two, about a quarter of the mean group size.

    Smaller tiles copy more weights, and larger tiles compute more padding.
    """
    mean = rows // group_count
    return 1 << (max(mean // 4, min(mean, 32), 1).bit_length() - 1)


def make_plan(groups: Array, group_count: int, tile: int, multiple: int = 1) -> SortPlan:
    """Plans a buffer whose number of tiles is a multiple of `multiple`.

    `groups` [rows] holds each row's group, or `group_count` for a row that is left out.
    """
    rows = len(groups)
    tiles = min(rows, rows // tile + group_count)
    tiles += -tiles % multiple
    counts = jnp.bincount(groups, length=group_count + 1)[:-1]
    sizes = -(-counts // tile) * tile
    ends = jnp.cumsum(sizes)
    shifts = jnp.append(ends - sizes - (jnp.cumsum(counts) - counts), tiles * tile)  # From sorted order to the buffer.
    order = jnp.argsort(groups)
    destinations = jnp.zeros_like(order).at[order].set(jnp.arange(rows) + shifts[groups[order]], unique_indices=True)
    sources = jnp.full(tiles * tile, rows).at[destinations].set(jnp.arange(rows), mode="drop")
    tile_groups = jnp.searchsorted(ends[:-1], tile * jnp.arange(tiles), side="right", method="compare_all")
    return SortPlan(destinations, sources, tile_groups, jnp.append(sizes, tiles * tile - ends[-1]))


@jax.custom_vjp
def permute_rows(x: Array, sources: Array, destinations: Array) -> Array:
    """Returns `x[sources]`, with zeros where an index is out of range.

    `destinations` is the inverse permutation, which lets the backward pass gather instead of scatter.
    """
    return x.at[sources].get(mode="fill", fill_value=0)


permute_rows.defvjp(
    lambda x, sources, destinations: (permute_rows(x, sources, destinations), (destinations, sources)),
    lambda inverse, cotangent: (permute_rows(cotangent, *inverse), None, None),
)


@dataclass(frozen=True)
class TiledMatmul:
    """Computes the grouped matmul in plain XLA, as a batched matmul over tiles of `rows` rows."""

    rows: int | None = None
    matmul: Callable[[Array, Array], Array] = jnp.matmul
    name = "tiles"

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans the buffer. Unless `rows` is set, the tile size follows from `expected_rows`."""
        return make_plan(groups, group_count, self.rows or tile_rows(expected_rows, group_count))

    def multiply(self, buffer: Array, kernels: Array, plan: SortPlan) -> Array:
        """Multiplies the sorted `buffer` [rows, inputs] by `kernels` [groups, inputs, outputs]."""

        @jax.checkpoint  # The per-tile copies are several times the size of the kernels, so do not save them.
        def products(tiles: Array, kernels: Array) -> Array:
            return self.matmul(tiles, kernels.at[plan.tile_groups].get(mode="clip", indices_are_sorted=True))

        return products(buffer.reshape(len(plan.tile_groups), -1, buffer.shape[-1]), kernels).reshape(len(buffer), -1)


@dataclass(frozen=True)
class Megablox:
    """Computes the grouped matmul on a TPU with JAX's Megablox kernel.

    The plan's last size has no matrix, so the kernel skips the unused end of the buffer and leaves zeros there.
    """

    rows: int | None = None
    interpret: bool = False
    name = "megablox"

    def _rows(self, count: int) -> int:
        if self.rows:
            return -(-self.rows // LANES) * LANES
        return LANES if count <= 4096 - LANES else 4 * LANES

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans a buffer with no padding between groups, whose length is a multiple of the kernel's tile."""
        return make_plan(groups, group_count, 1, self._rows(len(groups)))

    def multiply(self, buffer: Array, kernels: Array, plan: SortPlan) -> Array:
        """Multiplies the sorted `buffer` [rows, inputs] by `kernels` [groups, inputs, outputs]."""
        from jax.experimental.pallas.ops.tpu import megablox  # Pallas is slow to import.

        side = min(4 * LANES, -(-min(kernels.shape[1:]) // LANES) * LANES)
        tiling = self._rows(len(buffer)), side, side
        return megablox.gmm(buffer, kernels, plan.sizes, buffer.dtype, tiling, None, None, False, self.interpret)


@dataclass(frozen=True)
class Hopper:
    """Computes the grouped matmul on an H100 or H200 with maxdeck's own Pallas kernel.

    The kernel reads each matrix in place, and skips the unused end of the buffer. `cores` is the GPU's number of SMs.
    """

    cores: int
    interpret: bool = False
    name = "hopper"

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans a buffer in which each group is padded to the kernel's block of rows."""
        from maxdeck.kernels.grouped_matmul_gpu import ROWS  # Pallas is slow to import.

        return make_plan(groups, group_count, ROWS)

    def multiply(self, buffer: Array, kernels: Array, plan: SortPlan) -> Array:
        """Multiplies the sorted `buffer` [rows, inputs] by `kernels` [groups, inputs, outputs]."""
        from maxdeck.kernels.grouped_matmul_gpu import grouped_matmul

        return grouped_matmul(buffer, kernels, plan.sizes[:-1], cores=self.cores, interpret=self.interpret)


GroupedKernel = TiledMatmul | Megablox | Hopper


def grouped_product(kernel: GroupedKernel, x: Array, kernels: Array, groups: Array) -> Array:
    """Sorts, multiplies and unsorts, which gives the result of `reference_matmul`.

    This is for testing a kernel. A layer sorts only once for its three matmuls.
    """
    plan = kernel.plan(groups, len(kernels), len(x))
    return permute_rows(
        kernel.multiply(permute_rows(x, plan.sources, plan.destinations), kernels, plan),
        plan.destinations,
        plan.sources,
    )
