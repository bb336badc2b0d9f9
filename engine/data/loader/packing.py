"""Fills rows with pieces of documents. The rows equal those of Grain's packers, which take several times as long."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

Place = tuple[int, int]  # A document's number in its stream, and the number of a piece of it.


class Piece(NamedTuple):
    """The inputs from `start` to `stop`. Their targets lie one further on, so that none is lost at a cut."""

    document: np.ndarray
    number: int
    start: int
    stop: int


Row = list[Piece]


def by_fitting(
    documents: Iterable[tuple[int, np.ndarray]],
    first: Place,
    length: int,
    segments: int,
    bins: int,
    *,
    best: bool,
    has_room: Callable[[Row, np.ndarray], bool] = lambda *_: True,
) -> Iterator[tuple[list[Row], Place | None]]:
    """Up to `bins` rows at a time, with the place of the piece that had no room in them."""
    rows: list[Row] = []
    room: list[int] = []
    for number, document in documents:
        for start in range(first[1] * length if number == first[0] else 0, len(document) - 1, length):
            size = min(length, len(document) - 1 - start)
            fitting = (row for row, left in enumerate(room) if left >= size and has_room(rows[row], document))
            if (row := min(fitting, key=room.__getitem__, default=None) if best else next(fitting, None)) is None:
                if len(rows) == bins:
                    yield rows, (number, start // length)
                    rows = []
                    room = []
                row = len(rows)
                rows.append([])
                room.append(length)
            rows[row].append(Piece(document, number, start, start + size))
            room[row] = 0 if len(rows[row]) == segments else room[row] - size
    yield rows, None


def by_cutting(
    documents: Iterable[tuple[int, np.ndarray]], first: Place, length: int, segments: int
) -> Iterator[tuple[list[Row], Place | None]]:
    """End to end, a row at a time. Here a place counts tokens."""
    row: Row = []
    room = length
    for number, document in documents:
        start = first[1] if number == first[0] else 0
        while (size := min(room, len(document) - 1 - start)) > 0:
            row.append(Piece(document, number, start, start + size))
            start = start + size
            room = room - size
            if not room or len(row) == segments:
                yield [row], (number, start)
                row = []
                room = length
    yield [row] * bool(row), None
