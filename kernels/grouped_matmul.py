"""Computes the grouped matmul (GMM) of a dropless mixture of experts: each row times the matrix of its own group.

A plan sorts the rows by group into a buffer in which every group starts on a tile boundary. In XLA the tiles are then
one batched matmul. The TPU's kernels take groups of any size, so there a tile is one row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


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


def tile_rows(rows: int, group_count: int, tiles_per_group: int = 4) -> int:
    """Returns the rows per tile: a power of two, so that a group of the mean size has at least this many tiles.

    Smaller tiles copy more weights, and larger tiles compute more padding.
    """
    mean = rows // group_count
    return 1 << (max(mean // tiles_per_group, min(mean, 32), 1).bit_length() - 1)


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
    # Expert parallelism's buffer, as a multiple of the rows of an even load. This kernel multiplies all of it.
    buffer_factor = 1.15

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans the buffer. Unless `rows` is set, the tile size follows from `expected_rows`."""
        tiles_per_group = 8 if len(groups) > expected_rows else 4  # A buffer with spare rows can afford less padding.
        return make_plan(groups, group_count, self.rows or tile_rows(expected_rows, group_count, tiles_per_group))

    def multiply(self, buffer: Array, kernels: Array, plan: SortPlan) -> Array:
        """Multiplies the sorted `buffer` [rows, inputs] by `kernels` [groups, inputs, outputs]."""

        @jax.checkpoint  # The per-tile copies are several times the size of the kernels, so do not save them.
        def products(tiles: Array, kernels: Array) -> Array:
            return self.matmul(tiles, kernels.at[plan.tile_groups].get(mode="clip", indices_are_sorted=True))

        return products(buffer.reshape(len(plan.tile_groups), -1, buffer.shape[-1]), kernels).reshape(len(buffer), -1)


class RaggedMatmul(ABC):
    """Computes the grouped matmul and its gradients with kernels that read each matrix in place and skip unused rows.

    Their `sizes` are those of a `SortPlan`.
    """

    buffer_factor = 1.25

    @abstractmethod
    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans the buffer."""

    @abstractmethod
    def product(self, x: Array, kernels: Array, sizes: Array, *, is_backward: bool = False) -> Array:
        """Multiplies each group's rows by its matrix, or in the backward pass by the matrix's transpose."""

    @abstractmethod
    def weight_gradient(self, x: Array, cotangent: Array, sizes: Array) -> Array:
        """Returns `x.T @ cotangent` over the rows of each group: [groups, inputs, outputs]."""

    def multiply(self, buffer: Array, kernels: Array, plan: SortPlan) -> Array:
        """Multiplies the sorted `buffer` [rows, inputs] by `kernels` [groups, inputs, outputs]."""
        return _ragged_matmul(self, buffer, kernels.astype(buffer.dtype), plan.sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ragged_matmul(kernel: RaggedMatmul, x: Array, kernels: Array, sizes: Array) -> Array:
    return kernel.product(x, kernels, sizes)


def _ragged_backward(kernel: RaggedMatmul, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None]:
    x, kernels, sizes = saved
    dx = kernel.product(cotangent, kernels, sizes, is_backward=True)
    return dx, kernel.weight_gradient(x, cotangent, sizes), None


_ragged_matmul.defvjp(lambda kernel, *inputs: (kernel.product(*inputs), inputs), _ragged_backward)

GroupedKernel = TiledMatmul | RaggedMatmul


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
