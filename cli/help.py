"""Draws `--help`: the description, panels of commands and options, and examples that can be pasted.

A command's docstring is its help. The first paragraph is the summary in the list of commands. After a line
`Examples:`, each line is a shell command or a `#` comment.

Typer's own Rich help is not used. It takes twice as long to import, reads `[CONFIG]` as markup, and re-wraps examples.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperGroup

from maxdeck.tui.terminal import needs_ascii

Row = tuple[str, str]  # A name and its description.
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_WIDEST_NAME = 24  # A longer name has a line to itself, to leave space for the descriptions.


class HelpText(NamedTuple):
    """Holds a command's help, split into paragraphs of prose and lines of examples."""

    paragraphs: list[str]
    examples: list[str]


def help_text(command: Any) -> HelpText:
    """Parses a command's help. A group without examples of its own shows the first one of each subcommand."""
    prose, _, block = inspect.cleandoc(command.help or "").partition("\nExamples:\n")
    paragraphs = [" ".join(paragraph.split()) for paragraph in prose.strip().split("\n\n")]
    examples = [" ".join(line.split()) for line in block.splitlines() if line.strip()]
    if not examples:
        for subcommand in subcommands(command).values():
            examples += [line for line in help_text(subcommand).examples if not line.startswith("#")][:1]
    return HelpText(paragraphs, examples)


def subcommands(command: Any) -> dict[str, Any]:
    """Returns a group's visible commands by name, or nothing for a command that is not a group."""
    return {name: each for name, each in getattr(command, "commands", {}).items() if not each.hidden}


def command_panels(command: Any) -> dict[str, list[Row]]:
    """Returns the name and summary of each subcommand, under the title of its panel."""
    titles = getattr(command, "panels", None) or {"Commands": list(subcommands(command))}
    return {
        title: [(name, help_text(command.commands[name]).paragraphs[0]) for name in names]
        for title, names in titles.items()
        if names
    }


def wrap_example(example: str, width: int) -> list[str]:
    """Breaks a shell command between words, with backslashes, so that it can still be pasted."""
    if example.startswith("#") or len(example) <= width:
        return [example]
    first, *words = _SHELL_WORD.findall(example)
    lines = [first]
    for word in words:
        if len(f"{lines[-1]} {word} \\") <= width:
            lines[-1] += f" {word}"
        else:
            lines[-1] += " \\"
            lines.append(f"  {word}")
    return lines


def _parameter_rows(command: Any, context: Any, kind: str) -> Iterator[Row]:
    for parameter in command.get_params(context):
        record = parameter.get_help_record(context)
        if record and parameter.param_type_name == kind:
            name, description = record
            name = re.sub(r"<(int|float).*>", "N", name).replace("<str>", "TEXT")
            yield (parameter.metavar if kind == "argument" else name), description


def _panel(title: str, rows: Sequence[Row], name_width: int, width: int) -> str:
    from rich import box
    from rich.console import Console, Group, RenderableType
    from rich.panel import Panel
    from rich.table import Column, Table
    from rich.text import Text

    lines: list[RenderableType] = []
    for name, description in rows:
        is_long = len(name) > name_width
        if is_long:
            lines.append(Text(name, "bold cyan"))
        row = Table.grid(Column(width=name_width + 2, no_wrap=True), Column(overflow="fold"))
        row.add_row(Text("" if is_long else name, "bold cyan"), Text(description))
        lines.append(row)
    border = box.ASCII if needs_ascii(sys.stdout) else box.ROUNDED
    console = Console(width=width)
    with console.capture() as captured:
        heading = Text(title, "bold not dim")
        console.print(Panel(Group(*lines), border, title=heading, title_align="left", border_style="dim"))
    return captured.get()


def _write_help(command: Any, context: Any, formatter: Any) -> None:
    text = help_text(command)
    command.format_usage(context, formatter)
    for paragraph in text.paragraphs:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(paragraph)
    formatter.write_paragraph()
    parameter_panels = {
        "Arguments": list(_parameter_rows(command, context, "argument")),
        "Options": list(_parameter_rows(command, context, "option")),
    }
    for panels in (command_panels(command), parameter_panels):
        lengths = [len(name) for rows in panels.values() for name, _ in rows]
        name_width = max((n for n in lengths if n <= min(_WIDEST_NAME, formatter.width // 3)), default=0)
        for title, rows in panels.items():
            if rows:
                formatter.write(_panel(title, rows, name_width, formatter.width))
    formatter.write("\nExamples:\n")
    for example in text.examples:
        for line in wrap_example(example, formatter.width - 2):
            formatter.write(f"  {line}\n")


class HelpCommand(TyperCommand):
    """Defines a command whose help has panels and examples."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Returns the words of the usage line, without the braces and doubled brackets that Typer adds."""
        return ["[OPTIONS]", *(name for name, _ in _parameter_rows(self, ctx, "argument"))]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Writes the command's help into the formatter."""
        _write_help(self, ctx, formatter)


class HelpGroup(TyperGroup):
    """Defines a group of commands whose help has panels and examples."""

    panels: dict[str, Sequence[str]] = {}  # Command names by panel title. If it is empty, one panel lists them all.

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Writes the group's help into the formatter."""
        _write_help(self, ctx, formatter)
