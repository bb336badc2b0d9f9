"""Computes the grouped matmul on an H100 or H200 in bfloat16, with Tokamax's Mosaic GPU kernels.

Tokamax has no Mosaic kernel for the weights' gradient on other GPUs, and on these it dequantizes 8-bit activations.
Its kernels are called directly, because `tokamax.ragged_dot` asks the attached device which to use, and so cannot be
lowered without one.
"""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from maxdeck.kernels.blocks import padded
from maxdeck.kernels.grouped_matmul import RaggedMatmul, SortPlan, make_plan

_COLUMNS = 64  # One tile of 128 bytes, which is the widest that the kernels' swizzled layout has.


@dataclass(frozen=True)
class TokamaxMatmul(RaggedMatmul):
    """Computes the grouped matmul with Tokamax's kernels for Hopper, which read each matrix in place."""

    rows: int | None = None

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans a buffer with no padding between groups."""
        return make_plan(groups, group_count, 1, 2 * _COLUMNS)

    def product(self, x: Array, kernels: Array, sizes: Array, *, is_backward: bool = False) -> Array:
        """Multiplies each group's rows by its matrix, or in the backward pass by the matrix's transpose."""
        kernels = kernels.mT if is_backward else kernels
        is_large = (self.rows or len(x) // len(kernels)) > _COLUMNS
        operands = padded(x, {1: _COLUMNS}), padded(kernels, {1: _COLUMNS, 2: _COLUMNS})
        y = _call("ragged_dot_kernel", *operands, sizes, is_large, contracted=operands[0].shape[1])
        # The kernel leaves the unused end of the buffer unwritten, and the weights' gradient masks by multiplying.
        return jnp.where(jnp.arange(len(x))[:, None] < len(x) - sizes[-1], y[:, : kernels.shape[2]], 0)

    def weight_gradient(self, x: Array, cotangent: Array, sizes: Array) -> Array:
        """Returns `x.T @ cotangent` over the rows of each group."""
        operands = padded(x, {1: _COLUMNS}), padded(cotangent, {1: _COLUMNS})
        is_large = operands[0].shape[1] % (2 * _COLUMNS) == 0
        gradient = _call("ragged_contracting_dim_dot_kernel", *operands, sizes, is_large, contracted=len(x))
        return gradient[:, : x.shape[1], : cotangent.shape[1]]


def _call(name: str, a: Array, b: Array, sizes: Array, is_large: bool, contracted: int) -> Array:
    """Calls a kernel. Blocks of 128 x 64 x 128 are the fastest in Tokamax's own tuning data for an H100."""
    from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_common as common  # Tokamax is slow to import.
    from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm90 as sm90

    config = common.Config(
        block_m=2 * _COLUMNS if is_large else _COLUMNS,
        block_n=_COLUMNS,
        block_k=_COLUMNS if contracted % (2 * _COLUMNS) else 2 * _COLUMNS,
        num_stages=2,
        split_k=1,
        persistent=False,
        grid_minor_dim=common.MatmulDimension.N,
    )
    # A pipeline or DiLoCo maps the layers over an axis, of which each device has one entry.
    return sequential_vmap(partial(getattr(sm90, name), out_dtype=a.dtype, config=config))(a, b, sizes[:-1])
