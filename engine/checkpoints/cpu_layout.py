"""Loads weights for decoding on one CPU device, with one copy of each value and no compiled program."""

import math
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from maxdeck.engine.checkpoints.reader import Reader, Shape, as_contiguous
from maxdeck.engine.checkpoints.restore import Specs
from maxdeck.engine.checkpoints.streaming import in_threads
from maxdeck.engine.layers.linear import Transposed
from maxdeck.engine.layers.state import ArraySpec

_ALIGNMENT = 64  # JAX copies a NumPy array unless its address is a multiple of this.


def read_for_cpu(reader: Reader, specs: Specs, transposed: Container[str]) -> dict[str, Any]:
    """Reads the arrays of `specs`, in their order, and those named in `transposed` as `Transposed`.

    Hugging Face stores kernels in that layout, so they need only a cast. The arrays cannot be donated.
    """
    buffers = {name: _buffer(spec, name in transposed) for name, spec in specs.items()}

    def copies() -> Iterator[Callable[[], None]]:
        for name, spec in specs.items():
            for layer, canonical_name in enumerate(spec.canonical_names):
                target = buffers[name][layer, ...] if spec.is_stacked else buffers[name]
                values = reader.read(canonical_name)
                yield partial(_copy, target, _inputs_last(values, spec) if name in transposed else values)

    list(in_threads(copies()))
    return {name: _on_device(buffer, specs[name], name in transposed) for name, buffer in buffers.items()}


def as_transposed(kernel: Array, spec: ArraySpec) -> Transposed:
    """Returns the `Transposed` of a kernel that is already on the CPU device."""
    buffer = _buffer(spec, True)
    _copy(buffer, _inputs_last(np.asarray(kernel), spec))
    return _on_device(buffer, spec, True)


def _transposed_shape(spec: ArraySpec) -> Shape:
    inputs = math.prod(spec.layer_shape[: spec.input_axes])
    outputs = math.prod(spec.layer_shape[spec.input_axes :])
    return *spec.struct.shape[: spec.is_stacked], outputs, inputs


def _buffer(spec: ArraySpec, is_transposed: bool) -> np.ndarray:
    size = spec.struct.size * spec.struct.dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    shape = _transposed_shape(spec) if is_transposed else spec.struct.shape
    return memory[start : start + size].view(spec.struct.dtype).reshape(shape)


def _inputs_last(kernel: np.ndarray, spec: ArraySpec) -> np.ndarray:
    """Returns a view of one layer's kernel, or of a stack of them, with the input axes after the output axes."""
    first = kernel.ndim - len(spec.layer_shape)
    return np.moveaxis(kernel, range(first, first + spec.input_axes), range(-spec.input_axes, 0))


def _copy(target: np.ndarray, values: np.ndarray) -> None:
    np.copyto(target.reshape(values.shape), as_contiguous(values, values.dtype.name), casting="unsafe")


def _on_device(buffer: np.ndarray, spec: ArraySpec, is_transposed: bool) -> Any:
    sharding = spec.struct.sharding
    if is_transposed:
        return Transposed(jax.device_put(buffer, sharding.update(spec=PartitionSpec()), may_alias=True))
    return jax.device_put(buffer, sharding, may_alias=True)
