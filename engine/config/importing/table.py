"""Reads the table of other trainers' settings, and says what one of their keys is called in maxdeck."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import yaml

from maxdeck import templates

_LISTS = ("irrelevant", "refused", "not_built", "not_built_extras")  # The first that has a name wins.


@cache
def table() -> dict[str, Any]:
    """Reads templates/importing.yml. Only an import or an unknown key pays for that."""
    return yaml.safe_load((templates.FOLDER / "importing.yml").read_text(encoding="utf-8"))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a name matches one of the table's patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def listing(name: str) -> tuple[str, str]:
    """Returns the section that lists a setting with no counterpart, and its reason. Both are empty if none does."""
    found = (
        (section, reason) for section in _LISTS for reason, names in table()[section].items() if matches(name, names)
    )
    return next(found, ("", ""))


def _counterparts(name: str) -> list[str]:
    """Returns the keys of maxdeck that a setting can become."""
    direct = (table()["copied"] | table()["copied_for_lora"] | table()["computed"]).get(name)
    if direct:
        return [direct] if isinstance(direct, str) else [*dict.fromkeys(filter(None, direct.values()))]
    if name == "template":
        return ["chat_template_path"]
    choices = (values for key, values in table()["choices"].items() if key.rpartition("/")[2] == name)
    first_keys = (next(iter(settings)) for values in choices for settings in values.values() if settings)
    return [*dict.fromkeys(key for key in first_keys if key != "not_built")]


def foreign_key_hint(name: str) -> str:
    """Returns what to do about a key of TRL, Axolotl or LLaMA-Factory, or nothing if the table lacks it."""
    aliases = (tool["aliases"][name] for tool in table()["tools"].values() if name in tool["aliases"])
    common = next(aliases, name)
    owners = "TRL, Axolotl or LLaMA-Factory"
    if keys := _counterparts(common):
        return f"It is a key of {owners}. Use {' or '.join(keys)}."
    section, reason = listing(common)
    if section == "refused":
        return f"It is a key of {owners} for {reason}, which is not built."
    if section:
        return f"It is a key of {owners} that is {'not needed' if section == 'irrelevant' else 'not built'}. {reason}"
    return ""
