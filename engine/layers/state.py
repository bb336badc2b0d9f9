"""Keeps a model's arrays in a flat dict by name, separately from its structure.

A model is built without values, and `bind` joins the two. A run holds scanned layers stacked in one array
(`layers.0-31.mlp.up.kernel`). External formats and initialization use canonical names, which have one array per layer
(`layers.7.mlp.up.kernel`).
"""

import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from maxdeck.engine.layers.base import Initializer
from maxdeck.engine.layers.random_normal import normal_on_host
from maxdeck.engine.layers.stack import label
from maxdeck.kernels.low_precision import quantize_weight

Arrays = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class ArraySpec:
    """Describes one of a model's arrays: its shape, sharding, canonical names, role and initializer."""

    struct: jax.ShapeDtypeStruct  # This includes the sharding.
    canonical_names: tuple[str, ...]
    is_stacked: bool
    role: str
    mean: float = 0.0
    std: float = 0.0
    draw: Initializer | None = None
    is_by_expert: bool = False
    input_axes: int = 1

    @property
    def matrix_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the input axes and the output axes of a matmul. Any axes before them are layers and experts."""
        first = self.is_stacked + self.is_by_expert
        axes = tuple(range(first, self.struct.ndim))
        return axes[: self.input_axes], axes[self.input_axes :]

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """Returns the shape of one layer's array."""
        return self.struct.shape[1:] if self.is_stacked else self.struct.shape


