"""Sharding by name: the rules that map an array's logical axes onto the mesh. The planner and the engine share them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from maxdeck import templates
from maxdeck.engine.config.axes import AXES
from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.notices import notice

MeshAxes = tuple[str, ...]
Parts = list[MeshAxes]  # For each axis of an array.
Rules = tuple[tuple[str, MeshAxes], ...]

LARGE = 2**18  # Elements in one layer's array.
WIDE = ("heads", "kv_heads", "mlp", "vocab")  # What tensor parallelism divides.
_TENSOR = ("tensor_sequence", "tensor")
_ALLOWED = {  # For the other names, any axis that the replicas of DiLoCo share.
    "batch": AXES,
    "length": ("data", "fsdp", "context", "expert", "sequence"),
}
_MAXTEXT_SPELLING = {"stage": "pipeline", "exp": "expert"}


@cache
def _table() -> dict[str, Any]:
    return parse_yaml((templates.FOLDER / "sharding.yml").read_text(), "sharding.yml")


def _ordered(axes: Iterable[str]) -> MeshAxes:
    """With the pipeline's last, entering it only gathers rows from neighbours."""
    return tuple(sorted(set(axes), key=lambda axis: (axis == "pipeline", AXES.index(axis))))


def read_rules(config: ParallelConfig | None = None) -> Rules:
    config = config or ParallelConfig()
    named = _table()["named"]
    if (name := config.custom_mesh_and_rule.removesuffix(".yml")) and name not in named:
        notice(f"custom_mesh_and_rule={name} has no effect. The rule sets are: {', '.join(named)}.")
    rules = _table()["default"] | named.get(name, {}) | _own_rules(dict(reversed(config.logical_axis_rules)))
    if shared := set(rules["batch"]) & set(rules["length"]):
        raise InputError(
            f"logical_axis_rules gives {short_list(sorted(shared))} to both batch and length. Remove it from one."
        )
    return tuple((name, _ordered(axes)) for name, axes in rules.items())


def _own_rules(given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """What is not ours is passed over, since people bring MaxText's files."""
    if any(name.startswith("activation_") for name in given):
        notice("logical_axis_rules has no effect: these are MaxText's axes. docs/parallelism.md lists maxdeck's.")
        return {}
    rules: dict[str, list[str]] = {}
    unknown = []
    known = _table()["default"]
    for name, axes in given.items():
        name = _MAXTEXT_SPELLING.get(name, name)
        axes = [_MAXTEXT_SPELLING.get(axis, axis) for axis in axes]
        allowed = _ALLOWED.get(name, AXES[1:]) if name in known else ()
        unknown += [f"{name}: {axis}" for axis in axes if axis not in allowed] if name in known else [name]
        rules |= {name: [axis for axis in axes if axis in allowed]} if name in known else {}
    if unknown:
        notice(f"In logical_axis_rules these have no effect: {short_list(unknown)}. Its names are {', '.join(known)}.")
    return rules


def swapping_axes(length_axes: MeshAxes, strategy: str) -> MeshAxes:
    """Those that divide the heads instead of the tokens, within attention. They are always the last."""
    return tuple(axis for axis in length_axes if axis == "sequence" or strategy == "ulysses")


@dataclass(frozen=True)
class Sharding:
    mesh: tuple[tuple[str, int], ...]
    rules: Rules

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.mesh)

    @cached_property
    def at_rest(self) -> dict[str, MeshAxes]:
        """For weights and optimizer state."""
        return {name: tuple(axis for axis in axes if self.sizes[axis] > 1) for name, axes in self.rules}

    @cached_property
    def in_use(self) -> dict[str, MeshAxes]:
        """For activations, caches, and weights while they are multiplied."""
        rules = self.at_rest
        tokens = {*rules["batch"], *rules["length"]}
        tensor = {*_TENSOR} - {*rules["batch"]}
        wide = {name: tuple(x for x in rules[name] if x in tensor) for name in WIDE}
        return wide | {
            "batch": rules["batch"],
            "length": rules["length"],
            "residual": rules["length"] + ("tensor_sequence",) * (self.size(tensor - {"tensor"}) > 1),
            "expert": tuple(axis for axis in rules["expert"] if axis in tokens & {"context", "expert", "sequence"}),
        }

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(map(self.sizes.__getitem__, axes))

    def ways(self, name: str) -> int:
        return self._ways.get(name, 1)

    @cached_property
    def _ways(self) -> dict[str, int]:
        return {name: self.size(axes) for name, axes in self.in_use.items()}

    def padded_rows(self, rows: int, microbatches: int) -> int:
        """With the empty ones that give every device as many in each microbatch."""
        return rows + -rows % (self.ways("batch") * microbatches)

    def without(self, axis: str) -> "Sharding":
        """As one stage of the pipeline, or one replica of DiLoCo, sees the mesh."""
        rules = tuple((name, tuple(other for other in axes if other != axis)) for name, axes in self.rules)
        return replace(self, rules=rules + (("layers", (axis,)),) * (axis == "pipeline"))

    def used(self, shape: Sequence[int], names: Sequence[str | None]) -> Parts:
        parts: Parts = [()] * len(shape)
        for index, (_, name) in enumerate(zip(shape, names, strict=True)):
            if name in self.in_use:
                self.spread(parts, shape, self.in_use[name], [index])
        return parts

    def stored(self, shape: Sequence[int], names: Sequence[str]) -> Parts:
        """The width takes its mesh axes last. A large array puts those that it cannot take on another axis."""
        parts: Parts = [()] * len(shape)
        for index, name in enumerate(names):
            if name in self.at_rest and name != "embed":
                self.spread(parts, shape, self.at_rest[name], [index])
        own = range("layers" in names, len(shape))
        others = own if math.prod(shape[own.start :]) >= LARGE else ()
        # A table is cut into rows: a TPU would copy narrow columns, and their moments, into another layout each step.
        preferred = [n for name in ("vocab", "embed") for n in own if names[n] == name and "embed" in names]
        return self.spread(parts, shape, self.at_rest["embed"], [*preferred, *others])

    def spread(self, parts: Parts, shape: Sequence[int], axes: Iterable[str], among: Sequence[int]) -> Parts:
        """Adds each mesh axis that is still free to the first of `among` that it divides, or else to none."""
        for axis in axes:
            for index in among if self.sizes[axis] > 1 and axis not in sum(parts, ()) else ():
                if shape[index] % self.size((*parts[index], axis)) == 0:
                    parts[index] += (axis,)
                    break
        return parts
