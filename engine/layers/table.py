"""Weight tables: which outside tensor holds each of ours. A table is data, and serves both directions."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import einops
import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    """Our name, theirs, and `their axes -> our axes` in einops' notation, with no brackets on our side.

    `{n}` stands for a layer's index, and `{a,b}` writes several rows at once. If only our name has such a list,
    their one tensor is ours joined, and the first axis on our side picks the part. `also` lists other names under
    which the tensor may be stored. A row for a weight that the model does not have is passed over.
    """

    ours: str
    theirs: str
    axes: str = ""
    also: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ignore:
    """Outside tensors, by a glob, that we have no use for."""

    theirs: str
    reason: str


class Under:
    """Rows whose names share a prefix on each side."""

    def __init__(self, ours: str, theirs: str, *rows: "Row | Ignore | Under") -> None:
        def under(prefix: str, name: str) -> str:
            return f"{prefix}.{name}" if prefix else name

        self.rows: list[Row | Ignore] = []
        for row in (row for entry in rows for row in (entry.rows if isinstance(entry, Under) else [entry])):
            row = replace(row, theirs=under(theirs, row.theirs))
            if isinstance(row, Row):
                row = replace(row, ours=under(ours, row.ours), also=tuple(under(theirs, name) for name in row.also))
            self.rows.append(row)


@dataclass(frozen=True)
class Link:
    """A row, applied to one layer of one model."""

    ours: tuple[str, ...]
    theirs: str
    also: tuple[str, ...]
    axes: str
    our_shape: Shape

    def _sizes(self) -> dict[str, int]:
        shape = (len(self.ours), *self.our_shape) if len(self.ours) > 1 else self.our_shape
        return dict(zip(self.axes.split("->")[1].split(), shape, strict=True))

    @property
    def their_shape(self) -> Shape:
        if not self.axes:
            return self.our_shape
        groups = re.findall(r"\([^)]*\)|\w+", self.axes.split("->")[0])
        return tuple(math.prod(self._sizes()[axis] for axis in group.strip("()").split()) for group in groups)

    def to_ours(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """A view, so that a shard of a mapped file costs only its own bytes."""
        view = einops.rearrange(tensor, self.axes, **self._sizes()) if self.axes else tensor
        return view[self.ours.index(name)] if len(self.ours) > 1 else view

    def to_theirs(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        joined = np.stack(tensors) if len(self.ours) > 1 else tensors[0]
        return einops.rearrange(joined, " -> ".join(reversed(self.axes.split("->")))) if self.axes else joined


def _spell_out(name: str) -> list[str]:
    listed = re.search(r"\{([^{}]*,[^{}]*)\}", name)
    return [name.replace(listed[0], part) for part in listed[1].split(",")] if listed else [name]


class Table:
    """`optional_prefix` is left off every name by files that were saved without the model's head."""

    def __init__(self, *rows: Row | Ignore | Under, optional_prefix: str = "") -> None:
        self.rows, self.optional_prefix = Under("", "", *rows).rows, optional_prefix

    def ignores(self, theirs: str) -> bool:
        return any(fnmatchcase(theirs, row.theirs) for row in self.rows if isinstance(row, Ignore))

    def links(self, shapes: Mapping[str, Shape]) -> Iterator[Link]:
        """For a model with these canonical names and shapes."""
        indices = sorted({part for name in shapes for part in name.split(".") if part.isdecimal()}, key=int)
        for row in (row for row in self.rows if isinstance(row, Row)):
            for n in indices if "{n}" in row.ours else [""]:
                ours, theirs = _spell_out(row.ours.replace("{n}", n)), _spell_out(row.theirs.replace("{n}", n))
                also = tuple(name.replace("{n}", n) for name in row.also)
                groups = [tuple(ours)] if len(theirs) == 1 else [(name,) for name in ours]
                for group, their_name in zip(groups, theirs, strict=True):
                    if group[0] in shapes:
                        yield Link(group, their_name, also, row.axes, shapes[group[0]])

    def export(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        links = self.links({name: tensor.shape for name, tensor in tensors.items()})
        return {link.theirs: link.to_theirs([tensors[name] for name in link.ours]) for link in links}
