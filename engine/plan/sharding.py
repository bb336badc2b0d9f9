"""Maps an array's logical axes onto the mesh by rules, which the planner and the engine share."""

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
    """Sorts mesh axes with the pipeline's last, so that entering a pipeline only gathers rows from neighbours."""
    return tuple(sorted(set(axes), key=lambda axis: (axis == "pipeline", AXES.index(axis))))


def read_rules(config: ParallelConfig | None = None) -> Rules:
    """Returns the default axis rules, overridden by the named rule set and then by `logical_axis_rules`."""
    config = config or ParallelConfig()
    named = _table()["named"]
    name = config.custom_mesh_and_rule.removesuffix(".yml")
    if name and name not in named:
        notice(f"custom_mesh_and_rule={name} has no effect. The rule sets are: {', '.join(named)}.")
    rules = _table()["default"] | named.get(name, {}) | _own_rules(dict(reversed(config.logical_axis_rules)))
    if shared := set(rules["batch"]) & set(rules["length"]):
        raise InputError(
            f"logical_axis_rules gives {short_list(sorted(shared))} to both batch and length. Remove it from one."
        )
    return tuple((name, _ordered(axes)) for name, axes in rules.items())


def _own_rules(given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns the user's rules. Unknown names only give a notice, since people bring MaxText's config files."""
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


def ulysses_mesh_axes(length_axes: MeshAxes, strategy: str | None = None) -> MeshAxes:
    """Returns the length axes that shard heads instead of tokens in attention (Ulysses). They come last."""
    return tuple(axis for axis in length_axes if axis == "sequence" or strategy == "ulysses")


@dataclass(frozen=True)
class Sharding:
    """Combines a mesh's axis sizes with the axis rules, to give any array's partitioning."""

    mesh: tuple[tuple[str, int], ...]
    rules: Rules

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns the size of each mesh axis."""
        return dict(self.mesh)

    @cached_property
    def at_rest(self) -> dict[str, MeshAxes]:
        """Returns the mesh axes of each logical axis, for stored weights and optimizer state."""
        return {name: tuple(axis for axis in axes if self.sizes[axis] > 1) for name, axes in self.rules}

    @cached_property
    def in_use(self) -> dict[str, MeshAxes]:
        """Returns the mesh axes of each logical axis, for activations, caches, and weights in a matmul."""
        rules = self.at_rest
        tokens = {*rules["batch"], *rules["length"]}
        tensor = {*_TENSOR} - {*rules["batch"]}
        wide = {name: tuple(x for x in rules[name] if x in tensor) for name in WIDE}
        sequence_parallel = ("tensor_sequence",) if self.size(tensor - {"tensor"}) > 1 else ()
        return wide | {
            "batch": rules["batch"],
            "length": rules["length"],
            "residual": rules["length"] + sequence_parallel,
            "expert": tuple(axis for axis in rules["expert"] if axis in tokens & {"context", "expert", "sequence"}),
        }

    def size(self, axes: Iterable[str]) -> int:
        """Returns the product of these mesh axes' sizes."""
        return math.prod(map(self.sizes.__getitem__, axes))

    def ways(self, name: str) -> int:
        """Returns the number of shards of a logical axis during computation."""
        return self._ways.get(name, 1)

    @cached_property
    def _ways(self) -> dict[str, int]:
        return {name: self.size(axes) for name, axes in self.in_use.items()}

    def padded_rows(self, rows: int, microbatches: int) -> int:
        """Rounds a batch's rows up, so that every device has the same number in each microbatch."""
        return rows + -rows % (self.ways("batch") * microbatches)

    def without(self, axis: str) -> "Sharding":
        """Returns the sharding within one pipeline stage or DiLoCo replica, whose rules lack that mesh axis."""
        rules = tuple((name, tuple(other for other in axes if other != axis)) for name, axes in self.rules)
        if axis == "pipeline":
            rules += (("layers", (axis,)),)
        return replace(self, rules=rules)

    def used(self, shape: Sequence[int], names: Sequence[str | None]) -> Parts:
        """Returns the mesh axes of each of an array's axes during computation."""
        parts: Parts = [()] * len(shape)
        for index, (_, name) in enumerate(zip(shape, names, strict=True)):
            if name in self.in_use:
                self.spread(parts, shape, self.in_use[name], [index])
        return parts

    def stored(self, shape: Sequence[int], names: Sequence[str]) -> Parts:
        """Returns the mesh axes of each of a stored weight's axes.

        The `embed` rule is applied last. A large array puts the mesh axes that do not divide its `embed` axis on
        another.
        """
        parts: Parts = [()] * len(shape)
        for index, name in enumerate(names):
            if name in self.at_rest and name != "embed":
                self.spread(parts, shape, self.at_rest[name], [index])
        own = range("layers" in names, len(shape))
        others = own if math.prod(shape[own.start :]) >= LARGE else ()
        # A table is sharded by rows: a TPU would copy narrow columns, and their moments, into another layout each step.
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
