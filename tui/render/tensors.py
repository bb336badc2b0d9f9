"""Arranges a checkpoint's tensors as a tree with repeated layers folded, and formats their statistics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from maxdeck.engine.checkpoints.listing import PARTS, Listing, TensorEntry
from maxdeck.engine.checkpoints.reader import indices, pattern
from maxdeck.engine.text import count, figure, one_line, size

if TYPE_CHECKING:
    from maxdeck.engine.checkpoints.statistics import Difference, Statistics

_BARS = " ▁▂▃▄▅▆▇█"
FORMATS = {"hf": "Hugging Face safetensors", "peft": "PEFT adapter", "maxdeck": "maxdeck", "maxtext": "MaxText (Orbax)"}


@dataclass
class Node:
    """Holds a branch or leaf and all tensors below it. A leaf's tensors differ only in their layer or expert."""

    label: str
    entries: list[TensorEntry]
    children: list["Node"] = field(default_factory=list)

    @cached_property
    def bytes(self) -> int:
        """Returns the total size of the tensors below this node."""
        return sum(map(attrgetter("bytes"), self.entries))

    @cached_property
    def has_weights(self) -> bool:
        """Returns whether any tensor below is a model parameter, rather than optimizer or other state."""
        return any(entry.parameters for entry in self.entries)


def matches(key: str, wanted: str) -> bool:
    """Returns whether a key contains `wanted`, ignoring case, with `*` and `?` as wildcards."""
    return fnmatchcase(key.lower(), f"*{wanted.lower()}*")


def spans(numbers: Iterable[int]) -> str:
    """Formats numbers as ranges, such as "0-3,7". A long list is abbreviated."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(listed if len(listed) < 5 else [*listed[:2], "..", listed[-1]])


def folded(entries: Sequence[TensorEntry]) -> list[Node]:
    """Builds the tree, merging tensors that differ only in their layer or expert index."""
    alike: dict[tuple[object, ...], list[TensorEntry]] = {}
    for entry in entries:
        alike.setdefault((pattern(entry.key), entry.shape, entry.dtype, entry.sharding), []).append(entry)
    groups = [(str(kind[0]).split("."), group) for kind, group in sorted(alike.items())]
    return _branches([(parts, group, [*zip(*(indices(e.key) for e in group), strict=True)]) for parts, group in groups])


def _branches(groups: list[tuple[list[str], list[TensorEntry], list[tuple[int, ...]]]], depth: int = 0) -> list[Node]:
    """Builds one level of the tree. A group is its pattern's parts, its tensors, and the indices for each `*`."""
    by_name: dict[tuple[str, int], list[tuple[list[str], list[TensorEntry], list[tuple[int, ...]]]]] = {}
    for position, group in enumerate(groups):
        is_leaf = len(group[0]) == depth + 1
        by_name.setdefault((group[0][depth], position if is_leaf else -1), []).append(group)
    nodes = []
    for (name, position), below in by_name.items():
        star = sum(part.endswith("*") for part in below[0][0][:depth])
        numbers = {n for _, _, columns in below for n in (set(columns[star]) if star < len(columns) else ())}
        if name.endswith("*") and numbers:
            name = name[:-1] + (f"{{{spans(numbers)}}}" if len(numbers) > 1 else spans(numbers))
        children = _branches(below, depth + 1) if position < 0 and depth < 32 else []
        node = Node(one_line(name), [entry for _, entries, _ in below for entry in entries], children)
        if len(children) == 1:
            node = Node(f"{node.label}.{children[0].label}", node.entries, children[0].children)
        nodes.append(node)
    return sorted(nodes, key=lambda node: not node.has_weights)


def tree_rows(nodes: Sequence[Node], is_full: bool, indent: str = "") -> Iterator[tuple[str, ...]]:
    """Yields rows of name, shape, dtype, count, bytes and sharding. Unless `is_full`, only weights are expanded."""
    for node in nodes:
        first = node.entries[0]
        label = indent + node.label
        many = f"x{len(node.entries)}" if len(node.entries) > 1 else ""
        if not node.children:
            yield label, str(first.shape), first.dtype, many, size(node.bytes), first.sharding
        elif is_full or node.has_weights:
            yield label, "", "", "", size(node.bytes), ""
            yield from tree_rows(node.children, is_full, indent + "  ")
        else:
            dtypes = ", ".join(sorted({entry.dtype for entry in node.entries}))
            yield f"{label}.*", "", dtypes, many, size(node.bytes), ""


def facts(listing: Listing) -> dict[str, str]:
    """Returns a checkpoint's format, family, step and totals as text, by label."""
    stored = f"{len(listing.entries):,}, in {size(sum(entry.bytes for entry in listing.entries))}"
    found = {"format": FORMATS[listing.format], "family": listing.family, "step": listing.step, **listing.details}
    found |= {"parameters": f"{listing.parameters} ({count(listing.parameters)})", "tensors": stored}
    shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in found.items()}
    return {name: one_line(value) for name, value in shown.items() if value is not None}


def totals(entries: Sequence[TensorEntry]) -> dict[str, dict[str, int]]:
    """Returns the parameters and bytes of each part of a checkpoint that is not empty."""
    parts = {part: {"parameters": 0, "bytes": 0} for part in PARTS}
    for (part, parameters, taken), many in Counter(map(attrgetter("part", "parameters", "bytes"), entries)).items():
        parts[part]["parameters"] += many * parameters
        parts[part]["bytes"] += many * taken
    return {part: sums for part, sums in parts.items() if sums["bytes"]}


def number(value: float | None) -> str:
    """Formats a number briefly, or a dash for None."""
    return "-" if value is None else figure(value)


def bars(histogram: Sequence[int], height: int = 1) -> list[str]:
    """Draws a histogram as lines of text, from the top down. Every bin that is not empty is visible."""
    most = max(histogram) or 1
    eighths = [-(-each * 8 * height // most) for each in histogram]
    return ["".join(_BARS[min(max(n - 8 * line, 0), 8)] for n in eighths) for line in reversed(range(height))]


def statistics_cells(found: "Statistics") -> dict[str, str]:
    """Formats a tensor's statistics, by column name."""
    figures = {"mean": found.mean, "std": found.std, "min": found.min, "max": found.max}
    return {name: number(value) for name, value in figures.items()} | {"nan": str(found.nan), "inf": str(found.inf)}


def difference_cells(each: "Difference") -> tuple[str, str, str, str]:
    """Returns a diff's row: the tensor, its largest absolute and relative differences, and what else differs."""
    if each.shape is None or each.other_shape is None:
        note = f"only in {'the second' if each.shape is None else 'the first'}"
    elif each.shape != each.other_shape:
        note = f"{each.shape} against {each.other_shape}"
    else:
        note = f"{each.dtype} against {each.other_dtype}" if each.dtype != each.other_dtype else ""
    return one_line(each.name), number(each.max_abs), number(each.relative), note
