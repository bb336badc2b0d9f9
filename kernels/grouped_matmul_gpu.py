"""Computes the grouped matmul on an H100 or H200 in bfloat16, with one Mosaic GPU kernel for all three products.

Every group is padded to whole blocks of 64 rows, so the kernel needs no masks. It is persistent and warp-specialized:
on each SM, a producer warpgroup copies blocks into shared memory, and two consumer warpgroups each multiply 64 rows of
a result tile. While they store one tile, the producer already loads the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxdeck.kernels.blocks import padded
from maxdeck.kernels.grouped_matmul import RaggedMatmul, SortPlan, make_plan

_BLOCK = 64  # The rows of one WGMMA instruction, and the 16-bit values in a swizzled row of 128 bytes.
_CONSUMERS = 2
_STAGES = 4  # At the widest tile, the stages and the staged results take 224 of an SM's 227 KiB.
_TILE_WIDTHS = (256, 192, 128, 64)


class _Tasks(NamedTuple):
    """Describes each row of result tiles. Positions and sizes are in blocks."""

    right_matrix: Array  # The index along the right operand's first axis.
    result_matrix: Array
    first_row: Array
    rows_left: Array  # From `first_row` to the end of its group. A consumer beyond that stores nothing.
    first_step: Array  # The start along the contracted axis.
    steps: Array  # With no steps, the tiles are zeros.


@dataclass(frozen=True)
class HopperMatmul(RaggedMatmul):
    """Computes the grouped matmul on `cores` SMs. It reads transposed operands in place."""

    cores: int

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans a buffer in which each group fills whole blocks."""
        return make_plan(groups, group_count, _BLOCK)

    @partial(jax.jit, static_argnames=("self", "is_backward"))  # Layers of one shape then share one lowered kernel.
    def product(self, x: Array, kernels: Array, sizes: Array, *, is_backward: bool = False) -> Array:
        """Multiplies each group's rows by its matrix, or in the backward pass by the matrix's transpose."""
        left = padded(x, {1: _BLOCK})
        right = padded(kernels, {1: _BLOCK, 2: _BLOCK})
        blocks = sizes // _BLOCK
        task_counts = -(-blocks // _CONSUMERS)
        task_ends = jnp.cumsum(task_counts)
        index = jnp.arange(len(x) // (_CONSUMERS * _BLOCK) + len(sizes))
        group = jnp.searchsorted(task_ends[:-1], index, side="right", method="compare_all")
        offset = _CONSUMERS * (index - (task_ends - task_counts)[group])
        tasks = _Tasks(
            right_matrix=group,
            result_matrix=jnp.zeros_like(group),
            first_row=(jnp.cumsum(blocks) - blocks)[group] + offset,
            rows_left=blocks[group] - offset,
            first_step=jnp.zeros_like(group),
            steps=jnp.where(group < len(kernels), left.shape[1] // _BLOCK, 0),
        )
        outputs = 1 if is_backward else 2
        y = self._run(tasks, left, right, (1, len(x), right.shape[outputs]), transposes_right=is_backward)
        return y[0, :, : kernels.shape[outputs]]

    @partial(jax.jit, static_argnames="self")
    def weight_gradient(self, x: Array, cotangent: Array, sizes: Array) -> Array:
        """Returns `x.T @ cotangent` over the rows of each group."""
        left = padded(x, {1: _BLOCK})
        right = padded(cotangent, {1: _BLOCK})
        blocks = sizes[:-1] // _BLOCK
        rows = left.shape[1] // _BLOCK
        group, first_row = jnp.mgrid[: len(blocks), :rows:_CONSUMERS].reshape(2, -1)
        tasks = _Tasks(
            right_matrix=jnp.zeros_like(group),
            result_matrix=group,
            first_row=first_row,
            rows_left=rows - first_row,
            first_step=(jnp.cumsum(blocks) - blocks)[group],
            steps=blocks[group],
        )
        shape = (len(blocks), left.shape[1], right.shape[1])
        return self._run(tasks, left, right[None], shape, transposes_left=True)[:, : x.shape[1], : cotangent.shape[1]]

    def _run(self, tasks: _Tasks, left: Array, right: Array, shape: tuple[int, ...], **transposes: bool) -> Array:
        width = next(size for size in _TILE_WIDTHS if shape[2] % size == 0)
        program = _Program(self.cores, width, **transposes)
        kernel = plgpu.kernel(
            program.run,
            out_type=jax.ShapeDtypeStruct(shape, left.dtype),
            scratch_types=[program.shared_memory(left.dtype)],
            grid=(self.cores,),
            grid_names=("core",),
            num_threads=_CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name="grouped_matmul",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        )
        # A pipeline or DiLoCo maps the layers over an axis, of which each device has one entry.
        return sequential_vmap(kernel)(jnp.stack(tasks, 1), left, right)


class _Shared(NamedTuple):
    """Holds an SM's shared memory: a ring of stages with their barriers, and two result blocks for each consumer."""

    lefts: Any
    rights: Any
    results: Any
    filled: Any
    emptied: Any


def _block(index: Array, size: int = _BLOCK) -> Any:
    return pl.ds(index * size, size)


@dataclass(frozen=True)
class _Program:
    """Defines what one SM runs, for result tiles that are `width` wide.

    The producer and the consumers visit the same tiles in the same order. Each counts the steps that it has `done`, and
    that count selects the stage.
    """

    cores: int
    width: int
    transposes_left: bool = False
    transposes_right: bool = False

    def shared_memory(self, dtype: Any) -> _Shared:
        layout = plgpu.TilingTransform((8, _BLOCK)), plgpu.SwizzleTransform(128)
        swizzled = partial(plgpu.SMEM, dtype=dtype, transforms=layout)
        return _Shared(
            lefts=swizzled((_STAGES, _CONSUMERS, _BLOCK, _BLOCK)),
            rights=swizzled((_STAGES, self.width, _BLOCK) if self.transposes_right else (_STAGES, _BLOCK, self.width)),
            results=swizzled((_CONSUMERS, 2, _BLOCK, _BLOCK)),
            filled=plgpu.Barrier(num_arrivals=_CONSUMERS + 1, num_barriers=_STAGES),
            emptied=plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=_STAGES),
        )

    def run(self, table: Any, left: Any, right: Any, result: Any, shared: _Shared) -> None:
        columns = result.shape[2] // self.width

        @pl.when(lax.axis_index("warpgroup") == _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")  # The consumers' accumulators need them.
            self._for_each_tile(table, columns, partial(self._load, left, right, shared))

        @pl.when(lax.axis_index("warpgroup") < _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            self._for_each_tile(table, columns, partial(self._multiply, result, shared))
            plgpu.wait_smem_to_gmem(0)

    def _for_each_tile(self, table: Any, columns: int, work: Callable[[_Tasks, Array, Array], None]) -> None:
        core = lax.axis_index("core")

        def visit(turn: Array, done: Array) -> Array:
            tile = core + turn * self.cores
            task = _Tasks(*(table[lax.div(tile, columns), field] for field in range(table.shape[1])))
            work(task, lax.rem(tile, columns), done)
            return done + task.steps

        lax.fori_loop(0, pl.cdiv(table.shape[0] * columns - core, self.cores), visit, jnp.int32(0))

    def _load(self, left: Any, right: Any, shared: _Shared, task: _Tasks, column: Array, done: Array) -> None:
        @pl.loop(0, task.steps)
        def _(step: Array) -> None:
            stage = lax.rem(done + step, _STAGES)
            pl.when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(shared.emptied.at[stage]))
            inner = _block(task.first_step + step)
            for consumer in range(_CONSUMERS):
                rows = _block(task.first_row + lax.min(consumer, task.rows_left - 1))
                block = left.at[inner, rows] if self.transposes_left else left.at[rows, inner]
                plgpu.copy_gmem_to_smem(block, shared.lefts.at[stage, consumer], shared.filled.at[stage])
            outer = _block(column, self.width)
            block = right.at[task.right_matrix, *((outer, inner) if self.transposes_right else (inner, outer))]
            plgpu.copy_gmem_to_smem(block, shared.rights.at[stage], shared.filled.at[stage])

    def _multiply(self, result: Any, shared: _Shared, task: _Tasks, column: Array, done: Array) -> None:
        consumer = lax.axis_index("warpgroup")

        def release(step: Array) -> None:
            pl.when(step >= 0)(lambda: plgpu.barrier_arrive(shared.emptied.at[lax.rem(done + step, _STAGES)]))

        def accumulate(total: Any) -> Array:
            @pl.loop(0, task.steps)
            def _(step: Array) -> None:
                stage = lax.rem(done + step, _STAGES)
                plgpu.barrier_wait(shared.filled.at[stage])
                left = shared.lefts.at[stage, consumer]
                right = shared.rights.at[stage]
                left = left.transpose((1, 0)) if self.transposes_left else left
                right = right.transpose((1, 0)) if self.transposes_right else right
                plgpu.wgmma(total, left, right)
                plgpu.wgmma_wait(1)  # This step's product stays in flight, so only the previous stage is free.
                release(step - 1)

            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((_BLOCK, self.width), jnp.float32))
        release(task.steps - 1)

        @pl.when(consumer < task.rows_left)
        def _() -> None:
            parts = self.width // _BLOCK
            for part in range(parts):
                staged = shared.results.at[consumer, part % 2]
                plgpu.wait_smem_to_gmem(min(part, 1), wait_read_only=True)
                staged[...] = total[:, part * _BLOCK : (part + 1) * _BLOCK].astype(result.dtype)
                plgpu.commit_smem()
                block = task.result_matrix, _block(task.first_row + consumer), _block(column * parts + part)
                plgpu.copy_smem_to_gmem(staged, result.at[block])
