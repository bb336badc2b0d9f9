"""Writes commands.md and keys.md from the code. Run it as `python docs/generate.py`."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from maxdeck.cli.help import command_panels, help_text, wrap_example
from maxdeck.cli.main import app
from maxdeck.engine.config.schema import SECTIONS
from maxdeck.engine.config.show import explain

NOTE = "<!-- Written by `python docs/generate.py`. Edit the code, and run that. -->"
TITLES = {
    "losses": "Auxiliary losses: experts, indexers and multi-token prediction",
    "parallel": "Parallelism",
    "decode": "Decoding",
}
TITLES |= {"dpo": "Preferences", "distill": "Distillation", "rl": "RL", "lora": "LoRA", "diloco": "DiLoCo"}
TITLES |= {"kto": "KTO", "reward": "Reward models"}


def prose(text: str) -> str:
    """Escapes plain text so that Markdown finds no markup in it except code spans."""
    return re.sub(
        r"`[^`]*`|[*<$]", lambda found: f"\\{found[0]}" if len(found[0]) == 1 else found[0], " ".join(text.split())
    )


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Formats a Markdown table."""
    lines = [header, ["---" for _ in header], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def value(given: Any) -> str:
    """Formats a value as a code span, or as nothing if it is empty."""
    return "" if given in ("", [], {}) else f"`{given if isinstance(given, str) else json.dumps(given)}`"


def parameter(each: Any) -> tuple[str, str, str]:
    """Returns a parameter's table row. It reads the fields, since Typer's help layout changes between versions."""
    if each.param_type_name == "argument":
        return f"`{each.metavar}`", value(each.default or ""), prose(each.help)
    takes = "" if each.is_flag else each.metavar or "VALUE"
    default = "required" if each.required else value("" if each.is_flag or each.default is None else each.default)
    return f"`{', '.join(each.opts)} {takes}".rstrip() + "`", default, prose(each.help)


def command(each: Any, name: str) -> Iterator[str]:
    """Yields the blocks that describe a command and then its subcommands, in the order of `--help`."""
    text = help_text(each)
    inner_names = [inner for rows in command_panels(each).values() for inner, _ in rows]
    yield f"{'#' * max(2, len(name.split()))} {name}"
    yield from map(prose, text.paragraphs)
    if each.params:  # A group without options has only its subcommands' examples, which follow.
        lines = [line for example in text.examples for line in wrap_example(example, 116)]
        yield "\n".join(["```sh", *lines, "```"])
        ordered = sorted(each.params, key=lambda x: x.param_type_name)  # Arguments first.
        yield table(("Argument or option", "Default", "Meaning"), map(parameter, ordered))
    for inner in inner_names:
        yield from command(each.commands[inner], f"{name} {inner}")


def commands() -> Iterator[str]:
    """Yields the blocks of commands.md."""
    root = typer.main.get_command(app)
    yield "# Commands"
    yield (
        "Every command prints its part of this page with `--help`. [Configuration](config.md) explains `CONFIG`, "
        "`key=value` and the exit codes. In the examples, `mine` is the run that the example of `maxdeck train` "
        "creates, and `job.yml` is a config such as `maxdeck init` writes."
    )
    tasks = [
        (title, ", ".join(f"[`{name}`](#maxdeck-{name})" for name, _ in rows))
        for title, rows in command_panels(root).items()
    ]
    yield table(("Task", "Commands"), tasks)
    yield from command(root, "maxdeck")


def key(name: str) -> tuple[str, str, str, str]:
    """Returns a config key's table row: its name, default, MaxText's default and description."""
    facts = explain(name)
    theirs = value(facts["maxtext_default"]) if "maxtext_default" in facts else ""
    choices = f" One of {', '.join(map(value, facts['choices']))}." if facts["choices"] else ""
    default = "auto" if facts["default"] is None else value(facts["default"])
    return f"`{name}`", default, theirs, prose(facts["description"]) + choices


def keys() -> Iterator[str]:
    """Yields the blocks of keys.md."""
    yield "# Keys"
    yield "[Configuration](config.md) says how to set them. The default of MaxText's `base.yml` is given if it differs."
    for title, section in SECTIONS.items():
        yield f"## {TITLES.get(title, title.replace('_', ' ').capitalize())}"
        yield table(("Key", "Default", "MaxText's", "Meaning"), map(key, section.model_fields))


def pages() -> dict[Path, str]:
    """Returns the text of each generated page by its path."""
    return {Path(__file__).with_name(f"{x.__name__}.md"): "\n\n".join((NOTE, *x())) + "\n" for x in (commands, keys)}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
