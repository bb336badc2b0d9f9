"""Parses and checks what a suite expects of a training job's metrics, beyond its exit code."""

import math
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.text import figure

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Expectation(NamedTuple):
    """Holds a condition on one metric, such as `loss < 2` or `reward rises by 0.1`."""

    metric: str
    relation: str  # A comparison of its last value, or else `rises` or `falls`.
    amount: float

    def __str__(self) -> str:
        by = "" if self.relation in _COMPARISONS else "by over "
        return f"{self.metric} {self.relation}" + (f" {by}{self.amount:g}" if self.amount or not by else "")


def read_expectation(text: str, where: str) -> Expectation:
    """Parses an entry of `expect`. `where` locates it in the error message."""
    comparison = re.fullmatch(r"([^\s<>]+) ?([<>]=?) ?(\S+)", text)
    found = comparison or re.fullmatch(r"(\S+) (rises|falls)(?: by (\S+))?", text)
    with suppress(ValueError):
        if found and math.isfinite(float(found[3] or 0)):
            return Expectation(found[1], found[2], float(found[3] or 0))
    raise InputError(f"{where}: cannot read {text!r}. Write it like `loss < 2`, `loss falls` or `reward rises by 0.1`.")


def failure_reason(summary: Summary, expectations: Sequence[Expectation]) -> str:
    """Returns why a training job that exited with 0 has failed, or an empty string if it has passed."""
    if summary.state != "done":
        return f"It ended as {summary.state}, after {summary.steps_done} steps."
    loss = summary.series.get("loss")
    if loss and any(span.broken for span in loss.spans):
        return "Its loss was not always finite."
    return " ".join(filter(None, (_missed(summary, each) for each in expectations)))


def _missed(summary: Summary, expected: Expectation) -> str:
    series = summary.series.get(expected.metric)
    if not series or series.latest is None:
        return f"Expected {expected}, but the run has only {short_list(summary.series, 30)}."
    if compare := _COMPARISONS.get(expected.relation):
        return "" if compare(series.latest, expected.amount) else f"Expected {expected}; it is {figure(series.latest)}."
    tenth = max(1, (series.spans[-1].last - series.spans[0].first) // 10)  # Single steps are noisy.
    ends = (
        [span.mean for span in series.spans if span.first < series.spans[0].first + tenth],
        [span.mean for span in series.spans if span.last > series.spans[-1].last - tenth],
    )
    first, last = (sum(means) / len(means) for means in ends)
    is_met = (last - first if expected.relation == "rises" else first - last) > expected.amount
    return "" if is_met else f"Expected {expected}; it went from {figure(first)} to {figure(last)}."
