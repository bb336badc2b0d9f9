"""Deletes a run, unless a job is using it, and finds the other runs that may need it."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.bucket_sync import Lease
from maxdeck.engine.runs.folder import RunFolder, list_runs, read_settings
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage import buckets
from maxdeck.engine.storage.lock import exclusive
from maxdeck.engine.storage.staging import discard


def dependent_runs(run: RunFolder) -> list[RunFolder]:
    """Returns the runs beside this one whose settings name it, as an adapter's base, a reference or a teacher do."""
    name = run.path.absolute().name
    found = []
    for other in list_runs(run.path.absolute().parent):
        with suppress(OSError):
            # Parsing every config would take seconds in a large folder.
            if other.path.name != name and os.fsencode(name) in buckets.read_whole(other.config):
                paths = (str(value) for key, value in read_settings(other).items() if key.endswith("_path"))
                if any(name in PurePosixPath(path).parts for path in paths):
                    found.append(other)
    return found


def require_deletable(run: RunFolder) -> None:
    """Raises an InputError if the folder is not an ended run, or if deleting it would take more than the run."""
    watch = Watch(run).catch_up()
    if watch.trouble:
        raise InputError(f"Cannot read {run.path}: {watch.trouble}.")
    if watch.is_live:
        raise InputError(f"{run.path} is running. Stop it first, with `maxdeck runs stop`.")
    if not watch.summary.attempts:
        raise InputError(f"{run.path} has no log of a maxdeck job, so it may not be a run. Delete it by hand.")
    if not buckets.in_bucket(run.path):
        if run.path.is_symlink():
            raise InputError(f"{run.path} is a link. To delete the run, name its folder: {run.path.resolve()}")
        if Path.cwd().is_relative_to(run.path.resolve()):
            raise InputError(f"The working directory is in {run.path.resolve()}. Run this from another folder.")
    inside = (run.path / name for name, is_folder in buckets.entries(run.path).items() if is_folder)
    for folder in inside:
        if nested := list_runs(folder):
            raise InputError(f"{run.path} holds another run, {nested[0].path}. Move or delete that first.")


def delete_run(run: RunFolder) -> None:
    """Deletes a run's folder with all that is in it. It holds the run meanwhile, so that no job can start there."""
    with buckets.failures_as_bad_input(run.path, "delete"), exclusive(run.local.path, run.path):
        if buckets.in_bucket(run.path):
            Lease(run.path).acquire()
            buckets.remove(run.checkpoints)  # First, so that an interrupted deletion still lists as a run.
            buckets.remove(run.path)
        discard(run.local.path)
