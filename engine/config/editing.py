"""Changes some keys of a config file, and leaves its comments, order and other lines as they are."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from maxdeck.engine.config.sources import MAX_CONFIG_BYTES
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import read_text, write_atomically


def with_settings(text: str, settings: Mapping[str, Any]) -> str:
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
    body = re.sub(r"(^|\n)\.\.\.\s*$", "", text).rstrip()
    return body + "\n\n" * bool(body) + "".join(new) if new else text


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./+][\w./+-]*", value) else json.dumps(value)


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    text = with_settings(read_text(path, MAX_CONFIG_BYTES) if path.exists() else "", settings)
    try:
        write_atomically(path.resolve(), text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
