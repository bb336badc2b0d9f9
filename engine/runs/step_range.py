"""Rereads a range of steps from the log, for a chart that is zoomed in further than the summary can show."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from maxdeck.engine.runs.events import MAIN_WRITER, Event, decode
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.series import Series
from maxdeck.engine.runs.summary import Summary, points_of
from maxdeck.engine.storage.buckets import read_range

MAX_BYTES = 48 * 2**20
_STEP = re.compile(rb'\{"type":"step","step":(\d+),')


@dataclass
class StepRange:
    """Holds some metrics over the steps from `first` to `last`."""

    names: frozenset[str]
    first: float
    last: float = math.inf  # To follow a live run.
    series: dict[str, Series] = field(default_factory=dict)

    def fold(self, events: Iterable[Event]) -> None:
        """Adds the events' values that lie in the range, and drops those that a resume discarded."""
        for event in events:
            if event["type"] == "start":
                self.go_back(event["step"])
            elif event["type"] == "step" and self.first <= event["step"] <= self.last:
                step, values = points_of(event)
                for name in self.names & values.keys():
                    series = self.series.setdefault(name, Series())
                    series.cut(step)
                    series.add(step, values[name])

    def go_back(self, step: int) -> None:
        """Drops the values from `step` on."""
        for series in self.series.values():
            series.cut(step)


def read_step_range(
    run: RunFolder, summary: Summary, names: frozenset[str], first: float, last: float
) -> StepRange | None:
    """Reads a range of steps, as far as the summary has read the log. Returns None if that is too much."""
    files = [(name, file.bytes, *file.steps) for name, file in summary.files.items() if file.steps]
    if sum(size for _, size, low, high in files if low <= last and high >= first) > MAX_BYTES:
        return None

    def may_matter(line: bytes) -> bool:  # Avoids parsing the lines outside the range.
        match = _STEP.match(line)
        return not match or first <= int(match[1]) <= last

    detail = StepRange(names, first, last)
    for name, size, low, high in files:
        if low <= last and high >= first:
            lines = read_range(run.events / MAIN_WRITER / name, 0, size).splitlines()
            detail.fold(filter(None, map(decode, filter(may_matter, lines))))
        elif high < first:  # After a resume from before the range, what was read of it is obsolete.
            detail.go_back(low)
    return detail
