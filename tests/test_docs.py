"""The manual against the code: its generated pages, its links, and its commands."""

import re
import runpy
import shlex

import typer

from maxdeck.cli.main import app
from maxdeck.engine.config import load, maxtext, show
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.config.sources import split_arguments
from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def words_of(line):
    """Without what a synopsis marks as optional or left out."""
    return shlex.split(re.sub(r" \[[^\]]*\]| \.\.\.", "", line), comments=True)[1:]


def commands_in(page):
    code = "".join(BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    return [words_of(line) for line in re.findall(r"^(?:\$ | *)(maxdeck(?: .*)?)$", code, re.MULTILINE)]


def test_the_references_are_fresh():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python docs/generate.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 100 and not broken


def parse(tree, words, *, is_whole):
    command, rest = tree, words
    while rest and hasattr(command, "commands") and not rest[0].startswith("-"):
        command, rest = command.commands[rest[0]], rest[1:]
    if is_whole:
        given = command.make_context("maxdeck", [*rest]).params
        settings = [x for name in ("arguments", "overrides") for x in given.get(name) or () if "=" in x]
    else:  # Prose leaves out what a command needs.
        options = {"--help", "--debug", *(name for each in command.params for name in each.opts)}
        assert {x.partition("=")[0] for x in rest if x.startswith("--")} <= options
        settings = [x for x in rest if re.match(r"[\w.]+=", x) and x != "key=value"]
    if words[:1] != ["suite"]:  # It has variables of its own.
        check_settings(split_arguments(settings)[1])


def check_settings(settings):
    given = {name: value for name, value in load._our_spelling(settings).items() if "architecture." not in name}
    for name, value in given.items():
        facts = show.explain(name)
        assert facts["status"] != "refused" or not maxtext.check({name: value}, {})
        assert facts["key"] not in FIELDS or not load._validate({facts["key"]: value})[1]


def test_commands_parse():
    tree, wrong = typer.main.get_command(app), []
    lines = [(page, words, True) for page in PAGES for words in commands_in(page)]
    for page in PAGES:
        lines += [(page, words_of(x), False) for x in re.findall(r"`(maxdeck [^`|]+)`", prose(page))]
    for page, words, is_whole in lines:
        try:
            parse(tree, words, is_whole=is_whole)
        except Exception as error:
            wrong.append(f"{page.name}: maxdeck {shlex.join(words)}: {error!r}")
    assert len(lines) > 100 and not wrong, "\n".join(wrong)
