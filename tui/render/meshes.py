"""Renders a candidate of the mesh planner: its memory as a bar, and its mesh on the chips."""

import itertools
import math
from collections.abc import Mapping

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.search import USABLE, Candidate
from maxdeck.engine.text import size

_PARTS = {"weights": "█", "optimizer": "▆", "gradients": "▄", "activations": "▂", "logits": "▁"}
_COLOURS = ("blue", "magenta", "cyan", "green", "yellow", "red")
_MARKS = "0123456789abcdefghijklmnopqrstuvwxyz"


def memory_bar(candidate: Candidate, width: int) -> RenderableType:
    """Renders memory per device as a stacked bar, with a mark at the usable limit.

    Each part has its own height as well as its own colour.
    """
    memory = candidate.memory
    limit = candidate.limit
    scale = width / max(memory.total, limit)
    edges = [0.0, *itertools.accumulate(memory)]
    bar = Text()
    key = []
    for (name, block), colour, start, stop in zip(_PARTS.items(), _COLOURS, edges, edges[1:], strict=False):
        bar.append(block * (round(stop * scale) - round(start * scale)), colour)
        key.append(Text.assemble((block, colour), f" {name} {size(stop - start)}"))
    bar.append("┄" * (width - len(bar)), "dim")
    mark = min(round(USABLE * limit * scale), width - 1)
    verdict = ("fits", "bold green") if candidate.fits else ("does not fit", "bold red")
    heading = Text.assemble(f"{size(memory.total)} of {size(limit)} a device: ", verdict)
    return Group(heading, Text.assemble(bar[:mark], ("│", "bold"), bar[mark + 1 :]), Columns(key, (0, 2)))


def chip_grid(hardware: Slice, ici: Mapping[str, int], width: int, height: int) -> RenderableType:
    """Renders one slice with its planes side by side. It is schematic, since JAX assigns the chips to the mesh."""
    axes = [(axis, count) for axis, count in ici.items() if count > 1] or [("fsdp", 1)]
    sides = hardware.topology if len(hardware.topology) > 1 else (hardware.hosts, hardware.chips // hardware.hosts)
    planes, rows, columns = (1, *sorted(sides))[-3:]
    (inner, together) = axes[-1]
    columns = columns * hardware.chip.devices
    gap = " " if planes * (2 * columns + 1) <= width else ""

    def chip(index: int) -> Text:
        return Text(_MARKS[index // together % len(_MARKS)] + gap, _COLOURS[index // together % len(_COLOURS)])

    def line(row: int) -> Text:
        starts = ((plane * rows + row) * columns for plane in range(planes))
        parts = (Text().join(chip(start + column) for column in range(columns)) for start in starts)
        return Text(" ", no_wrap=True, overflow="ellipsis").join(parts)

    shown = min(rows, max(height - 2, 1))
    groups = math.prod(sides) * hardware.chip.devices // together
    caption = f"{'x'.join(map(str, sides))} chips: a mark for each of {groups} {inner} group(s) of {together}"
    hidden = f"and {rows - shown} more row(s)" if shown < rows else ""
    return Group(Text(caption, "dim"), *map(line, range(shown)), Text(hidden, "dim"))
