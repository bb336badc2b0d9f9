"""Stores a position in the data as plain JSON: the batches given, and each data set's cursor for each data stream."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from maxdeck.engine.data.loader.data_changes import continuation
from maxdeck.engine.data.loader.shards import Shards
from maxdeck.engine.data.loader.streams import Cursor
from maxdeck.engine.notices import notice

Position = dict[str, Any]
Entry = dict[str, Any]  # A data set's `path`, `streams` and signature. A stream that another host reads is null.
_ENTRY_FIELDS = ("path", "streams", "fingerprint", "digest", "is_streamed", "count", "sample")
_TRANSIENT_FIELDS = ("has_ended", "logged")


def entries_of(position: Position) -> list[Entry]:
    """Returns the entry of each data set. Those that were dropped from the mixture come last.

    The stored format has the first data set's fields in the position itself, and the rest under `others`.
    """
    first = [{name: position[name] for name in _ENTRY_FIELDS if name in position}] if "streams" in position else []
    return first + position.get("others", [])


def with_entries(position: Position, entries: Sequence[Entry]) -> Position:
    """Returns a position with these entries, in the stored format that `entries_of` reads."""
    return position | entries[0] | ({"others": [*entries[1:]]} if entries[1:] else {})


def merged(positions: Sequence[Position]) -> Position:
    """Merges the positions of readers of different data streams. Those that share a stream have the same cursor."""
    entries = [
        same[0]
        | {"streams": [next(filter(None, held), None) for held in zip(*(x["streams"] for x in same), strict=True)]}
        for same in zip(*map(entries_of, positions), strict=True)
    ]
    return with_entries(positions[0] | {"epoch": max(position["epoch"] for position in positions)}, entries)


def to_store(position: Position) -> Position:
    """Returns a position without the fields that describe only the latest batch."""
    return {name: value for name, value in position.items() if name not in _TRANSIENT_FIELDS}


def bad_rows_by_stream(position: Position) -> dict[str, list[int]]:
    """Returns the epoch and the count of bad rows of each data stream that has skipped any."""
    cursors = ((f"{n}/{m}", x) for n, entry in enumerate(entries_of(position)) for m, x in enumerate(entry["streams"]))
    return {name: [x[0], Cursor(*x).bad_rows] for name, x in cursors if x and Cursor(*x).bad_rows}


def bad_rows_per_epoch(by_stream: dict[str, list[int]]) -> list[int]:
    """Returns the most bad rows in one epoch, for each data set that has any.

    Epochs are counted apart, since streams in different epochs may have skipped the same row.
    """
    totals: dict[str, Counter[int]] = {}
    for name, (epoch, count) in by_stream.items():
        totals.setdefault(name.partition("/")[0], Counter())[epoch] += count
    return [max(by_epoch.values()) for by_epoch in totals.values()]


def carried_over(
    stored: Position, data_sets: Sequence[Shards], *, is_shuffled: bool
) -> tuple[list[list[Cursor] | None], list[Entry]]:
    """Returns where each data set continues, if it was there before; and the stored ones that are no longer used."""
    unused = entries_of(stored)
    found = {}
    for compared in (("path", "fingerprint"), ("digest",), ("path",), ("fingerprint",)):  # The last two may be edited.
        for number, shards in enumerate(data_sets):
            current = {"path": shards.name, "fingerprint": shards.fingerprint, "digest": shards.digest}
            same = (old for old in unused if all(old.get(name) == current[name] for name in compared))
            old = None if number in found else next(same, None)
            if old:
                unused.remove(old)
                found[number] = _cursors(old, shards, is_shuffled=is_shuffled)
    for number, shards in enumerate(data_sets) if "streams" in stored else ():
        if number not in found:
            notice(f"{shards.name} is other data than the checkpoint's, so it starts from its beginning.")
    return [found.get(number) for number in range(len(data_sets))], unused


def _cursors(stored: Entry, shards: Shards, *, is_shuffled: bool) -> list[Cursor]:
    cursors = [Cursor(*cursor or ()) for cursor in stored["streams"]]
    read_in_order = None if is_shuffled else (max(cursor.document for cursor in cursors) + 1) * len(cursors)
    match continuation(stored, shards, read_in_order=read_in_order):
        case "same place":
            return cursors
        case "start of shard":
            return [Cursor(x.epoch, rows_in_epoch=x.rows_in_epoch, turn=x.turn) for x in cursors]
    return [Cursor(max(cursor.epoch for cursor in cursors))] * len(cursors)
