"""Renders the tabs that are tables: time, checkpoints, config and health."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Group, RenderableType
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.text import Text

from maxdeck.engine.runs import health, records
from maxdeck.engine.runs.goodput import USES, Goodput
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.text import duration, figure, printable, size
from maxdeck.tui.render.figures import ABSENT, ago, bar, format_metric, metric_label
from maxdeck.tui.render.status import LEVELS, table

_DEFAULT_WIDTH = 10  # Of the column of default values.


def time_report(ledger: Goodput, attempts: int, width: int) -> RenderableType:
    """Renders a run's goodput, and where its wall-clock time went."""
    if ledger.goodput is None:
        return Text("No time has been logged yet.", "dim")
    rows = []
    for use, label in USES.items():
        seconds = ledger.seconds.get(use, 0)
        colour = {"steps": "green", "data": "red", "redone": "red", "down": "red"}.get(use, "yellow")
        share = seconds / ledger.total
        rows.append((label, duration(seconds), f"{share:.1%}", bar(share, min(max(width - 44, 4), 120), colour)))
    heading = Text.assemble((f"Goodput {ledger.goodput:.1%}", "bold"), f" of {duration(ledger.total)}")
    heading.append(f", over {attempts} start(s)")
    meaning = Text("Goodput is the share of wall-clock time spent on steps that were kept.\n", "dim")
    return Group(heading, meaning, table(("", "time", "share", ""), rows, right=(1, 2)))


def checkpoint_report(summary: Summary, folders: Sequence[str], path: str) -> RenderableType:
    """Renders the checkpoints in `folders`, newest first, with their times and headline metric from the event log."""
    known = {saved.step: saved for saved in summary.saves}
    metric = summary.headline.name
    rows: list[tuple[int, list[str | Text]]] = []
    for folder in folders:
        number, _, suffix = folder.lstrip(".").partition(".")
        if not (number.isascii() and number.isdecimal()):
            continue
        step = int(number)
        state = Text("unfinished" if suffix == "partial" else "damaged", "red") if suffix else Text("saved", "green")
        saved = None if suffix else known.get(step)
        facts = [ABSENT] * 3
        if saved:
            facts = [
                ago(saved.time),
                duration(saved.seconds or 0),
                ABSENT if saved.bytes is None else size(saved.bytes),
            ]
        values = [_at(summary, metric, step), _at(summary, f"eval/{metric}", step + 1, 1)]
        rows.append((step, [number, state, *facts, *values]))
    if not rows:
        reason = "yet" if summary.facts.checkpointing else "since enable_checkpointing=false"
        return Text(f"There are no checkpoints, {reason}.", "dim")
    columns = ("step", "state", "when", "took", "size", metric_label(metric), metric_label(f"eval/{metric}"))
    newest_first = [row for _, row in sorted(rows, key=lambda entry: -entry[0])]
    return Group(Text(printable(path), "dim", overflow="fold"), table(columns, newest_first, right=(0, 3, 4, 5, 6)))


def _at(summary: Summary, name: str, step: int, slack: int = 0) -> str:
    """Formats a metric's value near a step. It is marked with ~ unless it is from exactly that step."""
    span = summary.series[name].nearest(step) if name in summary.series else None
    if span is None or not span.first - slack <= step <= span.last + slack:
        return ABSENT
    return ("" if span.first == span.last == step else "~") + format_metric(name, span.mean)


def setting_text(value: Any) -> str:
    """Formats a config value, so that equal values read the same however they were written."""
    from maxdeck.engine.config.values import typed  # Imported late, to keep the first frame fast.

    if isinstance(value, str) and typed(value) is not None:
        value = typed(value)  # So that 3.0e-05 reads as its default, 3e-05, does.
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def settings_report(
    settings: Mapping[str, Any], defaults: Mapping[str, Any], query: str, meanings: Mapping[str, str], width: int
) -> RenderableType:
    """Renders the config keys that match `query`, with those that differ from their defaults first.

    `meanings` adds a column that says what each key does.
    """
    if not settings:
        return Text("The run's config.yml is missing or unreadable.", "dim")
    ranked = []
    for name, value in settings.items():
        text = setting_text(value)
        if query.lower() not in f"{name}={text}".lower():
            continue
        default = "auto" if defaults.get(name) is None else setting_text(defaults[name])
        meaning = (meanings.get(name, ""), "dim")
        if name.startswith("architecture.") or default == text:
            rank = 3 if name.startswith("architecture.") else 2
            ranked.append((rank, [(f"  {name}", ""), (text, ""), ("", ""), meaning]))
        else:
            rank = 1 if default == "auto" else 0
            ranked.append((rank, [(f"* {name}", "bold"), (text, "cyan"), (default or '""', "dim"), meaning]))
    if not ranked:
        return Text("No key matches.", "dim")
    header = [(title, "dim") for title in ("  key (* is not at its default)", "value", "default", "meaning")]
    rows = [header, *(row for _, row in sorted(ranked, key=lambda entry: entry[0]))]
    key_width = min(max(cell_len(row[0][0]) for row in rows), max(width // 2, 1))
    rest = width - key_width - _DEFAULT_WIDTH - 4
    widths = [key_width, 30, _DEFAULT_WIDTH, rest - 32] if meanings else [key_width, rest, _DEFAULT_WIDTH]
    return SegmentLines([line for row in rows for line in _folded(row, widths)], new_lines=True)


def _folded(cells: Sequence[tuple[str, str]], widths: Sequence[int]) -> Iterator[list[Segment]]:
    """Yields the lines of one row of texts with their styles. Rich's tables are too slow for a filter as you type."""
    columns = []
    for (text, _), width in zip(cells, widths, strict=False):
        pieces = [text] if len(text) <= width and text.isprintable() else textwrap.wrap(text, max(width, 2))
        columns.append([line for piece in pieces for line in chop_cells(piece, max(width, 2))])
    for texts in zip_longest(*columns, fillvalue=""):
        entries = zip(texts, cells, widths, strict=False)
        yield [
            Segment(set_cell_size(text, width + 2), Style.parse(style or "none")) for text, (_, style), width in entries
        ]


def rules_report(watch: Watch) -> RenderableType:
    """Renders the state of each health rule, and any damage to the event log."""
    firing = {alert.rule: Text(alert.level, f"bold {LEVELS[alert.level]}") for alert in watch.alerts}
    known = health.RULES | (health.ROLLOUT_RULES if watch.summary.facts.generates_batches else {})
    rules = [(rule, firing.get(rule, Text("quiet", "green")), Text(when, "dim")) for rule, when in known.items()]
    report = table(("rule", "now", "fires when"), rules)
    if damaged := watch.summary.damaged_lines:
        return Group(Text(f"{damaged} line(s) of the event log could not be read, and were skipped.", "yellow"), report)
    return report


def samples_report(samples: Sequence[records.TextSample]) -> Text:
    """Renders generated text samples, newest first."""
    return Text("\n\n").join(
        Text.assemble((f"step {sample.step}\n", "dim"), (sample.prompt, "bold"), sample.text)
        for sample in samples[::-1]
    )


def table_report(logged: records.LoggedTable) -> RenderableType:
    """Renders a table that the job logged."""
    rows = [[cell if isinstance(cell, str) else figure(cell) for cell in row] for row in logged.rows]
    return Group(Text(f"step {logged.step}", "dim"), table(logged.columns, rows))
