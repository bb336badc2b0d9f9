"""Computes the grouped matmul on a TPU, with tiles that suit the chip and the shape.

JAX's Megablox kernels take 16-bit and 32-bit arrays. Tokamax's version of them takes quantized ones.
"""

import importlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
from jax import Array

from maxdeck.kernels.blocks import LANES, largest_block
from maxdeck.kernels.grouped_matmul import RaggedMatmul, SortPlan, make_plan
from maxdeck.kernels.low_precision import quantize_operand
from maxdeck.kernels.mosaic import kernel_precision

_MOST_ROWS = 1024
_STEP_SECONDS = 1e-7  # An assumed cost for each step of a kernel's grid, so that the larger of two equal tiles wins.


class Tile(NamedTuple):
    """Holds three sizes along the rows, the inputs and the outputs of the forward matmul."""

    rows: int
    inputs: int
    outputs: int


class TpuLimits(NamedTuple):
    """Holds what the choice of tiles needs to know about a chip."""

    flops: float = 197e12
    bandwidth: float = 819e9  # In bytes per second.
    vmem: int = 16 * 2**20  # The bytes that a kernel may use.
    matrix_unit: int = LANES  # The side of the matrix unit.


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _seconds(tile: Tile, shape: Tile, groups: int, is_weight_gradient: bool, itemsize: int, chip: TpuLimits) -> float:
    """Estimates a kernel's time by its roofline. A tile that two groups share is computed for each of them."""
    row_tiles = shape.rows // tile.rows + groups - 1
    input_tiles, output_tiles = (-(-whole // part) for whole, part in zip(shape[1:], tile[1:], strict=True))
    steps = row_tiles * input_tiles * output_tiles
    flops = 2 * steps * tile.rows * _round_up(tile.inputs, chip.matrix_unit) * _round_up(tile.outputs, chip.matrix_unit)
    values = steps * tile.rows * tile.inputs
    if is_weight_gradient:
        values += steps * tile.rows * tile.outputs + groups * shape.inputs * shape.outputs
    else:
        # With one tile of inputs, a group's weights stay in VMEM from one tile of rows to the next.
        weight_reads = groups if input_tiles == 1 else row_tiles
        values += weight_reads * shape.inputs * shape.outputs + shape.rows * shape.outputs
    return max(flops / chip.flops, values * itemsize / chip.bandwidth) + steps * _STEP_SECONDS


def _vmem_bytes(tile: Tile, is_weight_gradient: bool, itemsize: int) -> int:
    """Counts two buffers for each operand and the result, the float32 sum and its next term, and any masked copies."""
    if is_weight_gradient:
        operands = tile.rows * (tile.inputs + tile.outputs)
        return operands * (2 * itemsize + 4) + tile.inputs * tile.outputs * (2 * itemsize + 8)
    return tile.inputs * (tile.rows + tile.outputs) * 2 * itemsize + tile.rows * tile.outputs * (2 * itemsize + 8)


@cache
def best_tile(shape: Tile, groups: int, is_weight_gradient: bool, itemsize: int, chip: TpuLimits) -> Tile:
    """Returns the fastest tile that fits in VMEM, for `shape.rows` rows in groups of equal size."""

    def splits(size: int) -> list[int]:
        return sorted({_round_up(-(-size // count), LANES) for count in range(1, size // LANES + 2)})

    rows = sorted({largest_block(shape.rows, size) for size in (128, 256, 512, _MOST_ROWS)})
    tiles = itertools.starmap(Tile, itertools.product(rows, splits(shape.inputs), splits(shape.outputs)))
    fitting = (tile for tile in tiles if _vmem_bytes(tile, is_weight_gradient, itemsize) <= 0.9 * chip.vmem)
    return min(fitting, key=lambda tile: _seconds(tile, shape, groups, is_weight_gradient, itemsize, chip))


@dataclass(frozen=True)
class Megablox(RaggedMatmul):
    """Computes the grouped matmul with the Megablox kernels.

    The plan's last size has no matrix, so the kernels skip the unused end of the buffer and leave zeros there.
    """

    chip: TpuLimits = field(default_factory=TpuLimits)
    # The sizes that the user chose, by MaxText's name of the matmul (fwd, dlhs or drhs) and the field of `Tile`.
    given: Mapping[tuple[str, str], int] = field(default_factory=dict, hash=False)
    quantization: str = ""
    interpret: bool = False

    def plan(self, groups: Array, group_count: int, expected_rows: int) -> SortPlan:
        """Plans a buffer with no padding between groups, whose length is a multiple of the kernel's tile."""
        eighth = 1 << max(len(groups) // 8, LANES).bit_length() - 1
        return make_plan(groups, group_count, 1, min(eighth, _MOST_ROWS))

    def tile(self, matmul: str, shape: Tile, groups: int, itemsize: int) -> Tile:
        """Returns the tile of the matmul `fwd`, `dlhs` or `drhs`."""
        if matmul == "dlhs":
            transposed = Tile(shape.rows, shape.outputs, shape.inputs)
            rows, outputs, inputs = best_tile(transposed, groups, False, itemsize, self.chip)
        else:
            rows, inputs, outputs = best_tile(shape, groups, matmul == "drhs", itemsize, self.chip)
        return Tile(
            largest_block(shape.rows, self.given.get((matmul, "rows"), rows)),
            _round_up(min(shape.inputs, self.given.get((matmul, "inputs"), inputs)), LANES),
            _round_up(min(shape.outputs, self.given.get((matmul, "outputs"), outputs)), LANES),
        )

    def product(self, x: Array, kernels: Array, sizes: Array, *, is_backward: bool = False) -> Array:
        """Multiplies each group's rows by its matrix, or in the backward pass by the matrix's transpose."""
        shape = Tile(len(x), *kernels.shape[1:])
        rows, inputs, outputs = self.tile("dlhs" if is_backward else "fwd", shape, len(kernels), x.dtype.itemsize)
        tiling = (rows, outputs, inputs) if is_backward else (rows, inputs, outputs)
        operands = self._operand(x, 1, is_backward), self._operand(kernels, 2 if is_backward else 1)
        return self._call("gmm", x.dtype, *operands, sizes, tiling=tiling, transpose_rhs=is_backward)

    def weight_gradient(self, x: Array, cotangent: Array, sizes: Array) -> Array:
        """Returns `x.T @ cotangent` over the rows of each group."""
        groups = len(sizes) - 1
        tiling = tuple(self.tile("drhs", Tile(len(x), x.shape[1], cotangent.shape[1]), groups, x.dtype.itemsize))
        operands = self._operand(x.T, 1), self._operand(cotangent, 0, is_gradient=True)
        return self._call("tgmm", x.dtype, *operands, sizes, tiling=tiling, num_actual_groups=groups)

    def _operand(self, x: Array, contracted: int, is_gradient: bool = False) -> Any:
        return quantize_operand(x, (contracted,), self.quantization, is_gradient) if self.quantization else x

    def _call(self, name: str, dtype: Any, *arrays: Any, **options: Any) -> Array:
        # These modules are slow to import. Only they offer a tile for each of the three matmuls.
        if self.quantization:
            module = importlib.import_module("tokamax._src.ops.ragged_dot.pallas_mosaic_tpu_kernel")
            options |= {"precision": (jax.lax.Precision.DEFAULT,) * 2, "out_dtype": dtype}
        else:
            module = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
            options |= {"preferred_element_type": dtype}
        with kernel_precision(dtype):
            return getattr(module, name)(*arrays, interpret=self.interpret, **options)
