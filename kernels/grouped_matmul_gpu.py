"""Computes the grouped matmul on a Hopper GPU, in Pallas. Its reference is `grouped_matmul.reference_matmul`.

Because a plan starts every group on a tile boundary, the product and both gradients share one kernel, with no masks.
Each block of the result is a sum of block products, and the three differ only in which blocks they read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxdeck.kernels.blocks import padded

SIDE = 64  # The side of the square that a warpgroup takes from the left operand in each step.
ROWS = 2 * SIDE  # The rows of a result block: two warpgroups multiply, while a third loads.
_STAGES = 4  # The steps whose operands are in shared memory or being loaded. More would not fit.


class _Block(NamedTuple):
    """Describes a result block: `left(step, half)`, `right(step)` and `result(half, part)` index the whole arrays."""

    steps: Array
    left: Callable[[Array, int], tuple[Any, ...]]
    right: Callable[[Array], tuple[Any, ...]]
    result: Callable[[Array, int], tuple[Any, ...]]


def _span(index: Array | int, size: int = SIDE) -> Any:
    return pl.ds(index * size, size)


def _columns(width: int) -> int:
    """Returns the columns of a result block. Wider blocks reread the left operand less often."""
    return next(size for size in (256, 192, 128, 64) if width % size == 0)


def _sums_of_products(
    block_at: Callable[[Array, Any], _Block],
    blocks: int,
    result: jax.ShapeDtypeStruct,
    transposed: tuple[bool, bool],
    cores: int,
    interpret: Any,
) -> Callable[[Array, Array, Array], Array]:
    """Builds the kernel, as a function of a table that `block_at` reads and of the two operands."""
    columns = _columns(result.shape[-1])
    cores = min(cores, blocks)

    def kernel(table: Any, left: Any, right: Any, out: Any, *scratch: Any) -> None:
        lefts, rights, outgoing, filled, emptied = scratch
        core = lax.axis_index("core")
        warpgroup = lax.axis_index("warpgroup")

        def over_blocks(work: Callable[[_Block, Array], None]) -> Array:
            """Visits this core's blocks. Steps count across blocks, so the next one loads while this one is stored."""

            def one(iteration: Array, done: Array) -> Array:
                block = block_at(core + iteration * cores, table)
                work(block, done)
                return done + block.steps

            return lax.fori_loop(0, lax.div(blocks - core + cores - 1, cores), one, jnp.int32(0))

        def load(block: _Block, done: Array) -> None:
            @pl.loop(0, block.steps)
            def _(step: Array) -> None:
                stage = lax.rem(done + step, _STAGES)
                pl.when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(emptied.at[stage]))
                for half in range(2):
                    plgpu.copy_gmem_to_smem(left.at[block.left(step, half)], lefts.at[stage, half], filled.at[stage])
                plgpu.copy_gmem_to_smem(right.at[block.right(step)], rights.at[stage], filled.at[stage])

        def total(block: _Block, done: Array, sums: Any) -> Array:
            def release_before(step: Array) -> None:
                pl.when(step > 0)(lambda: plgpu.barrier_arrive(emptied.at[lax.rem(done + step - 1, _STAGES)]))

            @pl.loop(0, block.steps)
            def _(step: Array) -> None:
                stage = lax.rem(done + step, _STAGES)
                plgpu.barrier_wait(filled.at[stage])
                operands = zip((lefts.at[stage, warpgroup], rights.at[stage]), transposed, strict=True)
                plgpu.wgmma(sums, *(x.transpose((1, 0)) if is_transposed else x for x, is_transposed in operands))
                plgpu.wgmma_wait(1)  # Waits for the previous step while this one runs.
                release_before(step)

            values = sums[...]
            release_before(block.steps)
            return values

        def multiply(block: _Block, done: Array) -> None:
            values = pl.run_scoped(partial(total, block, done), plgpu.ACC((SIDE, columns))).astype(result.dtype)
            for part in range(columns // SIDE):
                plgpu.wait_smem_to_gmem(min(part, 1), wait_read_only=True)
                outgoing[warpgroup, part % 2] = values[:, part * SIDE : (part + 1) * SIDE]
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(outgoing.at[warpgroup, part % 2], out.at[block.result(warpgroup, part)])

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            done = over_blocks(load)
            pl.loop(jnp.maximum(done - _STAGES, 0), done)(lambda n: plgpu.barrier_wait(emptied.at[lax.rem(n, _STAGES)]))

        @pl.when(warpgroup < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            over_blocks(multiply)
            plgpu.wait_smem_to_gmem(0)

    def shared(*shape: int) -> Any:
        return plgpu.SMEM(shape, result.dtype, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))

    arrays = shared(_STAGES, 2, SIDE, SIDE), shared(_STAGES, *((columns, SIDE) if transposed[1] else (SIDE, columns)))
    barriers = (plgpu.Barrier(num_arrivals=count, num_barriers=_STAGES) for count in (3, 2))
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=(*arrays, shared(2, 2, SIDE, SIDE), *barriers),
        grid=(cores,),
        grid_names=("core",),
        num_threads=3,
        thread_name="warpgroup",
        interpret=interpret,
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def _by_tile(x: Array, kernels: Array, tile_groups: Array, is_transposed: bool, cores: int, interpret: Any) -> Array:
    """Multiplies each tile of rows by its group's matrix. A tile of no group takes no steps, and so gives zeros."""
    width = kernels.shape[1 if is_transposed else 2]
    columns = _columns(width)
    across = width // columns

    def block_at(index: Array, groups: Any) -> _Block:
        tile = lax.div(index, across)
        column = lax.rem(index, across)
        group = groups[tile]
        order = -1 if is_transposed else 1
        return _Block(
            jnp.where(group < len(kernels), x.shape[1] // SIDE, 0),
            lambda step, half: (_span(2 * tile + half), _span(step)),
            lambda step: (group, *(_span(step), _span(column, columns))[::order]),
            lambda half, part: (_span(2 * tile + half), _span(column * (columns // SIDE) + part)),
        )

    result = jax.ShapeDtypeStruct((len(x), width), x.dtype)
    blocks = len(tile_groups) * across
    return _sums_of_products(block_at, blocks, result, (False, is_transposed), cores, interpret)(
        tile_groups, x, kernels
    )


@partial(jax.jit, static_argnums=(3, 4))
def _by_group(x: Array, cotangent: Array, sizes: Array, cores: int, interpret: Any) -> Array:
    """Returns the kernels' gradient, which is `x.T @ cotangent` over each group's rows."""
    result = jax.ShapeDtypeStruct((len(sizes), x.shape[1], cotangent.shape[1]), x.dtype)
    down = x.shape[1] // ROWS
    columns = _columns(cotangent.shape[1])
    across = cotangent.shape[1] // columns

    def block_at(index: Array, bounds: Any) -> _Block:
        group = lax.div(index, down * across)
        row = lax.rem(lax.div(index, across), down)
        column = lax.rem(index, across)
        first = bounds[group]
        return _Block(
            bounds[group + 1] - first,
            lambda step, half: (_span(first + step), _span(2 * row + half)),
            lambda step: (_span(first + step), _span(column, columns)),
            lambda half, part: (group, _span(2 * row + half), _span(column * (columns // SIDE) + part)),
        )

    bounds = jnp.cumulative_sum(sizes // SIDE, include_initial=True)
    return _sums_of_products(block_at, len(sizes) * down * across, result, (True, False), cores, interpret)(
        bounds, x, cotangent
    )


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _multiply(x: Array, kernels: Array, sizes: Array, cores: int, interpret: Any) -> Array:
    return _by_tile(x, kernels, _tile_groups(sizes, len(x)), False, cores, interpret)


def _tile_groups(sizes: Array, rows: int) -> Array:
    return jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(0, rows, ROWS), side="right", method="compare_all")


def _backward(cores: int, interpret: Any, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None]:
    x, kernels, sizes = saved
    dx = _by_tile(cotangent, kernels, _tile_groups(sizes, len(x)), True, cores, interpret)
    return dx, _by_group(x, cotangent, sizes, cores, interpret), None


_multiply.defvjp(lambda *inputs: (_multiply(*inputs), inputs[:3]), _backward)


def grouped_matmul(x: Array, kernels: Array, sizes: Array, *, cores: int, interpret: bool = False) -> Array:
    """Multiplies the sorted x [rows, inputs] by kernels [groups, inputs, outputs], both in a 16-bit dtype.

    The number of rows and each of `sizes` must be multiples of ROWS.
    """
    whole = padded(x, {1: ROWS}), padded(kernels, {1: ROWS, 2: SIDE})
    return _multiply(*whole, sizes, cores, _interpreter() if interpret else None)[:, : kernels.shape[2]]


def _interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # It has no public name yet.

    return InterpretGPUParams()
