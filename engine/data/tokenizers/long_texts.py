"""Tokenizes a long text in overlapping windows.

A tokenizer needs over a hundred bytes of memory for each character of its input. Two windows are joined only where
both give the same tokens, so the result equals that of one call.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

WINDOW_CHARACTERS = 2**17
_MARGIN = 2**10  # Tokens this close to a window's edge may differ from those of the whole text.
Tokens = tuple[list[int], list[tuple[int, int]]]  # The ids, and the range of characters that each stands for.


def _in_windows(text: str, encode: Callable[[str], Tokens]) -> Iterator[Tokens]:
    """Yields consecutive runs of the text's tokens, with offsets into the whole text."""

    def window(start: int, stop: int) -> Tokens:
        ids, offsets = encode(text[start:stop])
        return ids, [(start + first, start + last) for first, last in offsets]

    start = 0
    stop = WINDOW_CHARACTERS
    current = window(start, stop)
    joined_at = 0
    while stop < len(text):
        # The next window starts at a token boundary, so that a long run of one character is divided alike.
        leading = _between(current, stop - 4 * _MARGIN, stop - 3 * _MARGIN)[1]
        next_start = leading[0][0] if leading else stop - 4 * _MARGIN
        following = window(next_start, next_start + WINDOW_CHARACTERS)
        overlap = (stop - 2 * _MARGIN, stop - _MARGIN)
        shared = _between(current, *overlap)
        if shared[0] and shared == _between(following, *overlap):
            yield _between(current, joined_at, overlap[0])
            joined_at = overlap[0]
            start = next_start
            stop = next_start + WINDOW_CHARACTERS
            current = following
        else:
            stop += stop - start
            current = window(start, stop)
    yield _between(current, joined_at, len(text) + 1)


def tokens_in_windows(text: str, encode: Callable[[str], Tokens]) -> tuple[list[int], "np.ndarray"]:
    """Returns the ids, and their offsets as [tokens, 2]."""
    import numpy as np  # Checking a config needs none.

    runs = _in_windows(text, encode) if len(text) > WINDOW_CHARACTERS else [encode(text)]
    shared: dict[int, int] = {}  # One int object for each id takes a fifth of the memory of one for each token.
    ids: list[int] = []
    offsets = []
    for run_ids, run_offsets in runs:
        ids += map(shared.setdefault, run_ids, run_ids)
        offsets.append(np.array(run_offsets, np.int32).reshape(-1, 2))
    return ids, np.concatenate(offsets)


def _between(tokens: Tokens, start: int, stop: int) -> Tokens:
    """Returns the tokens that start within a range of characters."""
    ids, offsets = tokens
    first, last = (bisect_left(offsets, edge, key=itemgetter(0)) for edge in (start, stop))
    return ids[first:last], offsets[first:last]
