"""Applies MaxText's shape keys that only some families have, such as num_experts, to the model's config.json."""

from collections.abc import Mapping
from typing import Any

from maxdeck.engine.config import architecture as shape
from maxdeck.engine.config import maxtext
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.config.block_diffusion import BLOCK_KEYS
from maxdeck.engine.config.values import parse_value


def spellings(architecture: Architecture) -> dict[str, str]:
    """Returns the config.json name of each of these keys that the model's family has."""
    file = shape.preset_file_of(architecture)
    found = dict[str, str]()
    optional = dict.fromkeys(["mtp_num_layers", *BLOCK_KEYS, *(file.options if file else ())])
    shapes = [architecture, optional, *([file.default, *file.presets.values()] if file else [])]
    for key, usual in maxtext.table()["shape_keys"].items():
        names = file.spellings.get(key, usual) if file else usual
        present = (name for each in shapes for name in reversed(names) if shape.has_dotted_key(each, name))
        if name := next(present, None):
            found[key] = name
    return found


def changes(architecture: Architecture, key: str, value: Any) -> bool:
    """Returns whether a key is set to something other than MaxText's default and the model's own value."""
    is_default = parse_value(value) == maxtext.table()["not_built"].get(key)
    return not is_default and with_family_keys(architecture, {key: value}) != architecture


def with_family_keys(architecture: Architecture, settings: Mapping[str, Any]) -> Architecture:
    """Returns the architecture with these keys applied."""
    table = maxtext.table()
    names = spellings(architecture) if settings.keys() & table["shape_keys"].keys() else {}
    for key, name in ((key, name) for key, name in names.items() if key in settings):
        value = parse_value(settings[key])
        if value == table["not_built"][key]:
            if (value in (-1, []) and key not in table["switched_off"]) or not shape.has_dotted_key(architecture, name):
                continue  # It is left unset.
            value = table["switched_off"].get(key, value)
        derived = table["derived_lists"].get(key, [])
        architecture = {n: x for n, x in shape.with_dotted_key(architecture, name, value).items() if n not in derived}
    return architecture
