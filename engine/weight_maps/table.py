"""Weight tables: which outside tensor holds each of ours. A table is data, and serves both directions."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.weight_maps.link import Change, Link, Shape, SideBySide

TO_HEADS = "(heads dim) embed -> embed heads dim"
FROM_HEADS = "embed (heads dim) -> heads dim embed"


@dataclass(frozen=True)
class Row:
    """Our name, theirs, and `their axes -> our axes` in einops' notation, with no brackets on our side.

    `{n}` stands for a layer's index, and `{a,b}` writes several rows at once. If only our name has such a list,
    their one tensor is ours joined: the first axis on our side picks the part or, given `groups`, parts of any
    size lie side by side `along` one of their axes, a share of each in each of that many groups. Their
    `axes` may then differ, with `;` between.

    With `{e}` in their name, they have a tensor for each index of our first axis, which `axes` leaves out, or for
    each of a number of `pieces` of it. `also` lists other names under which the tensor may be stored.
    `factor` names a vector of MaxText's that scales the rows of this tensor. Ours holds the product.

    A row is passed over if the model lacks its weight, or the one that it is `beside`. Of several rows for one weight,
    the first is written, and the first whose tensor is there, in its shape, is read.
    """

    ours: str
    theirs: str
    axes: str = ""
    also: tuple[str, ...] = ()
    change: Change = Change()  # noqa: RUF009 (frozen)
    groups: int | None = None
    along: int = 0
    pieces: int | None = None
    beside: str = ""
    factor: str = ""


@dataclass(frozen=True)
class Ignore:
    """Outside tensors, by a glob, that we have no use for."""

    theirs: str
    reason: str


@dataclass(frozen=True)
class Constant:
    """Whole numbers that they store and that the config settles. They are written, and checked when read."""

    theirs: str
    values: tuple[int, ...]


Entry = Row | Ignore | Constant


class Under:
    """Rows whose names share a prefix on each side."""

    def __init__(self, ours: str, theirs: str, *rows: "Entry | Under") -> None:
        def under(prefix: str, name: str) -> str:
            return f"{prefix}.{name}" if prefix and name else name

        self.rows: list[Entry] = []
        for row in (row for entry in rows for row in (entry.rows if isinstance(entry, Under) else [entry])):
            row = replace(row, theirs=under(theirs, row.theirs))
            if isinstance(row, Row):
                also = tuple(under(theirs, name) for name in row.also)
                row = replace(row, ours=under(ours, row.ours), also=also, beside=under(ours, row.beside))
                row = replace(row, factor=under(theirs, row.factor))
            self.rows.append(row)


def beside(name: str, *rows: Entry) -> Under:
    """Rows for only those layers that have this weight."""
    return Under("", "", *(replace(row, beside=name) for row in rows if isinstance(row, Row)))


def spell_out(name: str) -> list[str]:
    listed = re.search(r"\{([^{}]*,[^{}]*)\}", name)
    return [name.replace(listed[0], part) for part in listed[1].split(",")] if listed else [name]


class Table:
    """`optional_prefix` is left off every name by files that were saved without the model's head.

    `settings` are what the other program must be told, for the tensors to mean there what ours mean here.
    `scanning` is how MaxText stacks the layers, and `collections` where it keeps those tensors, by the ends of their
    names, that are no parameters there.
    """

    def __init__(
        self,
        *rows: Entry | Under,
        optional_prefix: str = "",
        settings: Mapping[str, Any] | None = None,
        scanning: Scanning | None = None,
        collections: Mapping[str, str] | None = None,
    ) -> None:
        self.scanning = scanning or Scanning()
        self.collections = collections or {}
        self.rows = Under("", "", *rows).rows
        self.optional_prefix = optional_prefix
        self.settings = settings or {}

    @property
    def constants(self) -> dict[str, tuple[int, ...]]:
        return {row.theirs: row.values for row in self.rows if isinstance(row, Constant)}

    def ignores(self, theirs: str) -> bool:
        globs = (row.theirs.replace("{n}", "*") for row in self.rows if isinstance(row, Ignore))
        return any(fnmatchcase(name, glob) for glob in globs for name in (theirs, self.optional_prefix + theirs))

    def links(self, shapes: Mapping[str, Shape], stored: Mapping[str, Any] = {}) -> Iterator[Link | SideBySide]:
        """For a model with these canonical names and shapes, and files with these tensors."""

        def misfit(links: list[Link | SideBySide]) -> tuple[bool, bool]:
            found = stored.get(links[0].theirs) or stored.get(links[0].theirs.removeprefix(self.optional_prefix))
            return found is None, hasattr(found, "shape") and found.shape != links[0].their_shape  # type: ignore[union-attr]

        placed: set[str] = set()
        for links in sorted(self.candidates(shapes), key=misfit):
            if placed.isdisjoint(links[0].ours):
                placed.update(links[0].ours)
                yield from links

    def candidates(self, shapes: Mapping[str, Shape]) -> Iterator[list[Link | SideBySide]]:
        """Yields the links of every row that fits, including alternative rows for the same weight."""
        indices = sorted({part for name in shapes for part in name.split(".") if part.isdecimal()}, key=int)
        for row in (row for row in self.rows if isinstance(row, Row)):
            for n in indices if "{n}" in row.ours else [""]:
                if row.beside and row.beside.replace("{n}", n) not in shapes:
                    continue
                ours = spell_out(row.ours.replace("{n}", n))
                theirs = spell_out(row.theirs.replace("{n}", n))
                also = tuple(name.replace("{n}", n) for name in row.also)
                groups = [tuple(ours)] if len(theirs) == 1 else [(name,) for name in ours]
                for group, name in zip(groups, theirs, strict=True):
                    if all(part in shapes for part in group):
                        whole = Link(group, name, also, row.axes, shapes[group[0]], row.change)
                        if links := _links(row, replace(whole, factor=row.factor.replace("{n}", n)), shapes):
                            yield links


def _links(row: Row, whole: Link, shapes: Mapping[str, Shape]) -> list[Link | SideBySide]:
    """None, if the row's axes do not fit: layers of different kinds may use one name."""
    rows, *rest = whole.our_shape or (1,)
    if row.groups:
        parts = zip(whole.ours, itertools.cycle(row.axes.split(";")))
        links = [replace(whole, ours=(name,), axes=axes, our_shape=shapes[name]) for name, axes in parts]
        return [SideBySide(tuple(links), row.groups, row.along)] if all(link.fits for link in links) else []
    if "{e}" not in whole.theirs:
        links = [whole]
    elif row.pieces:
        size = -(-rows // row.pieces)
        links = [replace(whole, our_shape=(min(size, rows - at), *rest), start=at) for at in range(0, rows, size)]
    else:
        links = [replace(whole, our_shape=tuple(rest), index=e) for e in range(rows)]
    return (
        [replace(link, theirs=link.theirs.replace("{e}", str(e))) for e, link in enumerate(links)]
        if links[0].fits
        else []
    )
