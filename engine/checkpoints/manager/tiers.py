"""Where checkpoints go: the run's folder, which lasts, and a folder on each host, which is quick."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tensorstore

from maxdeck.engine.checkpoints.manager.retention import Keeper, is_whole
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import ITEMS, RECORD_FILE, fingerprints, numbered_folders, read_record, seal_record
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.bucket_sync import Mirror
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
_SHARE = "ocdbt.process_"
_OWN = (f"{ITEMS}/{_SHARE}", f"{ITEMS}/array_metadatas/", f"{ITEMS}/_sharding")
_LOCAL_INDEX = (f"{ITEMS}/manifest.ocdbt", f"{ITEMS}/d/")


def join_shares(local: Path, target: Path, seal: Callable[[Path], int]) -> int:
    """Once every share is in, the first host indexes them and calls `seal`. Returns what that does."""
    with contextlib.ExitStack() as stack:
        with hosts.failing_together(Exception, OSError, CHANNEL):
            folder = stack.enter_context(staged(target)) if hosts.is_first() else target
        folder = target.parent / hosts.from_first(folder.name, CHANNEL)
        names = [name for name in file_sizes(local) if hosts.is_first() or name.startswith(_OWN)]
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
    """One OCDBT database that refers to the hosts' own. No array's data is copied."""
    base = tensorstore_folder(item)
    context = tensorstore.Context()
    if base["driver"] == "s3":  # TensorStore 0.1.87 crashes in its stand-in for these, which it uses outside AWS.
        base["use_conditional_write"] = True

    def database(name: str) -> tensorstore.Future:
        spec = {"driver": "ocdbt", "base": base | {"path": base["path"] + name}, "config": {"manifest_kind": "single"}}
        return tensorstore.KvStore.open(spec, context=context)

    shares = [database(f"{name}/") for name in entries(item) if name.startswith(_SHARE)]
    transaction = tensorstore.Transaction(atomic=True)
    whole = database("").result().with_transaction(transaction)
    for copy in [share.result().experimental_copy_range_to(whole) for share in shares]:
        copy.result()
    transaction.commit_sync()


class RunTier:
    """For a bucket the draft is in the run's spool, and is uploaded with its record last.

    `is_in_place` returns whether the run's folder is still at its path.
    """

    channel = CHANNEL
    is_shared = True

    def __init__(
        self, run: RunFolder, config: CheckpointConfig, mirror: Mirror | None, is_in_place: Callable[[], bool]
    ) -> None:
        self._is_in_place = is_in_place
        self._drafts = run.local.checkpoints.resolve()
        self._mirror = mirror
        self.folder = run.checkpoints if mirror else self._drafts
        self.keeper = Keeper(self.folder, config)
        self._is_tidy = True
        for leftover in self._drafts.glob(".*.partial") if mirror or hosts.is_first() else ():
            shutil.rmtree(leftover)  # From a job that was killed in mid-save.
        with failures_as_bad_input(self.folder):
            self._discard_unfinished()

    def draft(self, step: int) -> Path:
        return self._drafts / (f".{step}.partial" if hosts.count() == 1 else f".{step}-host{hosts.index()}.partial")

    def deliver(self, draft: Path, record: dict[str, Any]) -> int:
        """Returns the checkpoint's size, on the first host."""
        target = self.folder / str(record["step"])
        was_tidy = self._is_tidy
        self._is_tidy = False
        with hosts.failing_together(Exception, OSError, self.channel):
            if hosts.is_first() and not self._is_in_place():  # Part of the draft may have gone with the folder.
                raise OSError("the run's folder was moved or deleted")
            written = _seal(draft, record) if hosts.count() == 1 else 0
            if self._mirror and hosts.is_first():
                self._mirror.before_saving()
            if not was_tidy:
                self._discard_unfinished()
        if hosts.count() > 1:
            written = join_shares(draft, target, partial(_seal, record=record))
        else:
            (_upload if self._mirror else rename_durably)(draft, target)
        self._is_tidy = True
        return written

    def prune(self, step: int) -> None:
        if hosts.is_first():
            self.keeper.prune()

    def _discard_unfinished(self) -> None:
        for folder in numbered_folders(self.folder) if hosts.is_first() else ():
            if UNFINISHED in entries(folder):
                discard(folder)


class LocalTier:
    """Each host keeps the shards that its devices hold, so it can restore them without the network."""

    channel = "local"
    is_shared = False

    def __init__(self, run: RunFolder, config: CheckpointConfig) -> None:
        self.folder = local_folder(run, config)
        for leftover in self.folder.glob(".*.partial"):
            shutil.rmtree(leftover)

    def draft(self, step: int) -> Path:
        return self.folder / f".{step}.partial"

    def deliver(self, draft: Path, record: dict[str, Any]) -> int:
        with hosts.failing_together(Exception, OSError, self.channel):
            written = _seal(draft, record)
            remove(target := self.folder / str(record["step"]))
            rename_durably(draft, target)
        return written

    def prune(self, step: int) -> None:
        hosts.exchange(None, self.channel)  # Until the log names the new one, the old one is needed.
        for name in entries(self.folder).keys() - {str(step)}:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # Another host's may be beside it.
            self.folder.parent.rmdir()


def local_folder(run: RunFolder, config: CheckpointConfig) -> Path:
    name = hashlib.sha256(str(run.path if in_bucket(run.path) else run.path.resolve()).encode()).hexdigest()[:8]
    folder = local_path(config.local_checkpoint_directory).resolve() / f"{run.path.name}-{name}" / f"host{run.host}"
    nearest, is_writable = nearest_existing(folder)
    if not is_writable:
        raise InputError(f"Cannot write in {nearest}. Set local_checkpoint_directory to a folder such as /dev/shm.")
    return folder


def local_checkpoints(run: RunFolder, config: CheckpointConfig) -> tuple[Path, ...]:
    """Those that are whole on every host, newest first.

    The log decides which are this run's: the folder may have been used by one that was deleted, or has gone back.
    """
    if not config.local_checkpoint_period:
        return ()
    folder = local_folder(run, config)
    logged = read_summary(run).local_saves if hosts.is_first() else {}

    def is_usable(step: str, token: str) -> bool:
        found = read_record(folder / step).get("local", {}) if is_whole(folder / step) else {}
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


def _upload(draft: Path, target: Path) -> None:
    names = file_sizes(draft).keys() - {RECORD_FILE}
    with staged(target) as folder:
        copy_files(draft, folder, names)
        copy_files(draft, folder, [RECORD_FILE])
    shutil.rmtree(draft)
