"""Renders the preview of a job that has not started: its examples with their loss masks, and its estimates."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from maxdeck.engine.text import count, duration, one_line, printable, rounded_seconds, size
from maxdeck.tui.render.figures import bar
from maxdeck.tui.widgets.form import tail

LEARNED_MARK = "+"


def examples(data: Mapping[str, Any], notes: Sequence[str], width: int, height: int) -> RenderableType:
    """Renders which field became what, any notes, and the examples. A mark, and not only colour, shows the mask."""
    width -= 1  # It keeps the text off the scroll bar.
    blocks = []
    heading = [*_fields(data["fields"], width)] if data["fields"] else []
    if data["learns_completions"]:
        heading.append(Text("The loss is on the completions that are sampled."))
    for _, sides in itertools.groupby(data["examples"], key=lambda example: example["origin"]):
        blocks.append([line for side in sides for line in _example(side, width, most_lines=max(5, height // 4))])
    # On a short screen, notes would push the first example out of sight.
    blocks.insert(0 if height > 30 else 1, [Text.assemble(("note: ", "yellow"), one_line(note)) for note in notes])
    lines = [line for block in (heading, *blocks) if block for line in (*block, Text())]
    return Padding(Group(*lines[:-1]), (0, 1, 0, 0))


def _fields(uses: str, width: int) -> Iterator[Text]:
    """Yields the uses of the fields in lines that break only between two of them."""
    line = Text.assemble(("Fields:", "bold"))
    for use in re.split(r"(?<=[,.]) ", one_line(uses)):
        if line.cell_len + 1 + cell_len(use) > width:
            yield line
            line = Text(" ")
        line.append(f" {use}")
    yield line


def _example(example: Mapping[str, Any], width: int, most_lines: int) -> Iterator[Text]:
    yield _heading(example, width)
    for part in example["parts"]:
        yield from _part(part, width, most_lines)


def _heading(example: Mapping[str, Any], width: int) -> Text:
    tokens = sum(part["tokens"] for part in example["parts"])
    learned = sum(part["tokens"] for part in example["parts"] if part["learned"])
    counts = f"{learned:,} of {tokens:,} tokens" if 0 < learned < tokens else f"{tokens:,} tokens"
    facts = ", ".join(filter(None, (example["side"], counts)))
    origin = one_line(example["origin"])
    if cell_len(f"{origin}: {facts}") > width:
        origin = origin.rpartition(", ")[2]  # The line or row, without the file.
    return Text(tail(f"{origin}: {facts}" if origin else facts, width), "bold")


def _part(part: Mapping[str, Any], width: int, most_lines: int) -> Iterator[Text]:
    """Yields a run of tokens as lines with a gutter. The middle of a long one is left out."""
    room = max(width - 2, 2)
    paragraphs = printable(part["text"].replace("\n", "\\n\n").replace("\t", "\\t")).split("\n")
    wrapped = (line for text in paragraphs for line in textwrap.wrap(text, room, drop_whitespace=False))
    lines = [piece for line in wrapped for piece in chop_cells(line, room)]  # textwrap ignores wide characters.
    if len(lines) > most_lines:
        first = (most_lines - 1) // 3
        last = most_lines - 1 - first
        lines = [*lines[:first], f"… {len(lines) - first - last} more lines …", *lines[-last:]]
    for line in lines:
        yield Text(f"{LEARNED_MARK} {line}", "green") if part["learned"] else Text(f"  {line}", "dim")


def estimates(plan: Mapping[str, Any], steps: int | None, width: int, *, is_detailed: bool) -> RenderableType:
    """Renders the memory of one chip, and the time that the job's steps take."""
    total = sum(plan["memory"].values())
    used = f"{size(total)} of {size(plan['limit_bytes'])} "
    meter = bar(total / plan["limit_bytes"], min(24, max(0, width - 7 - len(used))), "green" if plan["fits"] else "red")
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("memory", Text.assemble(used, meter))
    if not plan["fits"]:
        fix = f"Add {' '.join(plan['fix'])}" if plan["fix"] else "It needs more chips, or less to train."
        table.add_row("", Text.assemble(("Does not fit. ", "bold red"), fix))
    if is_detailed:
        table.add_row("", Text(", ".join(f"{name} {size(part)}" for name, part in plan["memory"].items()), "dim"))
    about = "roughly" if plan["is_rough"] else "about"
    if steps and steps > 0:
        seconds = max(1, steps * plan["step_seconds"])
        table.add_row("time", f"{about} {duration(seconds)} for {steps:,} step{'' if steps == 1 else 's'}")
    else:
        table.add_row("time", f"{about} {rounded_seconds(plan['step_seconds'], 2)} a step")
    if is_detailed:
        caveat = plan["caveat"] or "Loading, compiling, evaluating and saving come on top."
        table.add_row("", Text(caveat, "dim"))
        table.add_row("model", f"{count(plan['parameters'])} parameters")
    table.add_row("batch", f"{plan['rows']:,} x {plan['length']:,} tokens")
    return table
