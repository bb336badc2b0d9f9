"""Writes checkpoints: Orbax stores the arrays in a hidden folder, which is renamed once its record is written.

For a bucket that folder is in the run's spool, and is uploaded with the record last. Of several hosts, each
writes its own shards, and the first does the rest.
"""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from maxdeck.engine.checkpoints.keeping import Keeper
from maxdeck.engine.checkpoints.shares import CHANNEL, upload_shares
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.layers.state import Arrays, ArraySpec
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.mirror import Mirror
from maxdeck.engine.storage.buckets import entries, failures_as_bad_input, file_sizes, in_bucket, put
from maxdeck.engine.storage.files import rename_durably, write_atomically
from maxdeck.engine.storage.native import ITEMS, RECORD_FILE, fingerprints, numbered_folders, seal_record
from maxdeck.engine.storage.staging import UNFINISHED, copy_files, discard, staged
from maxdeck.kernels.checksum import checksums


class CheckpointWriter:
    """`files` go into every checkpoint. `on_saved(step, seconds, bytes)` is called from the writing thread."""

    def __init__(
        self,
        run: RunFolder,
        config: CheckpointConfig,
        specs: Mapping[str, ArraySpec],
        files: Mapping[str, bytes],
        on_saved: Callable[[int, float, int], None],
        mirror: Mirror | None = None,
    ) -> None:
        self._local = run.local.checkpoints.resolve()
        self._folder = run.checkpoints if mirror else self._local
        self._specs, self._files, self._on_saved, self._mirror = specs, files, on_saved, mirror
        self._keeper = Keeper(self._folder, config)
        self._orbax = _checkpointer(shares_a_disk=mirror is None or hosts.count() == 1)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        for leftover in self._local.glob(".*.partial") if mirror or hosts.is_first() else ():
            shutil.rmtree(leftover)  # From a job that was killed in mid-save.
        with failures_as_bad_input(self._folder):
            for folder in numbered_folders(self._folder) if hosts.is_first() else ():
                if UNFINISHED in entries(folder):
                    discard(folder)

    def save(self, step: int, groups: Mapping[str, Arrays], record: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied to the host, so the next step may donate them."""
        import orbax.checkpoint as ocp

        self.wait()
        started, partial = time.monotonic(), self._local / f".{step}.partial"
        described = {
            group: {name: self._describe(name, x) for name, x in arrays.items()} for group, arrays in groups.items()
        }
        flat = {f"{group}.{name}": x for group, arrays in groups.items() for name, x in arrays.items()}
        chunking = {  # No chunk spans two layers, so that one layer can be read alone.
            f"{group}.{name}": ocp.SaveArgs(shard_axes=(0,) if self._specs[name].is_stacked else ())
            for group, arrays in groups.items()
            for name in arrays
        }
        try:
            partial.mkdir(parents=True, exist_ok=hosts.count() > 1)
            self._orbax.save(partial / ITEMS, args=ocp.args.PyTreeSave(flat, save_args=chunking))
        except (OSError, ValueError) as error:
            raise self._failure(step, partial, error) from error
        self._pending = self._thread.submit(self._commit, step, partial, {**record, "arrays": described}, started)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _describe(self, name: str, array: Any) -> dict[str, Any]:
        spec = self._specs[name]
        sums = zip(spec.canonical_names, hosts.to_host(checksums(array, stacked=spec.is_stacked)).tolist(), strict=True)
        return {
            "layer_shape": array.shape[spec.is_stacked :],
            "dtype": str(array.dtype),
            "stacked": spec.is_stacked,
            "checksums": [*sums],
        }

    def _commit(self, step: int, partial: Path, record: dict[str, Any], started: float) -> None:
        record, target = {**record, "step": step}, self._folder / str(step)
        try:
            self._orbax.wait_until_finished()
            with hosts.failing_together(Exception, OSError, CHANNEL):
                written = self._complete(partial, target, record) if hosts.is_first() else 0
            if self._mirror and hosts.count() > 1:
                written = upload_shares(partial, target, lambda folder: _seal(folder, record))
        except Exception as error:  # Orbax and TensorStore report a failed write under several types.
            raise self._failure(step, partial, error) from error
        self._on_saved(step, time.monotonic() - started, written)
        if hosts.is_first():
            self._keeper.prune()

    def _complete(self, partial: Path, target: Path, record: dict[str, Any]) -> int:
        for name, data in self._files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(partial / name, data)
        if self._mirror and hosts.count() > 1:  # It is whole only in the bucket, and is sealed there.
            self._mirror.before_saving()
            return 0
        written = _seal(partial, record)
        if self._mirror:
            self._mirror.before_saving()
            _upload(partial, target)
        else:
            rename_durably(partial, target)
        return written

    def _failure(self, step: int, partial: Path, error: Exception) -> JobError:
        shutil.rmtree(partial, ignore_errors=True)
        if isinstance(error, JobError):
            return error
        room = f"the bucket and the free space in {self._local}" if self._mirror else "the free space"
        return JobError(
            f"Could not save step {step} in {self._folder}: {first_line(error)}. Earlier checkpoints are whole. "
            f"Check {room}, then run the same command again."
        )


def _checkpointer(*, shares_a_disk: bool) -> Any:
    import orbax.checkpoint as ocp  # Slow, and not needed for reading.

    if shares_a_disk:
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True))
    logging.getLogger("absl").addFilter(lambda record: "size logging disabled" not in str(record.msg))  # At each save.
    # Each host makes its own folder, which Orbax must not expect to hold every array.
    options = {"multiprocessing_options": ocp.options.MultiprocessingOptions(primary_host=None)}
    inner = ocp.BasePyTreeCheckpointHandler(use_zarr3=True, enable_post_merge_validation=False, **options)
    return ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(use_zarr3=True, handler_impl=inner, **options),
        async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        **options,
    )


def _seal(folder: Path, record: dict[str, Any]) -> int:
    """Writes the record, and returns the checkpoint's size."""
    files = {name: found for name, found in fingerprints(folder).items() if name != UNFINISHED}
    if f"{ITEMS}/manifest.ocdbt" not in files:  # Orbax only warns of this.
        raise OSError("Orbax wrote no index of the arrays")
    sealed = seal_record({**record, "files": files})
    (put if in_bucket(folder) else write_atomically)(folder / RECORD_FILE, sealed)
    return len(sealed) + sum(size for size, _ in files.values())


def _upload(local: Path, target: Path) -> None:
    names = file_sizes(local).keys() - {RECORD_FILE}
    with staged(target) as folder:
        copy_files(local, folder, names)
        copy_files(local, folder, [RECORD_FILE])
    shutil.rmtree(local)
