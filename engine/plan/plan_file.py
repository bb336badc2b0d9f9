"""Writes a chosen plan into a config file, together with the keys that the job was planned with."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxdeck.engine.config.load import template_for
from maxdeck.engine.config.schema import SECRETS
from maxdeck.engine.config.sources import split_arguments, write_settings
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import local_path


class PlanFile:
    """Holds a job's `[CONFIG] [key=value ...]`, without secrets, and writes plans for it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        (self.config_name, keys) = split_arguments(arguments)
        self.keys = {name: value for name, value in keys.items() if name not in SECRETS}

    def suggested_name(self) -> str:
        """Returns the job's own config if it is a file, or else a name that no file has yet."""
        if self.config_name and local_path(self.config_name).is_file():
            return self.config_name
        names = ("job.yml", "plan.yml", *(f"plan-{number}.yml" for number in range(2, 1000)))
        return next((name for name in names if not Path(name).exists()), "")

    def writable(self, name: str) -> Path:
        """Returns the path of a config that may be written: a new file, or the job's own config."""
        path = local_path(name)
        if path.suffix not in (".yml", ".yaml") or not path.parent.is_dir() or path.is_dir():
            raise InputError(f"{name} should be a .yml file in a folder that exists.")
        if path.exists() and not (self.config_name and path.resolve() == local_path(self.config_name).resolve()):
            raise InputError(f"{name} exists, and this plan is not for it. Give it as CONFIG too, or name a new file.")
        return path

    def settings(self, path: Path, planned: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys that `write` sets in a file: its base config if it is new, the job's keys and the plan's."""
        base = None if path.exists() else self.config_name or template_for(self.keys)
        if base and local_path(base).exists():
            base = os.path.relpath(local_path(base), path.parent)
        return {**({"base_config": base} if base else {}), **self.keys, **planned}

    def write(self, path: Path, planned: Mapping[str, Any]) -> None:
        """Writes the job's keys and a plan's keys to a config file."""
        write_settings(path, self.settings(path, planned))
