"""Renders the panels of the convert and bring-up wizards."""

import math
from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from maxdeck.engine.bringup.report import KEPT, STEPS, LayerMatch, Report
from maxdeck.engine.checkpoints.listing import Listing
from maxdeck.engine.text import one_line, size
from maxdeck.tui.render import tensors
from maxdeck.tui.render.figures import bar

_MAX_TENSOR_ROWS = 300
_SMALLEST_ERROR = 1e-9  # The left end of the error bars, well below float32's rounding.


def described(meanings: Mapping[str, object]) -> RenderableType:
    """Renders names beside their descriptions."""
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for name, meaning in meanings.items():
        table.add_row(Text(one_line(name), "dim"), Text(one_line(meaning)))
    return table


def paragraphs(texts: Mapping[str, str], chosen: str = "") -> RenderableType:
    """Renders a paragraph under each name. If one is chosen, it is marked and the others are dimmed."""
    parts: list[RenderableType] = []
    for name, text in texts.items():
        style = "dim" if chosen and name != chosen else ""
        parts.append(Text(f"> {name}" if name == chosen else name, style or "bold"))
        parts.append(Padding(Text(text, style), (0, 0, 1, 2)))
    return Group(*parts)


def stored_model(listing: Listing) -> RenderableType:
    """Renders a stored model's facts, the size of its parts, and its tensors with repeated layers folded."""
    totals = {part: sums["bytes"] for part, sums in tensors.totals(listing.entries).items()}
    parts = Table.grid(padding=(0, 2))
    for part, taken in totals.items():
        parts.add_row(Text(part, "dim"), bar(taken / sum(totals.values()), 40, "cyan"), size(taken))
    tree = Table.grid(padding=(0, 2))
    for justify in ("left", "left", "left", "right", "right"):
        tree.add_column(overflow="fold", justify=justify)
    rows = [*tensors.tree_rows(tensors.folded(listing.entries), is_full=False)]
    for row in rows[:_MAX_TENSOR_ROWS]:
        tree.add_row(Text(row[0]), *(Text(cell, "dim") for cell in row[1:5]))
    if len(rows) > _MAX_TENSOR_ROWS:
        tree.add_row(Text(f"and {len(rows) - _MAX_TENSOR_ROWS:,} more", "dim"))
    return Group(described(tensors.facts(listing)), Text(), parts, Text(), tree)


def checklist(report: Report, *, is_running: bool, is_brief: bool) -> RenderableType:
    """Renders each step with its state and notes. With `is_brief`, only the latest step has its notes."""
    current = next((name for name in STEPS if name not in report.passed), None)
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, activity in STEPS.items():
        if name not in report.passed:
            is_current = is_running and name == current
            text = Text(f"{activity}...", "cyan") if is_current else Text("waiting" if is_running else "not run", "dim")
            table.add_row(Text(f"[{'>' if is_current else ' '}] {name}", "bold cyan" if is_current else "dim"), text)
            continue
        has_passed = report.passed[name]
        is_latest = name == next(reversed(report.passed))
        notes = report.notes[name] if is_latest or not is_brief or report.notes[name] == [KEPT] else []
        label = Text(f"[x] {name}", "green") if has_passed else Text(f"[!] {name}", "bold red")
        table.add_row(label, Text("\n".join(notes) or ("passed" if has_passed else "failed")))
    return table


def layer_matches(layers: Sequence[LayerMatch]) -> RenderableType:
    """Renders each compared layer's error on a log scale that ends at its limit. The latest layer is at the top."""
    table = Table.grid(padding=(0, 2))
    table.add_row(*(Text(name, "dim") for name in ("layer", "", "error", "log scale, up to the limit", "worst stage")))
    for match in reversed(layers):
        verdict = Text("ok", "green") if match.holds else Text("DIFFERS", "bold red")
        meter = bar(_log_share(match), 26, "green" if match.holds else "red")
        table.add_row(Text(str(match.layer)), verdict, Text(f"{match.error:.1e}"), meter, Text(match.stage))
    return table


def _log_share(match: LayerMatch) -> float:
    if not match.holds:
        return 1
    return math.log(max(match.error, _SMALLEST_ERROR) / _SMALLEST_ERROR) / math.log(match.limit / _SMALLEST_ERROR)
