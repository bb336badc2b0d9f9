"""Chooses the XLA and libtpu flags for a chip, for every command that opens it or compiles for it."""

import os
from functools import cache

from maxdeck import templates
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.notices import without_tokens

_XLA = "XLA_FLAGS"
_LIBTPU = "LIBTPU_INIT_ARGS"


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    return parse_yaml((templates.FOLDER / "xla_flags.yml").read_text(), "xla_flags.yml")


def _name_of(flag: str) -> str:
    """Returns the same name for `--xla_a=false`, `--xla_a` and libtpu's `--noxla_a`."""
    return flag.partition("=")[0].lstrip("-").removeprefix("no")


def flag_variables(config: HardwareConfig, platform: str, chip_name: str, devices: int) -> dict[str, str]:
    """Returns the environment variable that holds a chip's default flags and the user's own, unless there are none.

    `devices` counts those of all hosts. The user's flags come last, so they also win under another spelling.
    """
    variable = _LIBTPU if platform == "tpu" else _XLA
    own = os.environ.get(variable, "")
    names_a_file = variable == _XLA and own.strip()[:1] not in ("", "-")  # XLA then reads its flags from that file.
    entry = _table().get(chip_name if platform == "tpu" else platform, {})
    defaults = entry.get("always", []) + (entry.get("collectives", []) if devices > 1 else [])
    if names_a_file or not config.default_xla_flags:
        defaults = []
    taken = {_name_of(flag) for flag in own.split()}
    added = [flag for flag in defaults if _name_of(flag) not in taken]
    flags = " ".join(filter(None, [*added, own]))
    return {variable: flags} if flags else {}


def flags_in_effect(platform: str) -> list[str]:
    """Returns the flags that this process's compiler reads from the environment, without any access token."""
    variables = (_XLA, _LIBTPU) if platform == "tpu" else (_XLA,)
    return [flag for name in variables for flag in without_tokens(os.environ.get(name, "")).split()]
