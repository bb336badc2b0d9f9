"""Defines weight tables, which say which external tensor holds each maxdeck parameter.

A table is data, and serves both import and export. "Ours" is maxdeck's side, and "theirs" is the external format's.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.weight_maps.link import Change, ConcatenatedLink, Link, Shape

TO_HEADS = "(heads dim) embed -> embed heads dim"
FROM_HEADS = "embed (heads dim) -> heads dim embed"


@dataclass(frozen=True)
class Row:
    """Maps a parameter to an external tensor. `axes` is an einops pattern, `their axes -> our axes`.

    Our side of the pattern has no parentheses. In names, `{n}` stands for a layer's index, and `{a,b}` writes several
    rows at once. If only our name has such a list, their one tensor is our parameters fused. The first axis on our
    side of the pattern then selects the parameter. Alternatively, with `groups`, parameters of any size are
    concatenated along their axis `along`, in that many groups that each hold a slice of every parameter. Each may then
    have its own pattern in `axes`, separated by `;`.

    With `{e}` in their name, there is one tensor per index of our first axis, which `axes` then omits, or one for each
    of `pieces` equal pieces of that axis. `also` lists other names under which the tensor may be stored. `factor` names
    a MaxText vector that scales the rows of this tensor; our parameter holds the product.

    A row is skipped if the model lacks its parameter, or the parameter that `beside` names. If several rows match one
    parameter, an export uses the first, and an import uses the first whose tensor exists with the right shape.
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
    """Names, by a glob, external tensors that maxdeck does not need."""

    theirs: str
    reason: str


@dataclass(frozen=True)
class Constant:
    """Names an external tensor of integers that the config determines. An export writes it, and an import checks it."""

    theirs: str
    values: tuple[int, ...]


Entry = Row | Ignore | Constant


class Under:
    """Groups rows under a common name prefix on each side."""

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
    """Restricts `rows` to the layers that have the parameter `name`."""
    return Under("", "", *(replace(row, beside=name) for row in rows if isinstance(row, Row)))


def expand_braces(name: str) -> list[str]:
    """Expands a name with a list in braces: `{q,k}.bias` gives `q.bias` and `k.bias`."""
    listed = re.search(r"\{([^{}]*,[^{}]*)\}", name)
    return [name.replace(listed[0], part) for part in listed[1].split(",")] if listed else [name]


class Table:
    """Holds all the rows for one family and one external format.

    `optional_prefix` is missing from every name in files that were saved without the model's head. `settings` are the
    options that the other program needs to interpret the tensors as maxdeck does. `scanning` says how MaxText stacks
    the layers. `collections` maps a name suffix to the Flax collection of a tensor that MaxText does not store as a
    parameter.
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
        """Returns the values of each `Constant`, by its external name."""
        return {row.theirs: row.values for row in self.rows if isinstance(row, Constant)}

    def ignores(self, theirs: str) -> bool:
        """Returns whether an `Ignore` entry matches this external name."""
        globs = (row.theirs.replace("{n}", "*") for row in self.rows if isinstance(row, Ignore))
        return any(fnmatchcase(name, glob) for glob in globs for name in (theirs, self.optional_prefix + theirs))

    def links(self, shapes: Mapping[str, Shape], stored: Mapping[str, Any] = {}) -> Iterator[Link | ConcatenatedLink]:
        """Yields the links for a model with these canonical `shapes`, preferring rows whose tensors are in `stored`."""

        def mismatch(links: list[Link | ConcatenatedLink]) -> tuple[bool, bool]:
            found = stored.get(links[0].theirs) or stored.get(links[0].theirs.removeprefix(self.optional_prefix))
            return found is None, hasattr(found, "shape") and found.shape != links[0].their_shape  # type: ignore[union-attr]

        placed: set[str] = set()
        for links in sorted(self.candidates(shapes), key=mismatch):
            if placed.isdisjoint(links[0].ours):
                placed.update(links[0].ours)
                yield from links

    def candidates(self, shapes: Mapping[str, Shape]) -> Iterator[list[Link | ConcatenatedLink]]:
        """Yields the links of every row that fits, including alternative rows for the same weight."""
        indices = sorted({part for name in shapes for part in name.split(".") if part.isdecimal()}, key=int)
        for row in (row for row in self.rows if isinstance(row, Row)):
            for n in indices if "{n}" in row.ours else [""]:
                if row.beside and row.beside.replace("{n}", n) not in shapes:
                    continue
                ours = expand_braces(row.ours.replace("{n}", n))
                theirs = expand_braces(row.theirs.replace("{n}", n))
                also = tuple(name.replace("{n}", n) for name in row.also)
                groups = [tuple(ours)] if len(theirs) == 1 else [(name,) for name in ours]
                for group, name in zip(groups, theirs, strict=True):
                    if all(part in shapes for part in group):
                        whole = Link(group, name, also, row.axes, shapes[group[0]], row.change)
                        if links := _links(row, replace(whole, factor=row.factor.replace("{n}", n)), shapes):
                            yield links


def _links(row: Row, whole: Link, shapes: Mapping[str, Shape]) -> list[Link | ConcatenatedLink]:
    """Returns a row's links, or an empty list if its axes do not fit. Layers of different kinds may share a name."""
    rows, *rest = whole.our_shape or (1,)
    if row.groups:
        parts = zip(whole.ours, itertools.cycle(row.axes.split(";")))
        links = [replace(whole, ours=(name,), axes=axes, our_shape=shapes[name]) for name, axes in parts]
        return [ConcatenatedLink(tuple(links), row.groups, row.along)] if all(link.fits for link in links) else []
    if "{e}" not in whole.theirs:
        links = [whole]
    elif row.pieces:
        size = -(-rows // row.pieces)
        links = [replace(whole, our_shape=(min(size, rows - at), *rest), start=at) for at in range(0, rows, size)]
    else:
        links = [replace(whole, our_shape=tuple(rest), index=e) for e in range(rows)]
    if not links[0].fits:
        return []
    return [replace(link, theirs=link.theirs.replace("{e}", str(e))) for e, link in enumerate(links)]
