"""Writes commands.md and keys.md from the code: python docs/generate.py"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from maxdeck.cli.main import app
from maxdeck.engine.config.schema import SECTIONS
from maxdeck.engine.config.show import explain

NOTE = "<!-- Written by `python docs/generate.py`. Edit the code, and run that. -->"
TITLES = {"losses": "Experts, indexers and further tokens", "parallel": "Parallelism", "decode": "Decoding"}
TITLES |= {"dpo": "Preferences", "distill": "Distillation", "rl": "RL", "lora": "LoRA", "diloco": "DiLoCo"}


def prose(text: str) -> str:
    """Help is plain text, in which Markdown must find no markup but code."""
    return re.sub(r"`[^`]*`|[*<$]", lambda found: "\\" * (len(found[0]) == 1) + found[0], " ".join(text.split()))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---" for _ in header], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def value(given: Any) -> str:
    return "" if given in ("", [], {}) else f"`{given if isinstance(given, str) else json.dumps(given)}`"


def parameter(each: Any) -> tuple[str, str, str]:
    """From its fields, since the layout of Typer's own help changes with its version."""
    if each.param_type_name == "argument":
        return f"`{each.metavar}`", value(each.default or ""), prose(each.help)
    takes = "" if each.is_flag else each.metavar or "VALUE"
    default = "required" if each.required else value("" if each.is_flag or each.default is None else each.default)
    return f"`{', '.join(each.opts)} {takes}".rstrip() + "`", default, prose(each.help)


def command(each: Any, name: str) -> Iterator[str]:
    yield f"{'#' * max(2, len(name.split()))} {name}"
    for paragraph in each.help.split("\n\n"):
        text, _, example = paragraph.partition("Example: ")
        yield f"{prose(text)} Example: `{example.strip()}`".lstrip() if example else prose(text)
    if each.params:
        ordered = sorted(each.params, key=lambda x: x.param_type_name)  # Arguments first.
        yield table(("Argument or option", "Default", "Meaning"), map(parameter, ordered))
    for inner_name, inner in getattr(each, "commands", {}).items():
        yield from () if inner.hidden else command(inner, f"{name} {inner_name}")


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Each takes `--help`. [Configuration](config.md) explains `CONFIG`, `key=value` and the exit codes."
    yield from command(typer.main.get_command(app), "maxdeck")


def key(name: str) -> tuple[str, str, str, str]:
    facts = explain(name)
    theirs = value(facts["maxtext_default"]) if "maxtext_default" in facts else ""
    choices = f" One of {', '.join(map(value, facts['choices']))}." if facts["choices"] else ""
    default = "auto" if facts["default"] is None else value(facts["default"])
    return f"`{name}`", default, theirs, prose(facts["description"]) + choices


def keys() -> Iterator[str]:
    yield "# Keys"
    yield "[Configuration](config.md) says how to set them. The default of MaxText's `base.yml` is given if it differs."
    for title, section in SECTIONS.items():
        yield f"## {TITLES.get(title, title.replace('_', ' ').capitalize())}"
        yield table(("Key", "Default", "MaxText's", "Meaning"), map(key, section.model_fields))


def pages() -> dict[Path, str]:
    return {Path(__file__).with_name(f"{x.__name__}.md"): "\n\n".join((NOTE, *x())) + "\n" for x in (commands, keys)}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
