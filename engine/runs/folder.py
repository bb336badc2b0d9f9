"""Defines the layout of a run's folder, names and finds runs, and reads a run's config, checkpoint list and output."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.formats.native import MaxdeckModel, saved_model, saved_steps
from maxdeck.engine.storage.buckets import (
    any_path,
    entries,
    failures_as_bad_input,
    failures_as_os_errors,
    file_sizes,
    in_bucket,
    read_range,
)
from maxdeck.engine.storage.files import cache_folder
from maxdeck.engine.text import one_line, printable

if TYPE_CHECKING:  # A monitor starts sooner without it.
    from maxdeck.engine.config.schema import Config

_OUTPUT_BYTES = 2**16


@dataclass(frozen=True)
class RunFolder:
    """Gives the paths within one run's folder, which may be in a bucket."""

    path: Path
    host: int = 0  # The index of the host that writes, in a multi-host job.

    @property
    def local(self) -> "RunFolder":
        """Returns the folder that a job writes to: this one, or for a bucket a spool on this host."""
        if not in_bucket(self.path):
            return self
        name = hashlib.sha256(str(self.path).encode()).hexdigest()[:16] + (f"-host{self.host}" if self.host else "")
        return RunFolder(cache_folder() / "spool" / name, self.host)

    @property
    def config(self) -> Path:
        """Returns the path of the run's resolved config."""
        return self.path / "config.yml"

    @property
    def requested(self) -> Path:
        """Returns the path of the record of the keys with which the run was first started."""
        return self.path / "requested.json"

    @property
    def annotations(self) -> Path:
        """Returns the path of the user's tags and note."""
        return self.path / "annotations.json"

    @property
    def events(self) -> Path:
        """Returns the folder of the event log, which has a subfolder for each writer."""
        return self.path / "events"

    @property
    def summary(self) -> Path:
        """Returns the path of the cached summary of the event log."""
        return self.path / "summary.json"

    @property
    def tensorboard(self) -> Path:
        """Returns the folder of TensorBoard's event files."""
        return self.path / "tensorboard"

    @property
    def control(self) -> Path:
        """Returns the folder in which a live job looks for requests."""
        return self.path / "control"

    @property
    def logs(self) -> Path:
        """Returns the folder of text logs, such as a detached job's output."""
        return self.path / "logs"

    @property
    def profiles(self) -> Path:
        """Returns the folder of profiler traces."""
        return self.path / "profiles"

    @property
    def rollouts(self) -> Path:
        """Returns the folder of the completions that RL has sampled."""
        return self.path / "rollouts"

    @property
    def checkpoints(self) -> Path:
        """Returns the folder that has a subfolder for each saved step."""
        return self.path / "checkpoints"

    def saved_model(self) -> MaxdeckModel | None:
        """Returns the run's committed checkpoints as a model, or None if it has none."""
        return saved_model(self.path)


def settings_name(config: "Config") -> str:
    """Returns a name that is equal for keys that describe the same training, however long and wherever it runs."""
    from maxdeck.engine.config.schema import Tag, keys_with  # It is slow to import, and monitors do not need it.

    paths = {name: value for name, value in config.flat().items() if name.endswith("_path") and value}
    paths.pop("lora_module_path", None)  # It holds patterns.
    config = config.updated(**{name: os.path.normpath(path) for name, path in paths.items()})
    model = config.model
    ignored = set(keys_with(Tag.NOT_IN_RUN_NAME))
    identity: dict[str, object] = {
        "shape": model.architecture,
        "start": [model.load_parameters_path, config.checkpoint.load_full_state_path, config.run.init_weights_seed],
        "numerics": config.compute.model_dump(include={"dtype", "weight_dtype", "dropout_rate", "enable_dropout"}),
        # Without defaults, so that a new key does not rename existing runs.
        "data": config.data.model_dump(exclude_defaults=True, exclude=ignored),
        "batch": config.batch.model_dump(exclude_defaults=True),
        "optimizer": config.optimizer.model_dump(exclude_defaults=True),
    }
    if config.compute.quantization:
        identity["quantization"] = config.compute.quantization
    if config.run.objective_path:
        identity["objective"] = config.run.objective_path
    if losses := config.losses.model_dump(exclude_defaults=True):
        identity["losses"] = losses
    if diloco := config.diloco.model_dump(exclude_defaults=True, exclude=ignored):
        identity["diloco"] = diloco
    if config.lora.enable_lora:
        identity["lora"] = [config.lora.model_dump(exclude_defaults=True), config.compute.weight_quantization]
    for kind in config.all_kinds:
        identity |= kind.run_identity()
    how_read = {"adapter_base": model.adapter_base_path, "normalized": model.normalize_embedding_logits}
    if model.load_parameters_path or config.checkpoint.load_full_state_path:
        identity |= {name: value for name, value in how_read.items() if value}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    label = Path(model.model_name or model.load_parameters_path).name or model.architecture.get("model_type", "run")
    return f"{re.sub(r'[^a-z0-9.]+', '-', str(label).lower()).strip('.-')[:40] or 'run'}-{digest}"