def quantized_struct(spec: ArraySpec, quantization: str) -> Any:
    """Returns the abstract quantized array for a matrix, or `spec.struct` if it is not to be quantized.

    Its values and scales are sharded like the matrix, along each axis where that divides evenly.
    """
    if not quantization or spec.role != "matrix":
        return spec.struct
    sharding = spec.struct.sharding
    parts = [*sharding.spec]
    shard = sharding.shard_shape(spec.struct.shape)

    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sizes = zip(parts, leaf.shape, spec.struct.shape, shard, strict=False)
        even = PartitionSpec(*(None if size % (whole // own) else part for part, size, whole, own in sizes))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding.update(spec=even))

    return jax.tree.map(placed, quantize_weight.eval_shape(spec.struct, spec.matrix_axes[0], quantization))


def quantized_array(array: Array, spec: ArraySpec, quantization: str) -> Any:
    """Quantizes a matrix as `quantized_struct` describes. Any other array is returned as it is."""
    struct = quantized_struct(spec, quantization)
    if struct is spec.struct:
        return array
    quantize = jax.jit(quantize_weight, static_argnums=(1, 2), out_shardings=jax.tree.map(lambda x: x.sharding, struct))
    return quantize(array, spec.matrix_axes[0], quantization)


def variables(model: nnx.Module) -> dict[str, Any]:
    """Returns the model's variables by their dotted paths."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}


def array_specs(model: nnx.Module) -> dict[str, ArraySpec]:
    """Returns the spec of each array of a model that has no values yet."""
    specs = {}
    for name, variable in variables(model).items():
        layers = variable.layers
        names = [name.replace(f".{label(layers)}.", f".{n}.", 1) for n in layers] if layers else [name]
        specs[name] = ArraySpec(
            struct=variable.get_value(),
            canonical_names=tuple(names),
            is_stacked=bool(layers),
            role=variable.role,
            mean=variable.mean,
            std=variable.std,
            draw=variable.draw,
            is_by_expert=len(variable.axes) > 1 and variable.axes[0] == "expert",
            input_axes=variable.input_axes,
        )
    return specs


def by_canonical_name(specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """Maps each canonical name to the spec of the array that holds it."""
    return {name: spec for spec in specs.values() for name in spec.canonical_names}


def canonical_shapes(specs: Mapping[str, ArraySpec]) -> dict[str, tuple[int, ...]]:
    """Maps each canonical name to the shape of its one-layer array."""
    return {name: spec.layer_shape for name, spec in by_canonical_name(specs).items()}


def canonical_arrays(specs: Mapping[str, ArraySpec], arrays: Mapping[str, Array]) -> dict[str, np.ndarray]:
    """Copies `arrays` to the host and unstacks them into one array per canonical name."""
    stacks = {
        name: np.asarray(array) if specs[name].is_stacked else [np.asarray(array)] for name, array in arrays.items()
    }
    return {
        n: layer for name, stack in stacks.items() for n, layer in zip(specs[name].canonical_names, stack, strict=True)
    }


def bind(model: Module, arrays: Mapping[str, Array]) -> Module:
    """Returns a copy of the model that holds these values."""
    bound = jax.tree.map(lambda leaf: leaf, model)
    for name, variable in variables(bound).items():
        variable.set_value(arrays[name])
    return bound


def arrays_of(model: nnx.Module) -> Arrays:
    """Returns the arrays of a bound model by name."""
    return {name: variable.get_value() for name, variable in variables(model).items()}


def initial_arrays(specs: Mapping[str, ArraySpec], seed: int) -> Arrays:
    """Initializes the arrays. Values depend only on the seed and the canonical name, not on scan or the mesh."""

    def key_of(name: str) -> np.ndarray:
        return np.frombuffer(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8], "<u4")

    recipes = {
        name: (spec.struct, spec.layer_shape, spec.mean, spec.std, spec.draw)
        for name, spec in specs.items()
        if not _is_faster_on_host(spec)
    }
    with ThreadPoolExecutor() as pool:  # Compile in parallel, then run in an order that all hosts share.
        list(pool.map(lambda recipe: _initializer(*recipe), set(recipes.values())))

    def first_values(name: str, spec: ArraySpec) -> Array:
        keys = np.stack([*map(key_of, spec.canonical_names)])
        return _initializer(*recipes[name])(keys) if name in recipes else _drawn_on_host(spec, keys)

    return {name: first_values(name, spec) for name, spec in specs.items()}


def _is_on_cpu(struct: jax.ShapeDtypeStruct) -> bool:
    return next(iter(struct.sharding.device_set)).platform == "cpu"


def _is_faster_on_host(spec: ArraySpec) -> bool:
    """Returns whether the array is so small that a CPU would take longer to compile its initializer than to run it."""
    return _is_on_cpu(spec.struct) and not spec.draw and math.prod(spec.layer_shape) <= 2**24


def _drawn_on_host(spec: ArraySpec, keys: np.ndarray) -> Array:
    """Returns the values of `_initializer`, up to rounding, without compiling a program for this shape."""
    layers = np.zeros((len(keys), *spec.layer_shape), spec.struct.dtype)  # Its pages cost nothing until written.
    sharding = spec.struct.sharding
    for index, key in enumerate(keys if spec.std or spec.mean else ()):
        layers[index] = spec.mean + spec.std * normal_on_host(key, spec.layer_shape) if spec.std else spec.mean
    values = layers.reshape(spec.struct.shape)
    shared = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    # A step cannot update in place what shares NumPy's memory, and would hold it twice.
    copies = jax.device_put([shard.data for shard in shared.addressable_shards], may_alias=False)
    return jax.make_array_from_single_device_arrays(values.shape, sharding, copies)


@cache
def _initializer(
    struct: jax.ShapeDtypeStruct, layer_shape: tuple[int, ...], mean: float, std: float, special: Initializer | None
) -> jax.stages.Compiled:
    def draw(bits: Array) -> Array:
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        if special:
            return special(key, layer_shape)
        if std == 0:
            return jnp.full(layer_shape, mean)
        return mean + std * jax.random.normal(key, layer_shape)

    def initialize_weights(keys: Array) -> Array:
        return jax.vmap(draw)(keys).reshape(struct.shape).astype(struct.dtype)

    keys = jax.ShapeDtypeStruct((struct.shape[0] if struct.shape != layer_shape else 1, 2), np.uint32)
    lowered = jax.jit(initialize_weights, out_shardings=struct.sharding).lower(keys)
    # LLVM's full optimization would take longer than the initializer runs.
    options: Any = {"xla_backend_optimization_level": 1} if _is_on_cpu(struct) else None
    return lowered.compile(options)
