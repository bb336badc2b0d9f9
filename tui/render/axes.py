"""Defines a chart's scales, their ticks, and the range of steps that is in view."""

import math
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

Glyphs = Literal["braille", "blocks", "ascii"]
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class Scale:
    """Maps values to positions from 0 to 1. A log scale adds `shift` first, so that step 0 can be shown."""

    low: float
    high: float
    is_log: bool = False
    shift: float = 0

    def place(self, value: float) -> float:
        """Returns a value's position: 0 at `low` and 1 at `high`."""
        low = self._warp(self.low)
        high = self._warp(self.high)
        return (self._warp(value) - low) / (high - low) if high > low else 0.5

    def value(self, place: float) -> float:
        """Returns the value at a position from 0 to 1."""
        warped = self._warp(self.low) + place * (self._warp(self.high) - self._warp(self.low))
        return math.exp(warped) - self.shift if self.is_log else warped

    def ticks(self, most: int, smallest_stride: float = 0) -> list[float]:
        """Returns at most `most` round values to label."""
        if self.high - self.low <= 1e-9 * abs(self.high) + 1e-290:
            return [self.low]
        if self.is_log and self.high + self.shift > 8 * (self.low + self.shift):
            powers = range(math.floor(math.log10(self.low + self.shift)), math.ceil(math.log10(self.high)) + 1)
            for digits in ((1, 2, 5), (1, 3), (1,)):
                round_values = (digit * 10.0**power for power in powers for digit in digits)
                ticks = [x for x in round_values if self.low <= x <= self.high]
                if len(ticks) <= most:
                    break
            return ticks[:: math.ceil(len(ticks) / most) or 1]
        start = math.floor(math.log10((self.high - self.low) / most))
        for stride in (digit * 10.0**power for power in count(start) for digit in (1, 2, 5)):
            multiples = range(math.ceil(self.low / stride - 1e-6), math.floor(self.high / stride + 1e-6) + 1)
            if len(multiples) <= most and stride >= smallest_stride:
                break
        is_enough = len(multiples) >= 2 or (smallest_stride > 0 and len(multiples) > 0)
        return [n * stride for n in multiples] if is_enough else [self.low, self.high]

    def _warp(self, value: float) -> float:
        return math.log(max(value + self.shift, 1e-300)) if self.is_log else value


@dataclass(frozen=True)
class View:
    """Holds the window, cursor and style that all charts share. In its methods, `end` is the run's last step."""

    steps: int | None = None  # How many are in view; None is all.
    last: int | None = None  # None follows the run.
    cursor: int | None = None
    log_x: bool = False
    smoothing: int = 1
    glyphs: Glyphs = "braille"

    def window(self, end: int) -> tuple[int, int]:
        """Returns the first and last steps in view."""
        last = end if self.last is None else min(self.last, end)
        if self.steps and self.cursor is not None:
            last = min(last, self.cursor + self.steps)  # A live run does not push the cursor out of view.
        return (0 if self.steps is None else max(0, last - self.steps)), last

    def x_scale(self, end: int) -> Scale:
        """Returns the scale of the step axis."""
        first, last = self.window(end)
        return Scale(first, max(last, first + 1), self.log_x, shift=1)

    def zoomed(self, factor: float, end: int, around: float | None = None) -> "View":
        """Returns a zoomed view that keeps one step in place: `around`, else the cursor, else the last or middle."""
        first, last = self.window(end)
        steps = max(round((last - first) * factor), _FEWEST_STEPS)
        if steps >= end:
            return replace(self, steps=None, last=None)
        anchors = (around, self.cursor, last if self.last is None else (first + last) / 2)
        anchor = min(max(next(step for step in anchors if step is not None), first), last)
        return replace(self, steps=steps)._ending_at(anchor + (last - anchor) * steps / max(last - first, 1), end)

    def panned(self, share: float, end: int) -> "View":
        """Returns a view moved by a fraction of the window, with the cursor kept inside it."""
        if self.steps is None:
            return self
        moved = self._ending_at(self.window(end)[1] + math.copysign(max(1, abs(share) * self.steps), share), end)
        first, last = replace(moved, cursor=None).window(end)
        return moved if self.cursor is None else replace(moved, cursor=min(max(self.cursor, first), last))

    def cursor_moved(self, share: float, end: int) -> "View":
        """Returns a view with the cursor moved by a fraction of the width, at least a step. The window follows."""
        first, last = self.window(end)
        if self.cursor is None:
            return replace(self, cursor=last)
        scale = self.x_scale(end)
        distance = max(1, round(abs(scale.value(scale.place(self.cursor) + share) - self.cursor)))
        cursor = min(max(self.cursor + (distance if share > 0 else -distance), 0), end)
        outside = max(cursor - last, 0) + min(cursor - first, 0)
        return replace(self._ending_at(last + outside, end) if self.steps else self, cursor=cursor)

    def _ending_at(self, last: float, end: int) -> "View":
        last = max(round(last), self.steps or 0)
        return replace(self, last=None if last >= end else last)
