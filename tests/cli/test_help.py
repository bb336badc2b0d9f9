"""Tests that `--help` groups the commands, shortens nothing, and gives examples that the parser accepts."""

import re
import shlex

import pytest
import typer

from maxdeck.cli.help import help_text, subcommands, wrap_example
from maxdeck.cli.main import app
from support import maxdeck

ROOT = typer.main.get_command(app)


def walk(command, path=()):
    yield path, command
    for name, inner in subcommands(command).items():
        yield from walk(inner, (*path, name))


COMMANDS = dict(walk(ROOT))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=lambda path: "-".join(path) or "maxdeck")


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def without_layout(text):
    return re.sub(r"[\s│|]", "", text)


def test_every_command_is_in_one_panel():
    listed = [name for names in ROOT.panels.values() for name in names]
    assert sorted(listed) == sorted(subcommands(ROOT))
    shown = maxdeck("--help").out
    assert all(f" {title} " in shown for title in ROOT.panels)


@every_command
def test_nothing_is_cut_short(path):
    command = COMMANDS[path]
    shown = maxdeck(*path, "--help").out
    assert max(map(len, shown.splitlines())) <= 80
    summaries = [help_text(inner).paragraphs[0] for inner in subcommands(command).values()]
    for text in [*help_text(command).paragraphs, *summaries, *(each.help for each in command.params)]:
        assert text.endswith(".")
        assert without_layout(text) in without_layout(shown)


@every_command
def test_the_printed_examples_parse(path):
    block = maxdeck(*path, "--help").out.partition("\nExamples:\n")[2].replace("\\\n", "")
    lines = re.findall(r'^ *(?:eval "\$\()?maxdeck ([^|)\n]*)', block, re.MULTILINE)
    assert lines and len(lines) == sum(not line.strip().startswith("#") for line in block.splitlines())
    for words in map(shlex.split, lines):
        assert tuple(words[: len(path)]) == path
        command = ROOT
        while subcommands(command):
            command = command.commands[words.pop(0)]
        command.make_context("maxdeck", words)


def test_a_wrapped_example_keeps_its_quoted_words_whole():
    example = """maxdeck decode prompt="I love to" 'a b c d e f' steps=1"""
    lines = wrap_example(example, 22)
    assert len(lines) > 2
    assert shlex.split("\n".join(lines).replace("\\\n", "")) == shlex.split(example)
