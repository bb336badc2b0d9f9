"""Arranges the new tokens of several sequences into the arrays of one call, in one of a few shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxdeck.kernels.paged_attention import query_tiles

Pieces = Mapping[int, Sequence[int]]  # Tokens by slot.
# Padding costs a CPU as much as tokens do. An accelerator is idle below these sizes, and slow to compile another.
_SMALL_SIZES = {"cpu": (1, 4), "gpu": (1, 8, 64, 256), "tpu": (8, 64, 256)}


def next_power(count: int, base: int) -> int:
    """Returns the smallest power of `base` that is at least `count`."""
    power = 1
    while power < count:
        power *= base
    return power


def padded_size(count: int, platform: str) -> int:
    """Rounds a number of tokens or rows up to one of the sizes that are compiled."""
    return next((size for size in _SMALL_SIZES[platform] if size >= count), next_power(count, 2))


class Arranged(NamedTuple):
    """Holds the arrays of a call."""

    tokens: np.ndarray  # [rows, width]
    firsts: dict[int, int]  # Where each slot's first new token is, counting along the rows.
    index_arrays: dict[str, Any]  # Those of a `CacheIndex`.


def arrange(
    pieces: Pieces, starts: Mapping[int, int], tables: Sequence[np.ndarray], has_rows: bool, platform: str
) -> Arranged:
    """Packs each shard's pieces into one row, or with `has_rows` gives each piece its own.

    `starts` has the position of each piece's first token, and `tables` has the page tables of each shard's slots.
    """
    per_shard = len(tables[0])
    by_shard = [[slot for slot in pieces if slot // per_shard == shard] for shard in range(len(tables))]
    if has_rows:
        most_spans = min(per_shard, next_power(max(map(len, by_shard)), 2 if platform == "cpu" else 4))
        width = next_power(max(map(len, pieces.values())), 4)
        size = most_spans * width
    else:
        size = width = padded_size(max(sum(len(pieces[slot]) for slot in slots) for slots in by_shard), platform)
        most_spans = min(per_shard, size)
    tokens, positions, token_spans = (np.full((len(tables), size), fill, np.int32) for fill in (0, -1, 0))
    if has_rows:
        token_spans[:] = np.arange(size) // width
    span_slots = np.zeros((len(tables), most_spans), np.int32)
    firsts = {}
    tiles = []
    for shard, slots in enumerate(by_shard):
        spans = []
        first = 0
        for span, slot in enumerate(slots):
            count = len(pieces[slot])
            where = shard, slice(first, first + count)
            tokens[where] = pieces[slot]
            positions[where] = range(starts[slot], starts[slot] + count)
            token_spans[where] = span
            span_slots[shard, span] = slot % per_shard
            firsts[slot] = shard * size + first
            spans.append((first, count))
            first += width if has_rows else count
        tiles.append(query_tiles(spans, positions[shard], tables[shard][span_slots[shard]], has_blocks=width > 1))
    index = dict(zip(("spans", "singles", "blocks"), map(np.concatenate, zip(*tiles, strict=True)), strict=True))
    index["tables"] = np.concatenate([table[slots] for table, slots in zip(tables, span_slots, strict=True)])
    index["slots"] = span_slots.ravel()
    index["positions"] = positions.reshape(-1, width)
    index["token_spans"] = token_spans.reshape(-1, width)
    return Arranged(tokens.reshape(-1, width), firsts, index)
