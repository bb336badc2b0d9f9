"""Stages and commits checkpoints in one of two tiers: the run's folder, which lasts, or a fast folder on each host."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from maxdeck.engine.checkpoints.manager.retention import RetentionPolicy, is_intact
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import numbered_folders, read_record
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import BucketSync
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage.buckets import entries, failures_as_bad_input, in_bucket, remove
from maxdeck.engine.storage.files import local_path, nearest_existing
from maxdeck.engine.storage.staging import UNFINISHED, discard, staged


@contextmanager
def _on_all_hosts(staging: AbstractContextManager[Path], channel: str) -> Iterator[Path]:
    """Enters and leaves a host's staging context so that a failure in either is raised on every host."""
    with ExitStack() as stack:
        with hosts.failing_together(Exception, OSError, channel):
            folder = stack.enter_context(staging)
        yield folder
        with hosts.failing_together(Exception, OSError, channel):
            stack.close()


class RunTier:
    """Saves checkpoints in the run's folder, on a disk or in a bucket. All hosts write into one folder.

    `is_in_place` returns whether the run's folder is still at its path.
    """

    channel = "saving"
    is_shared = True

    def __init__(
        self, run: RunFolder, config: CheckpointConfig, mirror: BucketSync | None, is_in_place: Callable[[], bool]
    ) -> None:
        self._is_in_place = is_in_place
        self._mirror = mirror
        self.folder = run.checkpoints if mirror else run.checkpoints.resolve()
        self.retention = RetentionPolicy(self.folder, config)
        self._last_save_finished = True
        if hosts.is_first():
            with failures_as_bad_input(self.folder):
                self._discard_unfinished()

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        """Yields the folder to write in, which becomes the checkpoint when the block ends. Every host must call it."""
        target = self.folder / str(step)
        with _on_all_hosts(self._staged(target) if hosts.is_first() else nullcontext(target), self.channel) as folder:
            yield self.folder / hosts.from_first(folder.name, self.channel)

    def require_held(self) -> None:
        """Raises unless the run's folder is still at its path, and is still this job's."""
        self._require_in_place()
        if self._mirror:
            self._mirror.require_lease()

    def upload_log(self) -> None:
        """Uploads the log of a run in a bucket, so that no checkpoint is committed before its steps' events."""
        if self._mirror and hosts.is_first():
            self._mirror.upload_now()

    def prune(self, step: int) -> None:
        """Applies the retention policy, on the first host."""
        if hosts.is_first():
            self.retention.prune()

    def _require_in_place(self) -> None:
        if not self._is_in_place():  # Staged files may have gone with the folder.
            raise OSError("the run's folder was moved or deleted")

    @contextmanager
    def _staged(self, target: Path) -> Iterator[Path]:
        self.require_held()
        if not self._last_save_finished:
            self._discard_unfinished()
        self._last_save_finished = False
        try:
            with staged(target) as folder:
                yield folder
                self._require_in_place()
        except Exception:
            if not self._mirror and not self._is_in_place():
                with suppress(OSError):  # Writes after a move create the old path anew. It goes only if it is empty.
                    self.folder.rmdir()
                    self.folder.parent.rmdir()
            raise
        self._last_save_finished = True

    def _discard_unfinished(self) -> None:
        """Deletes what a killed job or a failed save has left."""
        _remove_partial_folders(self.folder)
        for folder in numbered_folders(self.folder):
            if UNFINISHED in entries(folder):
                discard(folder)


class LocalTier:
    """Saves the shards of this host's devices on this host, which can then restore them without the network."""

    channel = "local"
    is_shared = False

    def __init__(self, run: RunFolder, config: CheckpointConfig) -> None:
        self.folder = local_folder(run, config)
        _remove_partial_folders(self.folder)

    def staging(self, step: int) -> AbstractContextManager[Path]:
        """Yields the folder to write in, which becomes the checkpoint when the block ends. Every host must call it."""
        return _on_all_hosts(staged(self.folder / str(step)), self.channel)

    def require_held(self) -> None:
        """Does nothing, since no other job or host uses this folder."""

    def upload_log(self) -> None:
        """Does nothing, since a local checkpoint counts only once the log names it."""

    def prune(self, step: int) -> None:
        """Deletes every local checkpoint but this step's, once all hosts have saved it."""
        hosts.exchange(None, self.channel)  # Until the log names the new one, the old one is needed.
        for name in entries(self.folder).keys() - {str(step)}:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def clear(self) -> None:
        """Deletes all of this host's local checkpoints."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # Another host's may be beside it.
            self.folder.parent.rmdir()


def local_folder(run: RunFolder, config: CheckpointConfig) -> Path:
    """Returns this host's folder for a run's local checkpoints, or raises if it is not writable."""
    name = hashlib.sha256(str(run.path if in_bucket(run.path) else run.path.resolve()).encode()).hexdigest()[:8]
    folder = local_path(config.local_checkpoint_directory).resolve() / f"{run.path.name}-{name}" / f"host{run.host}"
    nearest, is_writable = nearest_existing(folder)
    if not is_writable:
        raise InputError(f"Cannot write in {nearest}. Set local_checkpoint_directory to a folder such as /dev/shm.")
    return folder


def local_checkpoints(run: RunFolder, config: CheckpointConfig) -> tuple[Path, ...]:
    """Returns the local checkpoints that are intact on every host, newest first.

    The log decides which are this run's, since the folder may have been used by a run that was deleted or rolled back.
    """
    if not config.local_checkpoint_period:
        return ()
    folder = local_folder(run, config)
    logged = read_summary(run).local_saves if hosts.is_first() else {}

    def is_usable(step: str, token: str) -> bool:
        found = read_record(folder / step).get("local", {}) if is_intact(folder / step) else {}
        return found.get("token") == token and found["hosts"] in (1, hosts.count())

    own = [step for step, token in hosts.from_first([*logged.items()]) if is_usable(str(step), token)]
    common = set(own).intersection(*hosts.exchange(own).values())
    return tuple(folder / str(step) for step in sorted(common, reverse=True))


def _remove_partial_folders(parent: Path) -> None:
    for name in entries(parent):
        if name.startswith(".") and name.endswith(".partial"):
            remove(parent / name)
