"""Weight tables: which outside tensor holds each of ours. A table is data, and serves both directions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from maxdeck.engine.layers.link import Change, Link, Shape


@dataclass(frozen=True)
class Row:
    """Our name, theirs, and `their axes -> our axes` in einops' notation, with no brackets on our side.

    `{n}` stands for a layer's index, and `{a,b}` writes several rows at once. If only our name has such a list,
    their one tensor is ours joined, and the first axis on our side picks the part. With `{e}` in their name, they
    have a tensor for each index of our first axis, which `axes` leaves out. `also` lists other names under which
    the tensor may be stored. A row for a weight that the model does not have is passed over.
    """

    ours: str
    theirs: str
    axes: str = ""
    also: tuple[str, ...] = ()
    change: Change = Change()  # noqa: RUF009 (frozen)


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


def _spell_out(name: str) -> list[str]:
    listed = re.search(r"\{([^{}]*,[^{}]*)\}", name)
    return [name.replace(listed[0], part) for part in listed[1].split(",")] if listed else [name]


class Table:
    """`optional_prefix` is left off every name by files that were saved without the model's head.

    `settings` are what the other program must be told, for the tensors to mean there what ours mean here.
    """

    def __init__(
        self, *rows: Row | Ignore | Under, optional_prefix: str = "", settings: Mapping[str, Any] | None = None
    ) -> None:
        self.rows, self.optional_prefix, self.settings = Under("", "", *rows).rows, optional_prefix, settings or {}

    def ignores(self, theirs: str) -> bool:
        spellings = (theirs, self.optional_prefix + theirs)
        return any(fnmatchcase(name, row.theirs) for row in self.rows if isinstance(row, Ignore) for name in spellings)

    def links(self, shapes: Mapping[str, Shape]) -> Iterator[Link]:
        """For a model with these canonical names and shapes."""
        indices = sorted({part for name in shapes for part in name.split(".") if part.isdecimal()}, key=int)
        for row in (row for row in self.rows if isinstance(row, Row)):
            for n in indices if "{n}" in row.ours else [""]:
                ours, theirs = _spell_out(row.ours.replace("{n}", n)), _spell_out(row.theirs.replace("{n}", n))
                also = tuple(name.replace("{n}", n) for name in row.also)
                groups = [tuple(ours)] if len(theirs) == 1 else [(name,) for name in ours]
                for group, name in zip(groups, theirs, strict=True):
                    if (shape := shapes.get(group[0])) is None:
                        continue
                    if "{e}" not in name:
                        yield Link(group, name, also, row.axes, shape, row.change)
                    for e in range(shape[0]) if "{e}" in name else ():
                        yield Link(group, name.replace("{e}", str(e)), also, row.axes, shape[1:], row.change, e)
