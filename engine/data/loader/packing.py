"""Fills rows with pieces of documents. The rows equal those of Grain's packers, which take several times as long."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

PackingCursor = tuple[int, int]  # A document's number in its data stream, and the number of a piece of it.


class DocumentPiece(NamedTuple):
    """Refers to a document's inputs from `start` to `stop`. Targets lie one further on, so none is lost at a cut."""

    document: np.ndarray
    number: int
    start: int
    stop: int


Row = list[DocumentPiece]


def pack_into_bins(
    documents: Iterable[tuple[int, np.ndarray]],
    first: PackingCursor,
    length: int,
    segments: int,
    bins: int,
    *,
    best: bool,
    has_room: Callable[[Row, np.ndarray], bool] = lambda *_: True,
) -> Iterator[tuple[list[Row], PackingCursor | None]]:
    """Packs by first fit or `best` fit. Yields up to `bins` rows at a time, and where the next rows start."""
    rows: list[Row] = []
    free: list[int] = []
    for number, document in documents:
        for start in range(first[1] * length if number == first[0] else 0, len(document) - 1, length):
            size = min(length, len(document) - 1 - start)
            fitting = (row for row, left in enumerate(free) if left >= size and has_room(rows[row], document))
            if (row := min(fitting, key=free.__getitem__, default=None) if best else next(fitting, None)) is None:
                if len(rows) == bins:
                    yield rows, (number, start // length)
                    rows = []
                    free = []
                row = len(rows)
                rows.append([])
                free.append(length)
            rows[row].append(DocumentPiece(document, number, start, start + size))
            free[row] = 0 if len(rows[row]) == segments else free[row] - size
    yield rows, None


def concat_then_split(
    documents: Iterable[tuple[int, np.ndarray]], first: PackingCursor, length: int, segments: int
) -> Iterator[tuple[list[Row], PackingCursor | None]]:
    """Concatenates documents and splits them into rows. Yields each row, and the document and token after it."""
    row: Row = []
    free = length
    for number, document in documents:
        start = first[1] if number == first[0] else 0
        while (size := min(free, len(document) - 1 - start)) > 0:
            row.append(DocumentPiece(document, number, start, start + size))
            start = start + size
            free = free - size
            if not free or len(row) == segments:
                yield [row], (number, start)
                row = []
                free = length
    yield [row] if row else [], None