def folder_of(config: "Config", name: str) -> RunFolder:
    """Returns the folder for a run of this name. Raises if a run there would overwrite unrelated files."""
    path = any_path(config.run.base_output_directory) / name
    run = RunFolder(path)
    with failures_as_bad_input(path):
        taken = [] if run.events.is_dir() else [own.name for own in (run.config, run.checkpoints) if own.exists()]
    if taken:
        raise InputError(
            f"{path} is not a maxdeck run, and a run would overwrite its {taken[0]}. Set another run_name."
        )
    return run


def working_directory_of(run: RunFolder, output_directory: str) -> Path | None:
    """Returns the folder in which a run was started, if that is elsewhere and a relative output folder tells."""
    if in_bucket(run.path) or "://" in output_directory:
        return None
    relative = Path(output_directory).parts
    parent = run.path.absolute().parent.parts
    depth = len(parent) - len(relative)
    if depth < 1 or parent[depth:] != relative:
        return None
    found = Path(*parent[:depth])
    return None if found.resolve() == Path.cwd() else found


def list_runs(directory: Path) -> list[RunFolder]:
    """Returns the runs in a directory by name, or the directory itself if it is a run."""
    with failures_as_bad_input(directory):
        if (directory / "events").is_dir():
            return [RunFolder(directory)]
        folders = sorted(directory.iterdir()) if directory.is_dir() else []
        return [RunFolder(path) for path in folders if _holds_events(path)]


def find_run(name: str, output_directory: str = "runs") -> RunFolder:
    """Finds a run by its path, or by its name in the output directory. Raises an InputError if there is none."""
    directory = any_path(output_directory)
    for path in (any_path(name), *([] if "://" in name else [directory / name])):
        with failures_as_bad_input(path):
            if (path / "events").is_dir():
                return RunFolder(path)
    hint = did_you_mean(name, (run.path.name for run in list_runs(directory)))
    raise InputError(f"No run at {name} or in {directory}.{hint} `maxdeck runs list` shows the runs.")


def _holds_events(path: Path) -> bool:
    with suppress(PermissionError):  # Such as lost+found.
        return (path / "events").is_dir()
    return False


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested settings into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + one_line(name)
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def read_settings(run: RunFolder) -> dict[str, Any]:
    """Returns the run's config.yml as flat, unvalidated settings. They are empty if it is unreadable."""
    from maxdeck.engine.config.values import parse_yaml  # Imported late, so that a monitor starts sooner.

    with suppress(OSError, InputError), failures_as_os_errors(run.path):
        settings = parse_yaml(read_range(run.config, 0, 2**20).decode(errors="replace"), "config.yml")
        return flattened(settings) if isinstance(settings, dict) else {}
    return {}


def read_checkpoints(run: RunFolder) -> tuple[str, ...]:
    """Returns the sorted names in the run's checkpoint folder, without uncommitted steps."""
    with suppress(OSError, InputError):
        others = (name for name in entries(run.checkpoints) if not name.isdecimal())
        return tuple(sorted([*others, *(path.name for path in saved_steps(run.checkpoints))]))
    return ()


def read_output(run: RunFolder) -> tuple[str, ...]:
    """Returns the last lines that the latest detached job printed. A redrawn line is kept in its last form."""
    with suppress(OSError):
        if sizes := {name: size for name, size in file_sizes(run.logs).items() if name.startswith("output-")}:
            name, size = max(sizes.items())
            text = read_range(run.logs / name, max(0, size - _OUTPUT_BYTES), size).decode(errors="replace")
            lines = text.removesuffix("\n").split("\n")[size > _OUTPUT_BYTES :]
            return tuple(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
    return ()
