"""Renders a group of RL's rollouts, with its completions side by side."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from maxdeck.engine.runs.rollouts import StoredCompletion, StoredGroup
from maxdeck.engine.text import figure, one_line, printable

_COLUMN_WIDTH = 38
_ENDINGS = {"length": "cut off at the token limit", "turns": "cut off at max_turns"}


def group_page(
    group: StoredGroup, width: int, *, before: StoredGroup | None = None, query: str = "", most: int | None = 600
) -> RenderableType:
    """Renders a group, best completion first. `before` has its earlier scores. A turn shows `most` characters."""
    turns = group.prompt if isinstance(group.prompt, list) else [{"role": "user", "content": group.prompt}]
    heading = [Text(one_line(f"step {group.step}, {group.where}"), "bold"), *_turns(turns, query, most)]
    if group.answer is not None:
        heading.append(Text.assemble(("expected: ", "dim"), _shortened(group.answer, most)))
    order = sorted(range(len(group.completions)), key=lambda number: -group.completions[number].advantage)
    cells = [
        _completion(number, group.completions[number], before.completions[number] if before else None, query, most)
        for number in order
    ]
    columns = max(1, min(len(cells), width // _COLUMN_WIDTH))
    grid = Table.grid(padding=(1, 2, 0, 0), collapse_padding=False, expand=True)
    for _ in range(columns):
        grid.add_column(ratio=1, overflow="fold")
    for first in range(0, len(cells), columns):
        grid.add_row(*cells[first : first + columns])
    return Group(*heading, Text(), grid)


def _completion(
    number: int, completion: StoredCompletion, before: StoredCompletion | None, query: str, most: int | None
) -> RenderableType:
    def shown(new: float | None, old: float | None) -> str:
        return _score(new) if before is None or old == new else f"{_score(old)} -> {_score(new)}"

    earlier = before or completion
    style = "bold green" if completion.advantage > 0 else "bold red" if completion.advantage < 0 else "bold"
    reward, advantage = shown(completion.reward, earlier.reward), shown(completion.advantage, earlier.advantage)
    scores = (f"{name} {shown(score, earlier.scores.get(name))}" for name, score in completion.scores.items())
    lines = [
        Text(f"#{number + 1} reward {reward}, advantage {advantage}", style),
        Text(one_line(", ".join([*scores, f"{len(completion.ids)} tokens"])), "dim"),
        *_turns(completion.messages, query, most, has_roles=len(completion.messages) > 1),
    ]
    if note := completion.error or _ENDINGS.get(completion.ending):
        lines.append(Text(one_line(f"[{note}]"), "yellow"))
    return Group(*lines)


def _turns(messages: Sequence[dict[str, Any]], query: str, most: int | None, has_roles: bool = True) -> Iterator[Text]:
    for message in messages:
        functions = (call.get("function", {}) for call in message.get("tool_calls") or ())
        calls = [f"{x.get('name')}({json.dumps(x.get('arguments'), ensure_ascii=False)})" for x in functions]
        pieces = [
            (message.get("reasoning_content"), "italic"),
            (message.get("content"), ""),
            *((x, "cyan") for x in calls),
        ]
        text = Text("\n").join(Text(_shortened(piece, most), style) for piece, style in pieces if piece)
        if query:
            text.highlight_words([query], "reverse", case_sensitive=False)
        yield Text.assemble((one_line(message.get("role")) + ": ", "dim"), text) if has_roles else text


def _shortened(value: Any, most: int | None) -> str:
    """Keeps both ends of a long text, since an answer is usually at its end."""
    text = str(value)
    if most and len(text) > most:
        text = f"{text[: most // 2]} [{len(text) - most:,} more characters] {text[-most // 2 :]}"
    return printable(text)


def _score(value: float | None) -> str:
    return "none" if value is None else figure(value, 3)
