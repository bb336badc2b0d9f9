"""Writes a running job's checkpoints in the background.

Every host writes its shards straight into the tier's staging folder. One host then adds the index, the small files and
the record. Each phase ends with an exchange, so a failure on one host ends the save on all.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.sharding import NamedSharding

from maxdeck.engine.checkpoints.manager.database import Headers, HostDatabase, array_header, write_index
from maxdeck.engine.checkpoints.manager.shards import ShardQueue, shards_to_save
from maxdeck.engine.checkpoints.manager.tiers import LocalTier, RunTier
from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.formats import orbax
from maxdeck.engine.formats.native import ITEMS, RECORD_FILE, fingerprint, seal_record
from maxdeck.engine.layers.state import Arrays, ArraySpec
from maxdeck.engine.parallel import hosts
from maxdeck.engine.storage.buckets import file_sizes
from maxdeck.engine.storage.staging import write_file, write_files
from maxdeck.kernels.checksum import checksums


@dataclass(frozen=True)
class _Save:
    """Holds all that the writing thread needs for one checkpoint."""

    started: float
    record: dict[str, Any]
    files: dict[str, bytes]
    headers: Headers
    shards: ShardQueue
    batch_bytes: int


class CheckpointWriter:
    """Saves checkpoints to one tier, one at a time, in a thread. `files` go into every checkpoint.

    At most `memory_bytes` of a checkpoint wait in host memory. The writing thread calls `on_saved(step, seconds,
    bytes)` or `on_failed(step, cause)`, the same one on every host.
    """

    def __init__(
        self,
        tier: RunTier | LocalTier,
        specs: Mapping[str, ArraySpec],
        files: Mapping[str, bytes],
        memory_bytes: int,
        on_saved: Callable[[int, float, int], None],
        on_failed: Callable[[int, str], None],
    ) -> None:
        self.tier = tier
        self._specs = specs
        self._files = files
        self._memory_bytes = memory_bytes
        self._on_saved = on_saved
        self._on_failed = on_failed
        self._writes_index = hosts.is_first() or not tier.is_shared
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self, step: int, groups: Mapping[str, Arrays], record: Mapping[str, Any], files: Mapping[str, bytes]
    ) -> None:
        """Starts a save, and returns once the arrays have left the devices, so the next step may donate them."""
        self.wait()
        started = time.monotonic()
        described = {
            group: {name: self._describe(name, x) for name, x in arrays.items()} for group, arrays in groups.items()
        }
        flat = {f"{group}.{name}": x for group, arrays in groups.items() for name, x in arrays.items()}
        headers = {
            f"{group}.{name}": array_header(x, is_stacked=self._specs[name].is_stacked)
            for group, arrays in groups.items()
            for name, x in arrays.items()
        }
        shards = shards_to_save(flat, is_shared=self.tier.is_shared)
        queue = ShardQueue(self._memory_bytes)
        save = _Save(
            started=started,
            record={**record, "arrays": described, "step": step},
            files={**self._files, **files, **_orbax_files(flat)} if self._writes_index else {},
            headers=headers,
            shards=queue,
            batch_bytes=min(queue.batch_bytes, sum(shard.values.nbytes for shard in shards)),
        )
        self._pending = self._thread.submit(self._write_and_report, save)
        queue.put_all(shards)

    def wait(self) -> None:
        """Waits for the save in progress, if any. Raises errors that must end the job."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def is_idle(self, within_seconds: float = 0) -> bool:
        """Returns whether no save is in progress. Raises errors that end the job, such as a lost lease."""
        if self._pending and wait([self._pending], within_seconds).done:
            self.wait()
        return self._pending is None

    def _describe(self, name: str, array: Any) -> dict[str, Any]:
        spec = self._specs[name]
        sums = zip(spec.canonical_names, hosts.to_host(checksums(array, stacked=spec.is_stacked)).tolist(), strict=True)
        return {
            "layer_shape": array.shape[spec.is_stacked :],
            "dtype": str(array.dtype),
            "stacked": spec.is_stacked,
            "checksums": [*sums],
        }

    def _write_and_report(self, save: _Save) -> None:
        step = save.record["step"]
        try:
            written = self._write(save)
        except Exception as error:
            save.shards.cancel()
            if isinstance(error, JobError):
                raise
            self._on_failed(step, first_line(error).rstrip("."))
        else:
            self._on_saved(step, time.monotonic() - save.started, written)
            self.tier.prune(step)

    def _write(self, save: _Save) -> int:
        """Writes and commits a checkpoint. Returns its size in bytes, on the host that writes its index."""
        tier = self.tier
        with tier.staging(save.record["step"]) as folder:
            with hosts.failing_together(Exception, OSError, tier.channel), ThreadPoolExecutor(2) as threads:
                beside = [threads.submit(write_files, folder, save.files), threads.submit(tier.upload_log)]
                database = HostDatabase(folder / ITEMS, hosts.index(), save.headers, save.batch_bytes)
                save.shards.write_all(database.write)
                for outcome in beside:
                    outcome.result()
            own = database.manifest().hex()
            sent = hosts.exchange(own, tier.channel, topic="manifests") if tier.is_shared else {hosts.index(): own}
            with hosts.failing_together(Exception, OSError, tier.channel):
                if not self._writes_index:
                    return 0
                tier.require_held()
                return _seal(folder, save, {host: bytes.fromhex(text) for host, text in sent.items() if text})


def _orbax_files(arrays: Arrays) -> dict[str, bytes]:
    """Returns the files by which Orbax knows the item's tree, its shardings and that it is complete."""
    shardings = {key: x.sharding for key, x in arrays.items() if isinstance(x.sharding, NamedSharding)}
    layouts = {key: (dict(sharding.mesh.shape), tuple(sharding.spec)) for key, sharding in shardings.items()}
    return {
        f"{ITEMS}/{orbax.METADATA_FILE}": orbax.tree_metadata({(key,): x for key, x in arrays.items()}, is_ocdbt=True),
        f"{ITEMS}/{orbax.SHARDING_FILE}": orbax.sharding_metadata(layouts),
        f"{ITEMS}/{orbax.COMMIT_FILE}": b"Written by maxdeck.\n",
    }


def _seal(folder: Path, save: _Save, manifests: Mapping[int, bytes]) -> int:
    """Writes the index and then the record, and returns the checkpoint's size."""
    manifest = {f"{ITEMS}/{orbax.MANIFEST_FILE}": write_index(folder / ITEMS, save.headers, manifests)}
    write_files(folder, manifest)
    # The data files need no CRC: the tensors have checksums, and OCDBT has its own for the index.
    files = {f"{ITEMS}/{name}": [size, 0] for name, size in file_sizes(folder / ITEMS).items()}
    files |= {name: fingerprint(data) for name, data in (save.files | manifest).items()}
    sealed = seal_record({**save.record, "files": files})
    write_file(folder / RECORD_FILE, [sealed])
    return len(sealed) + sum(size for size, _ in files.values())
