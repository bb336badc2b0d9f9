"""Maps one external tensor to the maxdeck parameters that it holds, in both directions, reading only what is needed.

As in `Row`, "ours" is maxdeck's side and "theirs" is the external format's.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # A rectangular part of an array: one slice per axis, with explicit bounds.
Read = Callable[[str, Region], np.ndarray]


@dataclass(frozen=True)
class Change:
    """Describes how the values differ between the two sides: theirs = ours * scale + offset.

    With `interleaved`, the two halves of our last axis alternate element by element in theirs.
    """

    scale: float = 1.0
    offset: float = 0.0
    interleaved: bool = False

    def for_moment(self, power: int) -> "Change":
        """Returns the change for an optimizer moment of this order. A gradient scales inversely and has no offset."""
        return Change(self.scale**-power, 0.0, self.interleaved)

    @np.errstate(all="ignore")  # Non-finite values pass through, and the caller reports them.
    def applied(self, ours: np.ndarray) -> np.ndarray:
        """Converts our values to theirs."""
        if self.interleaved:
            ours = np.stack(np.split(ours, 2, axis=-1), axis=-1).reshape(ours.shape)
        return ours if self._is_exact else ours.astype(np.float32) * self.scale + self.offset

    @np.errstate(all="ignore")
    def undone(self, theirs: np.ndarray) -> np.ndarray:
        """Converts their values to ours."""
        if self.interleaved:
            theirs = np.concatenate([theirs[..., 0::2], theirs[..., 1::2]], axis=-1)
        return theirs if self._is_exact else (theirs.astype(np.float32) - self.offset) / self.scale

    @property
    def _is_exact(self) -> bool:
        return (self.scale, self.offset) == (1, 0)


@dataclass(frozen=True)
class Link:
    """Applies one row of a weight table to one layer of one model.

    Along our first axis, their tensor may be a single `index`, as an expert's is, or a piece that begins at `start`.
    """

    ours: tuple[str, ...]
    theirs: str
    also: tuple[str, ...]
    axes: str
    our_shape: Shape
    change: Change
    index: int | None = None
    start: int | None = None
    factor: str = ""

    @property
    def fits(self) -> bool:
        """Returns whether the einops pattern has as many axes as our parameter."""
        return not self.axes or len(self.axes.split("->")[1].split()) == len(self.our_shape) + (len(self.ours) > 1)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Returns the sizes of our axes by name, in order."""
        shape = (len(self.ours), *self.our_shape) if len(self.ours) > 1 else self.our_shape
        names = self.axes.split("->")[1].split() if self.axes else map(str, range(len(shape)))
        return dict(zip(names, shape, strict=True))

    @cached_property
    def _their_axes(self) -> list[list[str]]:
        """Returns, for each of their axes, the names of our axes that it merges. An axis written `1` merges none."""
        written = re.findall(r"\([^)]*\)|\w+", self.axes.split("->")[0]) if self.axes else self._sizes
        return [[] if self.axes and group == "1" else group.strip("()").split() for group in written]

    @cached_property
    def _groups(self) -> list[list[str]]:
        return [group for group in self._their_axes if group]

    @property
    def their_shape(self) -> Shape:
        """Returns the shape of the external tensor."""
        return tuple(self._size(group) for group in self._their_axes)

    def to_ours(self, name: str, region: Region, read_theirs: Read) -> np.ndarray:
        """Returns a region of our parameter `name`.

        The result is a view where possible, so that a shard of a memory-mapped file costs only its own bytes.
        """
        if not self.our_shape:
            return read_theirs(self.theirs, ())
        is_joined = len(self.ours) > 1
        part = self.ours.index(name)
        wanted = dict(zip(self._sizes, (slice(part, part + 1), *region) if is_joined else region, strict=True))
        spans = self._widened({axis: wanted[axis] for group in self._groups for axis in self._narrowed(group, wanted)})
        theirs = (self._merged(group, spans) for group in self._groups)
        block = read_theirs(self.theirs, tuple(next(theirs) if group else slice(0, 1) for group in self._their_axes))
        order = [axis for group in self._groups for axis in group]
        block = block.reshape([spans[axis].stop - spans[axis].start for axis in order])
        block = block.transpose([order.index(axis) for axis in self._sizes])
        trims = [_shifted(wanted[axis], spans[axis].start) for axis in self._sizes]
        block = self.change.undone(block[(*trims[:-1], slice(None))])[..., trims[-1]]
        return block[0] if is_joined else block

    def to_theirs(self, region: Region, read_ours: Read) -> np.ndarray:
        """Returns a region of the external tensor, assembled from our parameters."""
        if not self.our_shape:
            return read_ours(self.ours[0], ())
        region = tuple(span for span, group in zip(region, self._their_axes, strict=True) if group)
        inners = [self._size(group[1:]) for group in self._groups]
        outer = zip(self._groups, region, inners, strict=True)
        spans = self._widened({g[0]: slice(span.start // inner, -(-span.stop // inner)) for g, span, inner in outer})

        def read(name: str, region: Region) -> np.ndarray:
            if self.index is None:
                return read_ours(name, (_shifted(region[0], -(self.start or 0)), *region[1:]))
            return read_ours(name, (slice(self.index, self.index + 1), *region))[0]

        ours = tuple(spans.values())
        first, *rest = ours
        is_joined = len(self.ours) > 1
        block = np.stack([read(n, tuple(rest)) for n in self.ours[first]]) if is_joined else read(self.ours[0], ours)
        block = self.change.applied(block).transpose([list(spans).index(a) for group in self._groups for a in group])
        starts = [spans[group[0]].start * inner for group, inner in zip(self._groups, inners, strict=True)]
        lengths = [math.prod(spans[axis].stop - spans[axis].start for axis in group) for group in self._groups]
        units = [axis for axis, group in enumerate(self._their_axes) if not group]
        return np.expand_dims(block.reshape(lengths)[tuple(map(_shifted, region, starts))], units)

    def file_order(self, is_transposed: bool = False) -> tuple[list[int], int]:
        """Returns the axes of our parameter in their order, and how many of them lie outside their last axis.

        With `is_transposed`, the file has their last two axes swapped.
        """
        groups = [*self._groups[:-2], *self._groups[:-3:-1]] if is_transposed else self._groups
        ours = [*self._sizes][len(self.ours) > 1 :]
        axes = [ours.index(axis) for group in groups for axis in group if axis in ours]
        outer = sum(axis in ours for group in groups[:-1] for axis in group)
        return axes, min(outer, axes.index(len(ours) - 1)) if self.change.interleaved else outer

    def _narrowed(self, group: list[str], wanted: dict[str, slice]) -> list[str]:
        """Returns the merged axes that can be read in part: the outermost, and each that follows a single index."""
        is_whole = self.change.interleaved  # Its last axis is read whole, which would leave gaps in any after it.
        single = itertools.takewhile(lambda axis: wanted[axis].stop - wanted[axis].start == 1, group)
        return group[: 1 if is_whole else len([*single]) + 1]

    def _merged(self, group: list[str], spans: dict[str, slice]) -> slice:
        """Returns the span of their axis that holds these spans of the axes that it merges."""
        start = sum(spans[axis].start * self._size(group[n + 1 :]) for n, axis in enumerate(group))
        return slice(start, start + math.prod(spans[axis].stop - spans[axis].start for axis in group))

    def _size(self, axes: list[str]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)

    def _widened(self, spans: dict[str, slice]) -> dict[str, slice]:
        """Returns the span to read of each of our axes. Those not in `spans` are whole, as is an interleaved one."""
        whole = {axis: slice(0, size) for axis, size in self._sizes.items()}
        last = next(reversed(whole))
        return whole | spans | ({last: whole[last]} if self.change.interleaved else {})


@dataclass(frozen=True)
class ConcatenatedLink:
    """Maps several of our parameters, of any sizes, to one external tensor that concatenates them along `axis`.

    That axis consists of `groups` groups, each of which holds a slice of every part in turn.
    """

    parts: tuple[Link, ...]
    groups: int
    axis: int = 0

    @property
    def ours(self) -> tuple[str, ...]:
        """Returns the names of our parameters."""
        return tuple(part.ours[0] for part in self.parts)

    @property
    def theirs(self) -> str:
        """Returns the name of the external tensor."""
        return self.parts[0].theirs

    @property
    def also(self) -> tuple[str, ...]:
        """Returns the other names under which the external tensor may be stored."""
        return self.parts[0].also

    @property
    def their_shape(self) -> Shape:
        """Returns the shape of the external tensor."""
        return self._with(self.parts[0].their_shape, sum(part.their_shape[self.axis] for part in self.parts))

    def _with(self, by_axis: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*by_axis[: self.axis], value, *by_axis[self.axis + 1 :])

    def _runs(self) -> Iterator[tuple[Link, slice, int]]:
        """Yields each contiguous run: its part, its rows within that part, and its offset in the whole tensor."""
        at = 0
        for group, part in itertools.product(range(self.groups), self.parts):
            size = part.their_shape[self.axis] // self.groups
            yield part, slice(group * size, (group + 1) * size), at
            at += size

    def to_ours(self, name: str, region: Region, read_theirs: Read) -> np.ndarray:
        """Returns a region of our parameter `name`."""
        wanted = self.parts[self.ours.index(name)]

        def read_part(theirs: str, region: Region) -> np.ndarray:
            runs = (
                (overlap(region[self.axis], rows), rows.start - at) for part, rows, at in self._runs() if part is wanted
            )
            return np.concatenate(
                [read_theirs(theirs, self._with(region, _shifted(rows, by))) for rows, by in runs if rows], self.axis
            )

        return wanted.to_ours(name, region, read_part)

    def to_theirs(self, region: Region, read_ours: Read) -> np.ndarray:
        """Returns a region of the external tensor, assembled from our parameters."""
        runs = ((part, overlap(_shifted(region[self.axis], at - rows.start), rows)) for part, rows, at in self._runs())
        return np.concatenate(
            [part.to_theirs(self._with(region, rows), read_ours) for part, rows in runs if rows], self.axis
        )


def overlap(a: slice, b: slice) -> slice | None:
    """Returns the intersection of two slices, or None if it is empty."""
    start = max(a.start, b.start)
    stop = min(a.stop, b.stop)
    return slice(start, stop) if start < stop else None


def _shifted(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
