"""Completes shell command lines. Typer's completion ends `key=` with a space, and splits it at the `=` in bash."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from maxdeck import templates
from maxdeck.cli.output import say
from maxdeck.engine.errors import InputError


def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="bash|zsh|fish", help="Your shell.")],
) -> None:
    """Print the tab-completion script for bash, zsh or fish.

    The script completes commands, config keys, their values and run names.

    Examples:
      # In ~/.bashrc, or with zsh in ~/.zshrc
      eval "$(maxdeck completion bash)"
      # In ~/.config/fish/config.fish
      maxdeck completion fish | source
    """
    say((templates.FOLDER / "completion" / f"maxdeck.{shell}").read_text().rstrip())


def complete(context: typer.Context, line: str) -> None:
    """Prints each word that the last word of LINE could become. The completion scripts call this."""
    for ending in ("", "'", '"'):  # Closes a quote that is still open.
        with suppress(ValueError, InputError, OSError):
            *words, last = shlex.split(f"{line}\0{ending}")
            typed = last.removesuffix("\0")
            for word in sorted(set(candidates(context.find_root().command, words[1:], typed))):
                if word.startswith(typed) and word.isprintable():
                    say(word)
            return


def candidates(command: Any, words: list[str], typed: str) -> Iterator[str]:
    """Yields the possible words after `words`. The caller keeps those that start with `typed`."""
    while words and words[0] in getattr(command, "commands", {}):
        command = command.commands[words[0]]
        words = words[1:]
    options = {name: option for option in command.params for name in option.opts if name.startswith("--")}
    if words and words[-1] in options and not options[words[-1]].is_flag:
        listed = options[words[-1]].metavar or ""
        yield from listed.split("|") if "|" in listed else _paths(typed)
    elif typed.startswith("-"):
        yield from (*options, "--help")
    elif hasattr(command, "commands"):
        yield from (name for name, inner in command.commands.items() if not inner.hidden)
    else:
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from _arguments(" ".join(argument.metavar or "" for argument in arguments), words, typed)


def _arguments(usage: str, words: list[str], typed: str) -> Iterator[str]:
    from maxdeck.engine.config.architecture import presets
    from maxdeck.engine.config.load import choices
    from maxdeck.engine.config.schema import FIELDS
    from maxdeck.engine.config.sources import JOB_TEMPLATES
    from maxdeck.engine.runs.folder import list_runs

    key, equals, value = typed.partition("=")
    runs = (run.path.name for run in list_runs(Path(dict(pairwise(words)).get("--dir", "runs")).expanduser()))
    is_first = all(word.startswith("-") for word in words)
    if equals and key in FIELDS:
        booleans = ("true", "false") if FIELDS[key].annotation in (bool, bool | None) else ()
        known = {"model_name": presets(), "run_name": runs}.get(key) or choices(key) or booleans
        is_path = key.endswith(("_path", "_directory", "_dir", "_file"))
        yield from (f"{key}={option}" for option in (_paths(value) if is_path else known))
    elif "|" in usage:
        yield from usage.split("|")
    elif "KEY" in usage:
        yield from FIELDS
    else:
        if "key=value" in usage and not ("MODEL" in usage and is_first):
            yield from (f"{name}=" for name in FIELDS if typed or not is_first)
        if "CONFIG" in usage and (is_first or usage.count("CONFIG") > 1):
            yield from (path.name for path in JOB_TEMPLATES.glob("*.yml"))
            yield from (path for path in _paths(typed) if path.endswith((".yml", ".yaml", "/")))
        if "SUITE" in usage and is_first:
            yield from (path.stem for path in (templates.FOLDER / "suites").glob("*.yml"))
            yield from (path for path in _paths(typed) if path.endswith((".yml", ".yaml", "/")))
        if "RUN" in usage or ("MODEL" in usage and is_first):
            yield from runs
        if "RUN" in usage or "FOLDER" in usage or "DST" in usage or "FILE" in usage or ("MODEL" in usage and is_first):
            yield from (path for path in _paths(typed) if typed and (path.endswith("/") or "FILE" in usage))


def _paths(typed: str) -> Iterator[str]:
    folder = typed[: typed.rfind("/") + 1]
    start = typed.rpartition("/")[2]
    with suppress(OSError, RuntimeError):
        for path in Path(folder).expanduser().iterdir():
            if start.startswith(".") or not path.name.startswith("."):
                yield folder + path.name + ("/" if path.is_dir() else "")
