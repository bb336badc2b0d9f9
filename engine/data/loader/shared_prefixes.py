"""Packs sequences into rows so that a common prefix is stored once in a row. `layers.prefixes` describes the result."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from maxdeck.engine.layers.prefixes import Prefixes

Sharing = Literal["none", "mask", "expand"]  # How the model's layers read a shared prefix.
MOST_SEQUENCES = 64  # In a row whose sequences share prefixes.


class RowShape(NamedTuple):
    """Describes the rows of a batch."""

    rows: int
    length: int
    segments: int  # The most sequences in an ordinary row, such as an expanded one.
    sharing: Sharing = "none"
    expanded: tuple[int, int] = (1, 0)  # The ordinary rows that one row expands to, and their length.
    media: Counter[str] = Counter()  # The input units of each tower that a row can hold.

    @property
    def most_sequences(self) -> int:
        """Returns the most sequences in a row."""
        return self.segments if self.sharing == "none" else max(MOST_SEQUENCES, self.expanded[0])


class SequenceSize(NamedTuple):
    """Describes a sequence to pack."""

    length: int
    prefix_length: int
    prefix: Hashable  # It is equal for sequences that have the same prefix.
    media: Counter[str] = Counter()  # The input units of each tower, which all belong to the prefix.


class Placement(NamedTuple):
    """Says where a sequence is."""

    row: int
    segment: int
    indices: np.ndarray  # Each token's index in the row.
    shared: int  # How many of its first tokens an earlier sequence has put there.
    expanded_start: int  # Where it begins in its row's expanded rows, laid end to end.


@dataclass
class _Row:
    shape: RowShape
    used: int = 0
    sequences: int = 0
    media: Counter[str] = field(default_factory=Counter)
    prefix_starts: dict[Hashable, int] = field(default_factory=dict)
    expanded_lengths: dict[int, list[int]] = field(default_factory=dict)

    def has_room(self, size: SequenceSize) -> bool:
        is_shared = size.prefix in self.prefix_starts
        return (
            self.used + size.length - is_shared * size.prefix_length <= self.shape.length
            and self.sequences < self.shape.most_sequences
            and (is_shared or self.media + size.media <= self.shape.media)
            and self._expanded_row(size) is not None
        )

    def copy(self) -> "_Row":
        expanded_lengths = {number: [*lengths] for number, lengths in self.expanded_lengths.items()}
        return replace(self, media=+self.media, prefix_starts={**self.prefix_starts}, expanded_lengths=expanded_lengths)

    def add(self, size: SequenceSize, number: int) -> Placement:
        shared = size.prefix_length if size.prefix in self.prefix_starts else 0
        start = self.prefix_starts.get(size.prefix, self.used)
        if self.shape.sharing != "none":
            self.prefix_starts[size.prefix] = start
        indices = np.r_[start : start + shared, self.used : self.used + size.length - shared]
        self.used += size.length - shared
        self.sequences += 1
        if not shared:
            self.media += size.media
        expanded_row = self._expanded_row(size) or 0
        lengths = self.expanded_lengths.setdefault(expanded_row, [])
        expanded_start = expanded_row * self.shape.expanded[1] + sum(lengths)
        lengths.append(size.length)
        return Placement(number, self.sequences, indices, shared, expanded_start)

    def _expanded_row(self, size: SequenceSize) -> int | None:
        if self.shape.sharing != "expand":
            return 0
        count, length = self.shape.expanded
        for number in range(count):
            lengths = self.expanded_lengths.get(number, [])
            if len(lengths) < self.shape.segments and sum(lengths) + size.length <= length:
                return number
        return None


def filling_order(rows: Iterable[int], microbatches: int) -> list[int]:
    """Orders rows so that one microbatch, which is every nth row, is full before the next begins."""
    return sorted(rows, key=lambda row: row % microbatches)


def place(sizes: Sequence[SequenceSize], shape: RowShape, order: Sequence[int]) -> list[Placement]:
    """Returns each sequence's place, by first fit, longest first. The rows are filled in `order`.

    Sequences with the same prefix are placed in succession. So if any n of them fit an empty row, they open at most one
    row for every n.
    """
    totals = Counter[Hashable]()
    for size in sizes:
        totals[size.prefix] += size.length
    ranks = {prefix: rank for rank, (prefix, _) in enumerate(totals.most_common())}

    def priority(index: int) -> tuple[int, int]:
        return (0 if shape.sharing == "none" else ranks[sizes[index].prefix]), -sizes[index].length

    rows = [_Row(shape) for _ in order]
    placements = {}
    latest = 0
    for index in sorted(range(len(sizes)), key=priority):
        size = sizes[index]
        if not (size.prefix in rows[latest].prefix_starts and rows[latest].has_room(size)):
            latest = next(number for number, row in enumerate(rows) if row.has_room(size))
        placements[index] = rows[latest].add(size, order[latest])
    return [placements[index] for index in range(len(sizes))]


def place_together(
    examples: Sequence[Sequence[SequenceSize]], shape: RowShape, order: Sequence[int]
) -> list[list[Placement]]:
    """Works like `place`, and gives the sequences of each example adjacent segments of one row.

    Each example must fit an empty row, and must have a prefix of its own.
    """
    rows = [_Row(shape) for _ in order]

    def tokens(sizes: Sequence[SequenceSize]) -> int:
        shared = 0 if shape.sharing == "none" else sum(size.prefix_length for size in sizes[1:])
        return sum(size.length for size in sizes) - shared

    def first_fit(sizes: Sequence[SequenceSize]) -> list[Placement]:
        most_used = shape.length - tokens(sizes)
        for number in (number for number, row in enumerate(rows) if row.used <= most_used):
            trial = rows[number].copy()
            found = [trial.add(size, order[number]) for size in sizes if trial.has_room(size)]
            if len(found) == len(sizes):
                rows[number] = trial
                return found
        raise AssertionError("An example fits no row.")

    longest_first = sorted(range(len(examples)), key=lambda index: -tokens(examples[index]))
    placements = {index: first_fit(examples[index]) for index in longest_first}
    return [placements[index] for index in range(len(examples))]


def prefixes_of(placements: Sequence[Placement], shape: RowShape) -> Prefixes | None:
    """Returns the arrays that tell the layers of these places, or None if the rows are ordinary ones."""
    if shape.sharing == "none":
        return None
    members = np.zeros((shape.rows, 1 + shape.most_sequences, shape.length), bool)
    for each in placements:
        members[each.row, each.segment, each.indices] = True
    if shape.sharing == "mask":
        return Prefixes(members)
    sources = np.zeros((shape.rows, *shape.expanded), np.int32)
    places = np.zeros((shape.rows, shape.length), np.int32)
    for each in placements:
        expanded = each.expanded_start + np.arange(len(each.indices))
        sources[each.row].flat[expanded] = 1 + each.indices
        places[each.row, each.indices] = 1 + expanded
    return Prefixes(members, sources, places)
