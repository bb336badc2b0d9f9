"""Writes the lines in which `maxdeck bringup` reports its progress, and reads them back for its screen."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

STEPS = {  # In order, with what each one does.
    "fit": "trying the shared blocks' options on a tiny model",
    "table": "mapping the tensors",
    "suite": "running the conformance tests",
    "verify": "verifying the real weights",
}
RESUMING = "Resuming from"
KEPT = "kept as it was, with any edits"
_NOTE_INDENT = " " * 6
_STEP = re.compile(r"\[([x ])\] (\w+)")
_LAYER = re.compile(r" +layer (\d+) of (\d+): (ok|DIFFERS), (.+) is off by (\S+), limit (\S+)")


class LayerMatch(NamedTuple):
    """Holds the comparison of one layer, out of `total`, with transformers: its worst stage and that one's error."""

    layer: int
    total: int
    holds: bool
    stage: str
    error: float
    limit: float


@dataclass
class Report:
    """Holds what a bring-up has reported so far."""

    survey: list[str] = field(default_factory=list)  # The nearest family, and how the model differs from it.
    passed: dict[str, bool] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    layers: list[LayerMatch] = field(default_factory=list)
    ending: list[str] = field(default_factory=list)


def step_lines(name: str, passed: bool, notes: Sequence[str]) -> list[str]:
    """Returns the lines for a step that has ended."""
    return [f"[{'x' if passed else ' '}] {name}", *(_NOTE_INDENT + line for x in notes for line in x.splitlines())]


def layer_line(match: LayerMatch) -> str:
    """Returns the line for a layer that has been compared."""
    verdict = "ok" if match.holds else "DIFFERS"
    errors = f"{match.stage} is off by {match.error:.1e}, limit {match.limit:.1e}"
    return f"    layer {match.layer} of {match.total}: {verdict}, {errors}"


def read_report(output: str) -> Report:
    """Parses what `maxdeck bringup` has printed so far. A line that is not complete yet is left out."""
    report = Report()
    for line in output.split("\n")[:-1]:
        if step := _STEP.fullmatch(line):
            report.passed[step[2]] = step[1] == "x"
            report.notes[step[2]] = []
        elif layer := _LAYER.fullmatch(line):
            holds = layer[3] == "ok"
            match = LayerMatch(int(layer[1]), int(layer[2]), holds, layer[4], float(layer[5]), float(layer[6]))
            report.layers.append(match)
        elif line.startswith(RESUMING):
            report.passed["fit"] = True
            report.notes["fit"] = [KEPT]
        elif not report.passed:
            report.survey.append(line.strip())
        elif line.startswith(_NOTE_INDENT):
            report.notes[next(reversed(report.notes))].append(line.strip())
        else:
            report.ending.append(line)
    return report
