"""Renders a candidate of the mesh planner: its memory and its step time as bars, and its mesh as a grid of devices."""

import itertools
import math

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.config.axes import divisors
from maxdeck.engine.plan.ranking import Plan, Ranking, axis_label
from maxdeck.engine.text import rounded_seconds, size
from maxdeck.tui.render.figures import bar
from maxdeck.tui.render.status import table

_PARTS = {"weights": "█", "optimizer": "▆", "gradients": "▅", "activations": "▃", "logits": "▁"}
_COLOURS = ("blue", "magenta", "cyan", "green", "yellow")
_AXIS_COLOURS = ("cyan", "yellow", "magenta")  # Of the columns, of the rows, and of the axes that repeat the grid.
_MEANINGS = {
    "diloco": "trains replicas that seldom sync",
    "data": "splits the batch, copies the weights",
    "pipeline": "splits the layers into stages",
    "fsdp": "splits the batch and the weights",
    "context": "splits each row's tokens",
    "expert": "splits the batch and the experts",
    "sequence": "splits each row's tokens",
    "tensor_sequence": "splits matmuls, and tokens between them",
    "tensor": "splits each matmul",
}
_GRID_GAP = 3
Axis = tuple[str, int, bool]  # A name, a size, and whether it is on the DCN.


def memory_title(ranking: Ranking, plan: Plan) -> Text:
    """Renders how much of a device's memory a plan takes, whether it fits, and the settings that decide that."""
    verdict = ("fits", "bold green") if plan.fits else ("does not fit", "bold red")
    settings = f" (remat {plan.remat}, micro {plan.gradient_accumulation_steps})"
    return Text.assemble(f"{size(plan.bytes_per_device)} of {size(ranking.limit_bytes)} a device: ", verdict, settings)


def estimates(ranking: Ranking, plan: Plan, width: int, height: int) -> RenderableType:
    """Renders a device's memory as a stacked bar with a mark at the usable limit, and the parts of a step's time.

    Each part of the bar has its own height as well as its own colour. With room, each part has a line of its own.
    """
    scale = width / max(plan.bytes_per_device, ranking.limit_bytes)
    edges = [0, *itertools.accumulate(plan.memory[name] for name in _PARTS)]
    stack = Text()
    parts = []
    for (name, block), colour, start, stop in zip(_PARTS.items(), _COLOURS, edges, edges[1:], strict=False):
        stack.append(block * (round(stop * scale) - round(start * scale)), colour)
        if stop > start:
            parts.append((Text.assemble((block, colour), f" {name}"), stop - start, colour))
    stack.append("┄" * (width - len(stack)), "dim")
    mark = min(round(ranking.usable_bytes * scale), width - 1)
    stack = Text.assemble(stack[:mark], ("│", "bold"), stack[mark + 1 : width])
    if height < 12:
        unit, unit_bytes = ("GiB", 2**30) if plan.bytes_per_device >= 2**30 else ("MiB", 2**20)
        entries = (label + Text(f" {amount / unit_bytes:.1f}") for label, amount, _ in parts)
        key = Text("  ").join(entries).append(f" {unit}")
        return Group(stack, key, Text(plan.time_line(most_causes=2)))
    bar_width = max(width - 32, 4)
    rows = [(label, size(x), bar(x / plan.bytes_per_device, bar_width, colour)) for label, x, colour in parts]
    times = {"compute": plan.compute_seconds} | {f"{cause} traffic": x for cause, x in plan.traffic_seconds.items()}
    longest = max(times.values())
    spent = [(name, rounded_seconds(x), bar(x / longest, bar_width - 6, "cyan")) for name, x in times.items()]
    step = table((f"a step of {rounded_seconds(plan.step_seconds)}", "", ""), spent, right=(1,))
    note = Text("FSDP, data and offload traffic mostly overlaps with compute.", "dim")
    return Group(stack, Text(), table(("peak memory", "", ""), rows, right=(1,)), Text(), step, note)


