"""Renders chat answers as Markdown, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from maxdeck.engine.text import one_line, printable

# Rich would drop HTML, such as <think>, and an entity could spell a character that `printable` has not seen.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("entity")


def markdown(text: str) -> Markdown:
    """Renders a model's text as Markdown, with HTML tags shown literally and no hyperlinks."""
    shown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    shown.parsed = _PARSER.parse(printable(text))
    return shown


def side_by_side(names: Sequence[str], texts: Sequence[str]) -> RenderableType:
    """Renders one answer at full width, or several in columns under their models' names."""
    if len(texts) == 1:
        return markdown(texts[0])
    table = Table(box=box.MINIMAL, expand=True, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(one_line(name)), ratio=1, overflow="fold")
    table.add_row(*map(markdown, texts))
    return table


def answer_note(tokens: Sequence[int], finish_reasons: Sequence[str | None], seconds: float) -> Text:
    """Renders the length of each answer, why it ended if that was not the model's choice, and the time taken."""
    endings = {"length": ", at the limit", None: ", stopped"}
    counts = (f"{count} tokens{endings.get(reason, '')}" for count, reason in zip(tokens, finish_reasons, strict=True))
    return Text(f"{' and '.join(counts)}; {seconds:.1f} s", "dim")


@dataclass
class Tail:
    """Renders only the last screenful, since lines that have scrolled away cannot be redrawn."""

    whole: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self.whole, options.update(height=None), pad=False)
        yield SegmentLines(lines[-max(1, console.height - 2) :], new_lines=True)
