"""Learning to initialise: a student's matrix is its teacher's, with a trained linear map on each axis that differs.

The model holds the products, so a checkpoint is a plain model. The maps are part of the optimizer's state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.layers.state import Arrays, ArraySpec, array_specs
from maxdeck.engine.train.optimizers.base import Optimizer, Slots
from maxdeck.engine.train.step import Trainer, TrainState
from maxdeck.kernels.low_precision import unpacked_weight

_MAP = "map"
_MAPPED_ROLES = ("matrix", "embedding", "router")  # For a vector, a map would only be a larger way to write it.


class Layer(NamedTuple):
    """One of the teacher's tensors."""

    array: str
    place: int | None  # In a stack of layers.
    shape: tuple[int, ...]


def spread(theirs: int, ours: int) -> np.ndarray:
    """Evenly, so that rotary pairs and their frequencies stay, and a query head keeps its keys."""
    return np.arange(ours) * theirs // ours


def _first_map(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.nn.one_hot(spread(*shape), shape[0], axis=0)


def teachers_layers(
    ours: Mapping[str, ArraySpec], theirs: Mapping[str, ArraySpec], depths: tuple[int, int]
) -> dict[str, list[Layer]]:
    """For each of the student's arrays that the teacher has a tensor for in every layer."""
    stored = {
        canonical: Layer(name, n if spec.is_stacked else None, spec.layer_shape)
        for name, spec in theirs.items()
        for n, canonical in enumerate(spec.canonical_names)
    }
    stored.setdefault("unembed.table", stored["embed.table"])
    taken = np.linspace(0, depths[1] - 1, depths[0]).round().astype(int)  # The first and the last are among them.

    def counterpart(canonical: str) -> Layer | None:
        first, index, *rest = canonical.split(".")
        return stored.get(".".join([first, str(taken[int(index)]), *rest]) if first == "layers" else canonical)

    found = {name: [*filter(None, map(counterpart, spec.canonical_names))] for name, spec in ours.items()}
    return {
        name: layers
        for name, layers in found.items()
        if len(layers) == len(ours[name].canonical_names)
        and [len(shape) for shape in {x.shape for x in layers}] == [len(ours[name].layer_shape)]
        and ours[name].struct.dtype.kind != "i"  # A table of experts may name some that the student lacks.
    }


def projected(teacher: Arrays, layers: list[Layer], spec: ArraySpec, maps: Mapping[int, Array]) -> Array:
    """An axis without a map is sampled as a new map would. Tokens and positions keep their rows."""

    def one(layer: Layer) -> Array:
        stored = teacher[layer.array]
        return unpacked_weight(stored if layer.place is None else jax.tree.map(lambda x: x[layer.place], stored))

    x = jnp.stack([*map(one, layers)]).astype(jnp.float32)
    for axis, (theirs, ours) in enumerate(zip(layers[0].shape, spec.layer_shape, strict=True)):
        if axis in maps:
            stacked = maps[axis].reshape(-1, theirs, ours)
            x = jnp.einsum("l...t,lts->l...s", jnp.moveaxis(x, axis + 1, -1), stacked)
            x = jnp.moveaxis(x, -1, axis + 1)
        elif theirs != ours:
            rows = np.minimum(np.arange(ours), theirs - 1) if _is_by_id(spec, axis) else spread(theirs, ours)
            x = jnp.take(x, rows, axis + 1)
    return jax.lax.with_sharding_constraint(x.reshape(spec.struct.shape), spec.struct.sharding)


def _is_by_id(spec: ArraySpec, axis: int) -> bool:
    return spec.role == "embedding" and axis == 0


@dataclass(frozen=True, kw_only=True)
class ProjectingTrainer(Trainer):
    """Its `frozen` arrays are the teacher's. Inside it, the map of a weight's axis 1 is a weight named `NAME/1`."""

    sources: Mapping[str, list[Layer]]

    def first_arrays(self, teacher: Arrays) -> Arrays:
        def first(name: str, spec: ArraySpec, needed: Arrays) -> Array:
            return projected(needed, self.sources[name], spec, {}).astype(spec.struct.dtype)

        return {
            name: jax.jit(partial(first, name, spec))({x.array: teacher[x.array] for x in self.sources[name]})
            for name, spec in array_specs(self.model).items()
            if name in self.sources
        }

    @cached_property
    def maps(self) -> dict[str, ArraySpec]:
        found = {}
        for name, spec in self.optimizer.specs.items():
            theirs = self.sources[name][0].shape if name in self.sources and spec.role in _MAPPED_ROLES else ()
            for axis, sizes in enumerate(zip(theirs, spec.layer_shape, strict=False)):
                if sizes[0] != sizes[1] and not _is_by_id(spec, axis):
                    shape = (*spec.struct.shape[: spec.is_stacked], *sizes)
                    sharding = self.layout.stored(shape, ("layers", "embed", "adapter")[-len(shape) :])
                    struct = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
                    found[f"{name}/{axis}"] = ArraySpec(
                        struct, spec.canonical_names, spec.is_stacked, _MAP, draw=_first_map
                    )
        return found

    @cached_property
    def _inner(self) -> Optimizer:
        mapped = {name.partition("/")[0] for name in self.maps}
        plain = {name: spec for name, spec in self.optimizer.specs.items() if name not in mapped}
        return replace(self.optimizer, specs=plain | self.maps)

    def slot_specs(self) -> dict[str, dict[str, ArraySpec]]:
        return _by_weight(self._inner.slot_specs() | {_MAP: self.maps})

    def _apply(self, state: TrainState, frozen: Any, gradients: Arrays) -> tuple[Arrays, Slots, Arrays]:
        def weights_of(trained: Arrays) -> Arrays:
            def one(name: str, spec: ArraySpec) -> Array:
                maps = {n: trained[f"{name}/{n}"] for n in range(spec.struct.ndim) if f"{name}/{n}" in trained}
                return projected(frozen, self.sources[name], spec, maps) if maps else trained[name]

            return {name: one(name, spec).astype(jnp.float32) for name, spec in self.optimizer.specs.items()}

        slots = _by_map(state.slots)
        trained = {n: x for n, x in state.weights.items() if n in self._inner.specs} | slots.pop(_MAP, {})
        (slopes,) = jax.vjp(weights_of, jax.tree.map(lambda x: x.astype(jnp.float32), trained))[1](gradients)
        trained, slots, logged = self._inner.update(trained, slots, slopes, state.step)
        weights = {name: x.astype(state.weights[name].dtype) for name, x in weights_of(trained).items()}
        return weights, _by_weight(slots | {_MAP: {name: trained[name] for name in self.maps}}), logged


def _by_weight(slots: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """A checkpoint knows only the model's names, so the axis goes into that of the slot: `mu_axis1`."""
    found: dict[str, dict[str, Any]] = {}
    for slot, arrays in slots.items():
        for name, x in arrays.items():
            weight, _, axis = name.partition("/")
            found.setdefault(f"{slot}_axis{axis}" if axis else slot, {})[weight] = x
    return found


def _by_map(slots: Slots) -> Slots:
    found: Slots = {}
    for title, arrays in slots.items():
        slot, _, axis = title.partition("_axis")
        found.setdefault(slot, {}).update({f"{name}/{axis}" if axis else name: x for name, x in arrays.items()})
    return found
