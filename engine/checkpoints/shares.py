"""One checkpoint from the drafts of several hosts, each of which has its own shards."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

import tensorstore

from maxdeck.engine.parallel import hosts
from maxdeck.engine.storage.buckets import entries, file_sizes, in_bucket, tensorstore_folder
from maxdeck.engine.storage.native import ITEMS
from maxdeck.engine.storage.staging import copy_files, staged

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
