"""Refuses a job before its first step if its checkpoints could not be saved."""

import shutil
from pathlib import Path

from maxdeck.engine.checkpoints.manager.database import require_writable
from maxdeck.engine.checkpoints.manager.tiers import local_folder
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage.buckets import in_bucket, remove
from maxdeck.engine.storage.files import nearest_existing, rename_durably
from maxdeck.engine.text import size


def require_savable(run: RunFolder, config: CheckpointConfig, total_bytes: int, host_bytes: int) -> None:
    """Checks rights, renaming and free space on every host. `host_bytes` is what this host's devices hold."""
    with hosts.failing_together(InputError, InputError):
        _try_saving(run.path)
        if not in_bucket(run.path):
            _require_space(run.path, total_bytes, "base_output_directory")
        if config.local_checkpoint_period:
            _require_space(local_folder(run, config), host_bytes, "local_checkpoint_directory")


def _try_saving(folder: Path) -> None:
    name = f".probe-host{hosts.index()}"
    try:
        if not in_bucket(folder):
            _try_renaming(folder / name)
        require_writable(folder, name)
    except OSError as error:
        if in_bucket(folder):
            fix = "Each host must be allowed to create, read and delete objects there."
        else:
            fix = "Set another base_output_directory, in which files can be written and folders can be renamed."
        cause = error.strerror or first_line(error)
        raise InputError(f"Checkpoints cannot be saved in {folder}: {cause}. {fix}") from error


def _try_renaming(folder: Path) -> None:
    """Renames a folder that has a file in it, as the commit of a checkpoint does."""
    renamed = folder.with_name(f"{folder.name}-renamed")
    try:
        remove(renamed)  # From a job that was killed here.
        remove(folder)
        folder.mkdir()
        (folder / "file").touch()
        rename_durably(folder, renamed)
    finally:
        remove(folder)
        remove(renamed)


def _require_space(folder: Path, needed: int, key: str) -> None:
    free = shutil.disk_usage(nearest_existing(folder)[0]).free
    if free < needed:
        raise InputError(
            f"A checkpoint takes {size(needed)}, and {folder} has {size(free)} free. Free some space, or set another "
            f"{key}."
        )
