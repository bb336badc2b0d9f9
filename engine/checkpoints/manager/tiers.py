"""Commits staged checkpoints to one of two tiers: the run's folder, which lasts, or a fast folder on each host.

With several hosts, each stages its own shards, and the first joins them into one checkpoint of the run's folder.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tensorstore

from maxdeck.engine.checkpoints.manager.retention import RetentionPolicy, is_intact
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import ITEMS, RECORD_FILE, fingerprints, numbered_folders, read_record, seal_record
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import BucketSync
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage.buckets import (
    entries,
    failures_as_bad_input,
    file_sizes,
    in_bucket,
    remove,
    tensorstore_folder,
    write_whole,
)
from maxdeck.engine.storage.files import local_path, nearest_existing, rename_durably
from maxdeck.engine.storage.staging import UNFINISHED, copy_files, discard, staged

CHANNEL = "saving"
_HOST_DATABASE = "ocdbt.process_"
_PER_HOST_FILES = (f"{ITEMS}/{_HOST_DATABASE}", f"{ITEMS}/array_metadatas/", f"{ITEMS}/_sharding")
_LOCAL_INDEX = (f"{ITEMS}/manifest.ocdbt", f"{ITEMS}/d/")


def join_host_shards(local: Path, target: Path, seal: Callable[[Path], int]) -> int:
    """Moves every host's shards into `target`. The first host then indexes them, and returns `seal`'s result."""
    with contextlib.ExitStack() as stack:
        with hosts.failing_together(Exception, OSError, CHANNEL):
            folder = stack.enter_context(staged(target)) if hosts.is_first() else target
        folder = target.parent / hosts.from_first(folder.name, CHANNEL)
        names = [name for name in file_sizes(local) if hosts.is_first() or name.startswith(_PER_HOST_FILES)]
        names = [name for name in names if not name.startswith(_LOCAL_INDEX)]
        with hosts.failing_together(Exception, OSError, CHANNEL):
            (copy_files if in_bucket(target) else _move_files)(local, folder, names)
            shutil.rmtree(local)
        with hosts.failing_together(Exception, OSError, CHANNEL), stack.pop_all():
            if not hosts.is_first():
                return 0
            _index(folder / ITEMS)
            return seal(folder)


def _move_files(source: Path, target: Path, names: list[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


def _index(item: Path) -> None:
    """Writes one OCDBT database that refers to the hosts' own. No array's data is copied."""
    base = tensorstore_folder(item)
    context = tensorstore.Context()
    if base["driver"] == "s3":  # TensorStore 0.1.87 crashes in the emulation that it uses outside AWS.
        base["use_conditional_write"] = True

    def database(name: str) -> tensorstore.Future:
        spec = {"driver": "ocdbt", "base": base | {"path": base["path"] + name}, "config": {"manifest_kind": "single"}}
        return tensorstore.KvStore.open(spec, context=context)

    host_databases = [database(f"{name}/") for name in entries(item) if name.startswith(_HOST_DATABASE)]
    transaction = tensorstore.Transaction(atomic=True)
    whole = database("").result().with_transaction(transaction)
    for copy in [share.result().experimental_copy_range_to(whole) for share in host_databases]:
        copy.result()
    transaction.commit_sync()


class RunTier:
    """Saves checkpoints in the run's folder. For a bucket they are staged in the spool, and the record uploads last.

    `is_in_place` returns whether the run's folder is still at its path.
    """

    channel = CHANNEL
    is_shared = True

    def __init__(
        self, run: RunFolder, config: CheckpointConfig, mirror: BucketSync | None, is_in_place: Callable[[], bool]
    ) -> None:
        self._is_in_place = is_in_place
        self._staging_root = run.local.checkpoints.resolve()
        self._mirror = mirror
        self.folder = run.checkpoints if mirror else self._staging_root
        self.retention = RetentionPolicy(self.folder, config)
        self._last_save_finished = True
        for leftover in self._staging_root.glob(".*.partial") if mirror or hosts.is_first() else ():
            shutil.rmtree(leftover)  # From a job that was killed in mid-save.
        with failures_as_bad_input(self.folder):
            self._discard_unfinished()

    def staging_dir(self, step: int) -> Path:
        """Returns this host's staging directory for a step."""
        return self._staging_root / (
            f".{step}.partial" if hosts.count() == 1 else f".{step}-host{hosts.index()}.partial"
        )

    def commit(self, staging_dir: Path, record: dict[str, Any]) -> int:
        """Commits a staged checkpoint with its record. Returns its size in bytes, on the first host."""
        target = self.folder / str(record["step"])
        had_finished = self._last_save_finished
        self._last_save_finished = False
        with hosts.failing_together(Exception, OSError, self.channel):
            if hosts.is_first() and not self._is_in_place():  # Staged files may have gone with the folder.
                raise OSError("the run's folder was moved or deleted")
            written = _seal(staging_dir, record) if hosts.count() == 1 else 0
            if self._mirror and hosts.is_first():
                self._mirror.before_saving()
            if not had_finished:
                self._discard_unfinished()
        if hosts.count() > 1:
            written = join_host_shards(staging_dir, target, partial(_seal, record=record))
        else:
            (_upload if self._mirror else rename_durably)(staging_dir, target)
        self._last_save_finished = True
        return written

    def prune(self, step: int) -> None:
        """Applies the retention policy, on the first host."""
        if hosts.is_first():
            self.retention.prune()

    def _discard_unfinished(self) -> None:
        for folder in numbered_folders(self.folder) if hosts.is_first() else ():
            if UNFINISHED in entries(folder):
                discard(folder)


class LocalTier:
    """Saves the shards of this host's devices on this host, which can then restore them without the network."""

    channel = "local"
    is_shared = False

    def __init__(self, run: RunFolder, config: CheckpointConfig) -> None:
        self.folder = local_folder(run, config)
        for leftover in self.folder.glob(".*.partial"):
            shutil.rmtree(leftover)

    def staging_dir(self, step: int) -> Path:
        """Returns this host's staging directory for a step."""
        return self.folder / f".{step}.partial"

    def commit(self, staging_dir: Path, record: dict[str, Any]) -> int:
        """Commits a staged checkpoint with its record, and returns its size in bytes."""
        with hosts.failing_together(Exception, OSError, self.channel):
            written = _seal(staging_dir, record)
            target = self.folder / str(record["step"])
            remove(target)
            rename_durably(staging_dir, target)
        return written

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


def _seal(folder: Path, record: dict[str, Any]) -> int:
    """Writes the record, and returns the checkpoint's size."""
    files = {name: found for name, found in fingerprints(folder).items() if name != UNFINISHED}
    if f"{ITEMS}/manifest.ocdbt" not in files:  # Orbax only warns of this.
        raise OSError("Orbax wrote no index of the arrays")
    sealed = seal_record({**record, "files": files})
    write_whole(folder / RECORD_FILE, sealed)
    return len(sealed) + sum(size for size, _ in files.values())


def _upload(staging_dir: Path, target: Path) -> None:
    names = file_sizes(staging_dir).keys() - {RECORD_FILE}
    with staged(target) as folder:
        copy_files(staging_dir, folder, names)
        copy_files(staging_dir, folder, [RECORD_FILE])
    shutil.rmtree(staging_dir)
