"""Reads settings from `key=value` arguments and config files, with their `base_config` chain, and edits those files."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from maxdeck import templates
from maxdeck.engine.config.maxtext import GROUPS, STUDENT, ungrouped
from maxdeck.engine.config.schema import FIELDS, SECRETS
from maxdeck.engine.config.values import parse_yaml, unquoted
from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import any_path
from maxdeck.engine.storage.files import local_path, read_text, write_atomically

JOB_TEMPLATES = templates.FOLDER / "jobs"
MAX_CONFIG_BYTES = 2**20
# Keys within a group, and names in a list, mean what they say too: there `none` is a word, and `007` is not 7.
_TEXTUAL = {*GROUPS, *(name for name, field in FIELDS.items() if field.annotation == tuple[str, ...])}


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Splits `[CONFIG] [key=value ...]` into the config's name and the overrides. A key's last value wins."""
    name = None
    overrides = dict[str, Any]()
    problems = []
    for index, argument in enumerate(arguments):
        key, equals, value = argument.partition("=")
        is_file = index == 0 and argument.endswith((".yml", ".yaml")) and os.path.isfile(argument)  # noqa: PTH113
        if equals and key.strip() and "/" not in key and not is_file:
            overrides |= ungrouped({key.strip(): unquoted(value)})
        elif index == 0:
            name = argument
        else:
            problems.append(
                f"Expected key=value, with no spaces around the =, but got {argument!r}. CONFIG goes first."
            )
    if problems:
        raise InputError(*problems)
    return name, overrides


def is_secret(key: str) -> bool:
    """Returns whether a key holds a secret, also under a prefix such as `teacher_overrides.`."""
    return key.strip().rpartition(".")[2] in SECRETS


def without_secrets(arguments: Sequence[str]) -> tuple[list[str], str]:
    """Returns the arguments without `hf_access_token`, and the token."""
    pairs = [argument.partition("=") for argument in arguments]
    tokens = [unquoted(value) for key, equals, value in pairs if equals and is_secret(key)]
    return ["".join(pair) for pair in pairs if not (pair[1] and is_secret(pair[0]))], "".join(tokens[-1:])


def find_config(name: str, beside: Path = Path()) -> Path:
    """Returns the file that CONFIG names: a path, a run's folder or name, or a built-in template."""
    path = any_path(name) if "://" in name else beside / local_path(name)
    if (path / "config.yml").is_file():
        return path / "config.yml"  # A run folder.
    if path.exists() and not path.is_dir():
        return path
    built_in = {template.stem: template for template in JOB_TEMPLATES.glob("*.yml")}
    wanted = Path(name)
    if wanted.stem in built_in and wanted.suffix in ("", ".yml", ".yaml"):
        if len(wanted.parts) == 1:
            return built_in[wanted.stem]
        if {"configs", "post_train"} & set(wanted.parts):
            notice(f"{name} does not exist, so the built-in {wanted.stem}.yml stands in for it.")
            return built_in[wanted.stem]
    run = Path("runs", name, "config.yml")
    if run.is_file():
        return run
    known = ", ".join(sorted(built_in))
    raise InputError(f"No config file or template {name!r}.{did_you_mean(wanted.stem, built_in)} Templates: {known}.")


def read_config(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Returns a file's settings over those of its `base_config`, which is looked for beside it first."""
    if path.resolve() in children:
        raise InputError(
            f"{path} is its own base_config, through {children[-1]}. Remove one base_config to break the cycle."
        )
    settings = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path), textual=_TEXTUAL) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold lines of `key: value`, with a space after each colon.")
    _refuse_repeated_keys(settings, path)
    student = settings.get(STUDENT)
    # Their names are kept, since like key=value they win over a preset's shape.
    settings = ungrouped(settings) | ({STUDENT: [*student]} if isinstance(student, dict) else {})
    base = settings.pop("base_config", "")
    if not base:
        return settings
    is_from_above = str(base).startswith(f"{path.parent.name}/") and not (path.parent / str(base)).exists()
    parent = find_config(str(base), path.parent.parent if is_from_above else path.parent)  # As post_train/sft.yml.
    if parent.resolve() == path.resolve() and (JOB_TEMPLATES / path.name).exists():
        parent = JOB_TEMPLATES / path.name  # A user's own base.yml that builds on ours.
    inherited = read_config(parent, (*children, path.resolve()))
    if isinstance(student, dict) and isinstance(inherited.get(STUDENT), list):
        settings[STUDENT] += inherited[STUDENT]
    return inherited | settings


def with_template(name: str | None, arguments: Sequence[str], template: str) -> list[str]:
    """Returns a job's arguments with a built-in template beneath them. `name` is the CONFIG among them, if any.

    A file that has a `base_config` has chosen its own base, and gets nothing from the template.
    """
    if name is None:
        return [template, *arguments]
    path = find_config(name)
    if not path.is_file():  # A pipe can be read only once, which is left to the job.
        return [*arguments]
    own = read_config(path)
    if "base_config" in (parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path)) or {}):
        return [*arguments]
    defaults = read_config(JOB_TEMPLATES / f"{template}.yml")
    missing = [f"{key}={value}" for key, value in defaults.items() if key not in own]
    return [name, *missing, *arguments[1:]]


def _refuse_repeated_keys(settings: dict[str, Any], path: Path) -> None:
    """Refuses a key that has different values inside and outside a group, as `lora_rank` and `lora.lora_rank`."""
    seen: dict[str, Any] = {}
    for written, value in settings.items():
        if written.partition(".")[0] == STUDENT:  # Its keys exist to override the file's others.
            continue
        for name, given in ungrouped({written: value}).items():
            if seen.setdefault(name, given) != given:
                raise InputError(f"{path} has {name} twice, inside and outside its group. Remove one.")


def with_settings(text: str, settings: Mapping[str, Any]) -> str:
    """Returns a config file's text with some keys changed. Its comments, order and other lines stay as they are."""
    root = yaml.compose(text, yaml.BaseLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    if isinstance(root, yaml.MappingNode) and (root.flow_style or pairs[0][0].start_mark.column):
        raise InputError("The config is indented or in braces, so it cannot be edited in place. Name a new file.")
    for key, value in reversed(pairs):
        if key.value in settings:
            before = text[: key.end_mark.index]
            after = text[len(text[: value.end_mark.index].rstrip()) :]
            text = f"{before}: {_spelled(settings[key.value])}{after}"
    new = [f"{name}: {_spelled(x)}\n" for name, x in settings.items() if all(name != key.value for key, _ in pairs)]
    if not new:
        return text
    body = re.sub(r"(^|\n)\.\.\.\s*$", "", text).rstrip()
    separator = "\n\n" if body else ""
    return body + separator + "".join(new)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./+][\w./+-]*", value) else json.dumps(value)


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    """Sets some keys in a config file, which it creates if need be."""
    text = with_settings(read_text(path, MAX_CONFIG_BYTES) if path.exists() else "", settings)
    try:
        write_atomically(path.resolve(), text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
