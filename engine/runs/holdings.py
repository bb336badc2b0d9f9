"""What a run's folder holds beside its events: its config, its checkpoints, and the job's own output."""

from contextlib import suppress
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage.buckets import entries, failures_as_os_errors, file_sizes, read_range
from maxdeck.engine.storage.native import saved_steps
from maxdeck.engine.text import one_line, printable

_OUTPUT_BYTES = 2**16


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + one_line(name)
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def read_settings(run: RunFolder) -> dict[str, Any]:
    from maxdeck.engine.config.values import parse_yaml  # Not before a monitor's first frame.

    with suppress(OSError, InputError), failures_as_os_errors(run.path):
        settings = parse_yaml(read_range(run.config, 0, 2**20).decode(errors="replace"), "config.yml")
        return flattened(settings) if isinstance(settings, dict) else {}
    return {}


def read_checkpoints(run: RunFolder) -> tuple[str, ...]:
    with suppress(OSError, InputError):
        others = (name for name in entries(run.checkpoints) if not name.isdecimal())
        return tuple(sorted([*others, *(path.name for path in saved_steps(run.checkpoints))]))
    return ()


def read_output(run: RunFolder) -> tuple[str, ...]:
    """The end of what the latest detached job printed. A progress bar's redrawn line is kept in its last form."""
    with suppress(OSError):
        if sizes := {name: size for name, size in file_sizes(run.logs).items() if name.startswith("output-")}:
            name, size = max(sizes.items())
            text = read_range(run.logs / name, max(0, size - _OUTPUT_BYTES), size).decode(errors="replace")
            lines = text.removesuffix("\n").split("\n")[size > _OUTPUT_BYTES :]
            return tuple(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
    return ()
