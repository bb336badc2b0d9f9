"""Keeps the page tables of a paged KV cache on the host. Sequences with a common prefix share its pages."""

import numpy as np


class PageTables:
    """Hands out the `count` pages of one batch shard to its slots, and counts each page's users."""

    def __init__(self, slots: int, length: int, count: int, page_size: int) -> None:
        self.page_size = page_size
        self.tables = np.zeros((slots, -(-length // page_size)), np.int32)
        self.held = [0] * slots  # How many entries of each slot's table are in use.
        self._users = [0] * count
        self._free = list(reversed(range(count)))
        self._copies: dict[int, int] = {}  # The source of each page that is yet to be copied on the device.

    @property
    def free_pages(self) -> int:
        """Returns the number of pages that no slot holds."""
        return len(self._free)

    def share(self, slot: int, source: int, length: int) -> None:
        """Makes `slot` hold the pages of the first `length` tokens of `source`, which may be itself, and no others."""
        shared = self.tables[source, : -(-length // self.page_size)].tolist()
        for page in shared:
            self._users[page] += 1
        for page in self.tables[slot, : self.held[slot]].tolist():
            self._release(page)
        self.tables[slot, : len(shared)] = shared
        self.held[slot] = len(shared)

    def reserve(self, slot: int, start: int, stop: int) -> bool:
        """Gives a slot pages of its own for the positions from `start` to `stop`, or returns false if too few are free.

        A page that it shares and is about to write is replaced by a copy (copy-on-write).
        """
        table = self.tables[slot]
        held = self.held[slot]
        first = start // self.page_size
        is_shared = first < held and self._users[table[first]] > 1
        needed = max(held, -(-stop // self.page_size))
        if needed - held + is_shared > len(self._free):
            return False
        if is_shared:
            source = int(table[first])
            table[first] = self._take()
            self._copies[int(table[first])] = self._copies.get(source, source)
            self._release(source)
        for entry in range(held, needed):
            table[entry] = self._take()
        self.held[slot] = needed
        return True

    def take_copies(self) -> dict[int, int]:
        """Returns the source of each page to copy before the next write. All must be read before any is written."""
        copies = self._copies
        self._copies = {}
        return copies

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._free.append(page)