def mesh_picture(ranking: Ranking, plan: Plan, width: int, height: int) -> RenderableType:
    """Renders the mesh with a square for each device, and says what each axis splits.

    The largest axis runs across and the next one down. Any others repeat that grid. It is the logical mesh, which JAX
    lays on the physical links.
    """
    axes = sorted(plan.used_axes, key=lambda axis: -axis[1])
    if not axes:
        return Text.assemble(("■", "cyan"), " One device holds everything.")
    across, *rest = axes
    down = rest[0] if rest else None
    copies = math.prod(count for _, count, _ in rest[1:])
    legend = [_legend_line(axis, index, ranking.platform) for index, axis in enumerate(axes)]
    room = max(height - len(legend), 2)
    block = _grid(across, down, width, room)
    block_width = max(line.cell_len for line in block) + _GRID_GAP
    for line in block:
        line.pad_right(block_width - line.cell_len)
    abreast = max((width + _GRID_GAP) // block_width, 1)
    shown = min(copies, abreast * max((room + 1) // (len(block) + 1), 1))
    lines = []
    for first in range(0, shown, abreast):
        lines += [*(Text().join([line] * min(abreast, shown - first))[:width] for line in block), Text()]
    if copies > 1:
        legend[-1].append(f" ({copies} grids{'' if shown == copies else f', {shown} shown'})", "dim")
    for line in legend:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines[:room], *legend)


def _grid(across: Axis, down: Axis | None, width: int, height: int) -> list[Text]:
    """Renders one grid under the arrow of its columns.

    A row that is too long is folded into several lines if there is room. Otherwise an ellipsis stands for the rest.
    """
    label = f"{axis_label(*down)} " if down else ""
    room = max((width - len(label) - 1) // 2, 1)
    row_count = down[1] if down else 1
    folds = next(count for count in divisors(across[1]) if across[1] // count <= room)
    if row_count * (folds + 1) > height:
        folds = 1
    columns = _abridged(across[1] // folds, room)
    body = []
    for index, has_row in enumerate(_abridged(row_count, max(height - 1, 2))):
        if index and folds > 1:
            body.append(Text())
        body += [_devices(columns, has_row, index, is_row_start=fold == 0) for fold in range(folds)]
    title = axis_label(*across) + (f", in {folds} lines" if folds > 1 else "")
    arrow = f" {title} ".center(2 * len(columns) - 3, "─")
    lines = [Text(" " * (len(label) + 2) if down else "").append(f"←{arrow}→", _AXIS_COLOURS[0])]
    for index, devices in enumerate(body):
        shaft = {0: "↑", len(body) - 1: "↓"}.get(index, "│")
        side = f"{label if index == (len(body) - 1) // 2 else '':>{len(label)}}{shaft} " if down else ""
        lines.append(Text.assemble((side, _AXIS_COLOURS[1]), devices))
    return lines


def _devices(columns: list[bool], has_row: bool, row: int, *, is_row_start: bool) -> Text:
    """Renders one line of a grid. The first device's neighbours along each axis have that axis's colour."""
    line = Text()
    for column, has_device in enumerate(columns):
        colour = _AXIS_COLOURS[1] if column == 0 and is_row_start else "dim"
        cut = "… " if has_row or has_device else "  "
        line.append("■ " if has_row and has_device else cut, _AXIS_COLOURS[0] if row == 0 else colour)
    return line


def _abridged(count: int, room: int) -> list[bool]:
    """Returns, for each place that is drawn, whether it holds a device and not an ellipsis."""
    return [True] * count if count <= room else [*[True] * (max(room, 2) - 1), False]


def _legend_line(axis: Axis, index: int, platform: str) -> Text:
    name, _, is_on_dcn = axis
    where = f" over {'slices' if platform == 'tpu' else 'hosts'}" if is_on_dcn else ""
    return Text.assemble((axis_label(*axis), f"bold {_AXIS_COLOURS[min(index, 2)]}"), f"{where}: {_MEANINGS[name]}")
