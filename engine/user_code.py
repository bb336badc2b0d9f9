"""Runs the Python files that a user names in a key."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from maxdeck.engine.errors import InputError, first_line


def run_file(path: Path, given: str) -> ModuleType:
    """Runs a file as a new module. `given` is the `key=value` that names it, for messages."""
    spec = importlib.util.spec_from_file_location(f"maxdeck_{given.partition('=')[0]}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{given} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up.
    try:
        # From the text each time: cached bytecode would hide an edit made within the second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        is_internal = isinstance(error, ImportError) and (error.name or "").startswith("maxdeck.engine")
        fix = "maxdeck.engine is internal: import from maxdeck.families instead." if is_internal else "See --debug."
        raise InputError(f"{given} raised {type(error).__name__}: {first_line(error)}. {fix}") from error
    return module


def call_by_name(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a function with those of the keyword arguments that it accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return function(**{name: x for name, x in arguments.items() if takes_all or name in parameters})
