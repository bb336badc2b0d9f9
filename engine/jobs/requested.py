"""Records the keys with which a run was first started, so that a clone of it can leave the automatic ones open.

The run's config.yml cannot tell: in it, every automatic choice is filled in.
"""

import glob
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxdeck.engine import notices
from maxdeck.engine.config.architecture import SHAPE_KEYS
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import defaults, without_defaults
from maxdeck.engine.config.sources import read_config
from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.folder import RunFolder, working_directory_of
from maxdeck.engine.storage.buckets import read_whole
from maxdeck.engine.storage.files import write_atomically

_PLACE_KEYS = ("run_name", "base_output_directory")


def changed_settings(settings: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that differ from those before, as JSON data."""
    now, then = json.loads(json.dumps([settings, before]))
    return {key: value for key, value in now.items() if value != then.get(key)}


def record_request(run: RunFolder, given: Config, resolved: Config) -> None:
    """Stores a new run's keys as they were given and as they were resolved. It does nothing on a resume."""
    if not run.host and not run.local.config.exists():
        write_atomically(run.local.requested, request_record(given, resolved))


def request_record(given: Config, resolved: Config) -> bytes:
    """Returns the content of a run's requested.json."""
    configs = {"given": given, "resolved": resolved}
    content = {name: without_defaults(config.flat()) for name, config in configs.items()}
    return json.dumps(content, indent=1).encode()


def settings_to_clone(run: RunFolder, resolved: Config | None = None) -> dict[str, Any]:
    """Returns the keys that repeat a run under another name: those it was given, and those that a resume changed.

    If the run has no record of them, the result has every key that differs from its default. `resolved` is the
    run's config at an earlier step, to use in place of its latest.
    """
    stored = (resolved or merge_settings(read_config(run.config), {})).flat()
    settings = without_defaults(stored)
    with suppress(OSError, ValueError, KeyError, TypeError):
        request = json.loads(read_whole(run.requested))
        settings = _without_implied_shape(request["given"] | changed_settings(stored, defaults() | request["resolved"]))
    if stored["enable_lora"]:  # Without the key, LoRA would take another rate than the default.
        settings["learning_rate"] = stored["learning_rate"]
    started_in = working_directory_of(run, stored["base_output_directory"])
    return {key: _relocated(key, value, started_in) for key, value in settings.items() if key not in _PLACE_KEYS}


def _without_implied_shape(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the model's architecture and sizes, if the model that the other keys name gives the same ones."""
    others = {key: value for key, value in settings.items() if key not in ("architecture", *SHAPE_KEYS)}
    with suppress(InputError), notices.suppressed():
        if merge_settings(others, {}).model.architecture == settings.get("architecture"):
            return others
    return settings


def _relocated(key: str, value: Any, started_in: Path | None) -> Any:
    """Returns a path that was relative to another working directory as an absolute one."""
    is_path = key.endswith(("_path", "_file")) and isinstance(value, str) and value
    is_found = is_path and started_in and glob.glob(value, root_dir=started_in)  # noqa: PTH207 (it may be absolute)
    return str(started_in / value) if is_found and started_in else value
