"""Dequantizes FP8 and MXFP4 weights as they are read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo, bounded, extent
from maxdeck.engine.errors import InputError

_FP8_SCALE = "_scale_inv"
_MX_BLOCKS = "_blocks"
_MX_SCALES = "_scales"
_ACTIVATION_SCALES = (".input_scale", ".activation_scale")  # For FP8 matmuls, which maxdeck does not use.
_MX_GROUP = 32
_E2M1 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # A byte's low half comes first.


def _factors(scales: np.ndarray) -> np.ndarray:
    """Returns scales as float32. A scale of one byte is a biased exponent."""
    if scales.dtype == np.uint8:
        return np.exp2(scales.astype(np.float32) - 127)
    return scales.astype(np.float32)


class DequantizedReader:
    """Reads quantized tensors as plain ones, listed as bfloat16, in which their publishers ran them.

    `settings` is the config's quantization_config.
    """

    def __init__(self, stored: Reader, settings: Mapping[str, Any]) -> None:
        self._stored = stored
        found = stored.list()
        self._tensors = {name: info for name, info in found.items() if not name.endswith(_ACTIVATION_SCALES)}
        self._fp8_blocks: dict[str, tuple[int, ...]] = {}
        for name, (shape, dtype) in found.items():
            if dtype.startswith("float8") and name + _FP8_SCALE in self._tensors:
                scales = self._tensors.pop(name + _FP8_SCALE)
                self._tensors[name] = TensorInfo(shape, "bfloat16")
                self._fp8_blocks[name] = _block_of(name, shape, scales.shape, settings.get("weight_block_size"))
            plain = name.removesuffix(_MX_BLOCKS)
            if plain != name and dtype == "uint8" and plain + _MX_SCALES in self._tensors:
                scales = self._tensors.pop(plain + _MX_SCALES)
                if len(shape) != 4 or shape != (*scales.shape, _MX_GROUP // 2):
                    raise InputError(f"{name} has the shape {shape}, which is no MXFP4 for scales of {scales.shape}.")
                del self._tensors[name]
                self._tensors[plain] = TensorInfo((shape[0], shape[2] * _MX_GROUP, shape[1]), "bfloat16")

    def list(self) -> dict[str, TensorInfo]:
        """Returns the dequantized tensors, without their scales."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a tensor, in float32 if it is stored quantized."""
        if name in self._fp8_blocks:
            return self._from_fp8(name, bounded(slices, self._tensors[name].shape))
        if name not in self._stored.list():
            return self._from_mxfp4(name, bounded(slices, self._tensors[name].shape))
        return self._stored.read(name, slices)

    def _from_fp8(self, name: str, region: Slices) -> np.ndarray:
        """Multiplies each block of weights by its scale."""
        block = self._fp8_blocks[name]
        scales = name + _FP8_SCALE
        grid = tuple(slice(x.start // n, -(-x.stop // n)) for x, n in zip(region, block, strict=True))
        is_single = np.prod(self._stored.list()[scales].shape) == 1
        factors = _factors(self._stored.read(scales, () if is_single else grid)).reshape(extent(grid))
        for axis, (span, size) in enumerate(zip(region, block, strict=True)):
            factors = factors.take(np.arange(span.start, span.stop) // size - grid[axis].start, axis)
        codes = self._stored.read(name, region)
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)  # A lookup is faster than a cast.
        return values[codes.view(np.uint8)] * factors

    def _from_mxfp4(self, name: str, region: Slices) -> np.ndarray:
        """Converts [experts, outputs, groups of inputs, bytes] to [experts, inputs, outputs]."""
        experts, inputs, outputs = region
        groups = slice(inputs.start // _MX_GROUP, -(-inputs.stop // _MX_GROUP))
        factors = _factors(self._stored.read(name + _MX_SCALES, (experts, outputs, groups)))
        values = _PAIRS[self._stored.read(name + _MX_BLOCKS, (experts, outputs, groups))] * factors[..., None, None]
        first = groups.start * _MX_GROUP
        return values.reshape(*values.shape[:2], -1)[..., inputs.start - first : inputs.stop - first].swapaxes(1, 2)


def _block_of(name: str, shape: tuple[int, ...], grid: tuple[int, ...], stated: Any) -> tuple[int, ...]:
    """Returns the stated block size if it explains the scales (a last block may be short), or else one that divides."""
    grid = (1,) * len(shape) if np.prod(grid) == 1 else grid
    stated = stated if isinstance(stated, list) and all(type(n) is int and n > 0 for n in stated) else [128, 128]
    block = (*[1] * len(shape), *stated)[-len(shape) :]
    if grid == tuple(-(-size // n) for size, n in zip(shape, block, strict=False)):
        return block
    if len(grid) == len(shape) and all(n and size % n == 0 for size, n in zip(shape, grid, strict=True)):
        return tuple(size // n for size, n in zip(shape, grid, strict=True))
    raise InputError(
        f"{name} has the shape {shape} and scales of {grid}, which weight_block_size={stated} cannot give."
    )
