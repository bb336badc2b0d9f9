"""Stores one metric over any number of steps in bounded space. Downsampling keeps the extremes, and so the spikes."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

MAX_SPANS = 512
_LARGEST = 1e300  # Beyond this, sums and axes would overflow.


class StepSpan(NamedTuple):
    """Summarises a metric's values over consecutive steps."""

    first: int
    last: int
    low: float
    high: float
    total: float
    finite: int
    broken: int  # NaN or infinite.
    low_offset: int = 0  # The steps from `first` to the lowest value.
    high_offset: int = 0

    @property
    def mean(self) -> float:
        """Returns the mean of the finite values, or NaN if there are none."""
        return self.total / self.finite if self.finite else math.nan

    @property
    def extreme_step(self) -> int:
        """Returns the step of the value that is farthest from the mean."""
        is_dip = self.mean - self.low > self.high - self.mean
        return self.first + (self.low_offset if is_dip else self.high_offset)

    def joined(self, later: "StepSpan") -> "StepSpan":
        """Returns the span that covers this one and the next."""
        gap = later.first - self.first
        return StepSpan(
            self.first,
            later.last,
            min(self.low, later.low),
            max(self.high, later.high),
            self.total + later.total,
            self.finite + later.finite,
            self.broken + later.broken,
            self.low_offset if self.low <= later.low else gap + later.low_offset,
            self.high_offset if self.high >= later.high else gap + later.high_offset,
        )


@dataclass(slots=True)  # Not a Record: setting a field of one is slow, and this is done for each metric of each step.
class Series:
    """Holds a metric as at most `MAX_SPANS` spans.

    No span crosses a step that the run may resume from, so a resume can cut the series exactly.
    """

    spans: list[StepSpan] = field(default_factory=list)
    stride: Annotated[int, Field(gt=0)] = 1
    latest: float | None = None

    def add(self, step: int, value: float, resume_steps: Sequence[int] = ()) -> None:
        """Appends a value, and halves the resolution if there are too many spans. `resume_steps` is sorted."""
        self.latest = value
        is_finite = -_LARGEST < value < _LARGEST
        values = (value, value, value, 1, 0) if is_finite else (math.inf, -math.inf, 0.0, 0, 1)
        self._append(StepSpan(step, step, *values), resume_steps)
        while len(self.spans) > MAX_SPANS:
            spans = self.spans
            self.spans = []
            self.stride *= 2
            for span in spans:
                self._append(span, resume_steps)

    def cut(self, step: int) -> None:
        """Forgets this step and all later ones."""
        if self.spans and self.spans[-1].last >= step:
            self.spans = [span for span in self.spans if span.last < step]
            is_exact = self.spans and self.spans[-1].first == self.spans[-1].last
            self.latest = self.spans[-1].mean if is_exact else None

    def nearest(self, step: float) -> StepSpan | None:
        """Returns the span closest to a step, or None if the series is empty."""
        return min(self.spans, key=lambda span: max(span.first - step, step - span.last), default=None)

    def _append(self, span: StepSpan, resume_steps: Sequence[int]) -> None:
        spans = self.spans
        start = spans[-1].first if spans else -1
        stride = min(self.stride, 1 + start // 8)  # The first steps stay apart, for a log axis.
        is_near = start >= 0 and span.first - start < stride
        if is_near and bisect.bisect(resume_steps, start) >= bisect.bisect(resume_steps, span.first):
            spans[-1] = spans[-1].joined(span)
        else:
            spans.append(span)
