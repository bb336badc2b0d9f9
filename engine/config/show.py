"""Presents a config to people: as YAML that loads again, as differences, and as what each key means."""

from collections.abc import Mapping
from typing import Any

import yaml

from maxdeck.engine.config import maxtext
from maxdeck.engine.config.importing.table import foreign_key_hint
from maxdeck.engine.config.load import DEFAULT_RATE, choices
from maxdeck.engine.config.schema import FIELDS, SECRETS, SECTION_OF, SECTIONS, Config
from maxdeck.engine.config.sources import JOB_TEMPLATES, read_config
from maxdeck.engine.config.upgrades import implicit_settings
from maxdeck.engine.config.values import parse_value
from maxdeck.engine.errors import InputError, did_you_mean

_STRUCTURE = dict.fromkeys(maxtext.GROUPS, "MaxText's group of keys. They work within it, after its name, or alone.")
_STRUCTURE["base_config"] = "In a file: the file or template that it builds on."
_STRUCTURE[DEFAULT_RATE] = (
    "In a template: the learning rate if none is given. LoRA takes ten times as much, up to 3e-4."
)


def defaults() -> dict[str, Any]:
    """Returns every key's default."""
    return Config.from_flat({}).flat()


def without_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a flat config that a file needs to give the same job.

    With LoRA, `learning_rate` is always kept, because a file without it would get LoRA's higher default.
    """
    default = defaults()
    needed = ("learning_rate",) if settings["enable_lora"] else ()
    return {name: value for name, value in settings.items() if value != default[name] or name in needed}


def to_yaml(settings: Mapping[str, Any]) -> str:
    """Formats settings as a config file, by section, with `auto` for None."""
    parts = []
    for title in SECTIONS:
        section = {k: "auto" if v is None else v for k, v in settings.items() if SECTION_OF[k] == title}
        if section:
            parts.append(f"# {title}\n" + yaml.safe_dump(section, sort_keys=False, allow_unicode=True))
    return "\n".join(parts)


def differences(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that differs. Keys within mappings get dotted names."""
    found: dict[str, tuple[Any, Any]] = {}
    for name in {**before, **after}:
        old = before.get(name)
        new = after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found |= differences(old, new, f"{prefix}{name}.")
        elif old != new:
            found[prefix + name] = (old, new)
    return found


def changes_since(stored: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the differences from a stored config. A key that was added since then had its default."""
    return differences(defaults() | dict(stored) | implicit_settings(stored), config.flat())


def explain(name: str) -> dict[str, Any]:
    """Returns what `maxdeck config explain` says of a key, which may be MaxText's or another trainer's."""
    (name,) = maxtext.ungrouped({name.removeprefix(f"{maxtext.TEACHER}."): None})
    if name in FIELDS:
        theirs = maxtext.table()["defaults"]
        jobs = maxtext.table()["job_defaults"]
        facts = {
            "key": name,
            "status": "honoured",
            "section": SECTION_OF[name],
            "description": FIELDS[name].description,
            "default": "" if name in SECRETS else defaults()[name],
            "choices": list(choices(name)),
            "maxtext_values": maxtext.RENAMED_VALUES.get(name, {}),
            "job_defaults": {
                f"{job}.yml": {"default": _in_template(job, name), "maxtext_default": values[name]}
                for job, values in jobs.items()
                if name in values
            },
        }
        return facts | ({"maxtext_default": theirs[name]} if name in theirs else {})
    if name in _STRUCTURE:
        return {"key": name, "status": "honoured", "description": _STRUCTURE[name]}
    if name in maxtext.known_keys():
        status, description = maxtext.explain(name)
        return {"key": name, "status": status, "description": description}
    if foreign := foreign_key_hint(name):
        description = f"{foreign} `maxdeck config import` translates a whole file."
        return {"key": name, "status": "refused", "description": description}
    hint = did_you_mean(name, [*FIELDS, *maxtext.known_keys()])
    raise InputError(f"Unknown key {name}.{hint} `maxdeck config show` lists the keys.")


def template_settings(name: str) -> dict[str, Any]:
    """Returns the keys that a built-in template sets, with its default rate as learning_rate."""
    given = read_config(JOB_TEMPLATES / f"{name}.yml")
    return {"learning_rate" if key == DEFAULT_RATE else key: value for key, value in given.items()}


def _in_template(job: str, name: str) -> Any:
    given = template_settings(job)
    return parse_value(given[name]) if name in given else defaults()[name]
