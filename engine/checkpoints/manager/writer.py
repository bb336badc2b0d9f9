"""Writes a running job's checkpoints in the background, and filters Orbax's log noise.

Each host has Orbax store its arrays in a hidden staging directory, which a tier then commits. Orbax is told of no other
host, so a disk that fails on one leaves none waiting at a barrier.
"""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import jax

from maxdeck.engine.checkpoints.manager.tiers import LocalTier, RunTier
from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.formats.native import ITEMS
from maxdeck.engine.layers.state import Arrays, ArraySpec
from maxdeck.engine.parallel import hosts
from maxdeck.engine.storage.files import write_atomically
from maxdeck.kernels.checksum import checksums

_ORBAX_NOISE = ("size logging disabled", "Handler Commit operations", "Failed to write metadata", "_SignalingThread")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    # Orbax stops at the first failed write. Asyncio reports each of the others, task or future, when it is collected.
    is_a_lost_write = "exception was never retrieved" in text and ("orbax" in text or "OCDBT" in text)
    return not is_a_lost_write and not any(noise in text for noise in _ORBAX_NOISE)


@cache
def quieten_orbax() -> None:
    """Hides Orbax's routine log lines, and the repeated errors that follow one failed write."""
    earlier_hook = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        """Drops TensorStore's reports of writes that end after Orbax has given up and closed its event loop."""
        trace = unraisable.exc_traceback
        if not (trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"):
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_worth_logging)


class CheckpointWriter:
    """Saves checkpoints to one tier, one at a time, in a thread. `files` go into every checkpoint.

    The writing thread calls `on_saved(step, seconds, bytes)` or `on_failed(step, cause)`, the same one on every host.
    """

    def __init__(
        self,
        tier: RunTier | LocalTier,
        specs: Mapping[str, ArraySpec],
        files: Mapping[str, bytes],
        on_saved: Callable[[int, float, int], None],
        on_failed: Callable[[int, str], None],
    ) -> None:
        self.tier = tier
        self._specs = specs
        self._files = files
        self._on_saved = on_saved
        self._on_failed = on_failed
        self._orbax = _checkpointer(is_shared=tier.is_shared)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self, step: int, groups: Mapping[str, Arrays], record: Mapping[str, Any], files: Mapping[str, bytes]
    ) -> None:
        """Starts a save, and returns once the arrays are on the host, so the next step may donate them."""
        import orbax.checkpoint as ocp

        self.wait()
        started = time.monotonic()
        staging_dir = self.tier.staging_dir(step)
        refusal = None
        described = {
            group: {name: self._describe(name, x) for name, x in arrays.items()} for group, arrays in groups.items()
        }
        flat = {f"{group}.{name}": _detached(x) for group, arrays in groups.items() for name, x in arrays.items()}
        chunking = {  # No chunk spans two layers, so that one layer can be read alone.
            f"{group}.{name}": ocp.SaveArgs(shard_axes=(0,) if self._specs[name].is_stacked else ())
            for group, arrays in groups.items()
            for name in arrays
        }
        try:
            staging_dir.mkdir(parents=True)
            self._orbax.save(staging_dir / ITEMS, args=ocp.args.PyTreeSave(flat, save_args=chunking))
        except (OSError, ValueError) as error:
            refusal = first_line(error)
        record = {**record, "arrays": described, "step": step}
        self._pending = self._thread.submit(
            self._commit, staging_dir, record, {**self._files, **files}, started, refusal
        )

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

    def _commit(
        self, staging_dir: Path, record: dict[str, Any], files: dict[str, bytes], started: float, refusal: str | None
    ) -> None:
        try:
            with hosts.failing_together(Exception, OSError, self.tier.channel):
                if refusal:
                    raise OSError(refusal)
                self._orbax.wait_until_finished()
                for name, data in files.items() if hosts.is_first() or not self.tier.is_shared else ():
                    (staging_dir / name).parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(staging_dir / name, data)
            written = self.tier.commit(staging_dir, record)
        except Exception as error:  # Orbax and TensorStore report a failed write under several types.
            shutil.rmtree(staging_dir, ignore_errors=True)
            self._orbax = _checkpointer(is_shared=self.tier.is_shared)  # The old one keeps errors for its next save.
            if isinstance(error, JobError):
                raise
            self._on_failed(record["step"], _cause(error))
        else:
            self._on_saved(record["step"], time.monotonic() - started, written)
            self.tier.prune(record["step"])


def _detached(array: jax.Array) -> jax.Array:
    """Copies an offloaded array. Orbax would write it from where it is, and the next step could not donate it."""
    is_offloaded = array.sharding.memory_kind == "pinned_host"
    return jax.device_put(array, array.sharding, may_alias=False) if is_offloaded else array


def _cause(error: Exception) -> str:
    """Returns a short cause. TensorStore names the system's error only after a long chain of paths."""
    return "No space left on device" if "No space left" in str(error) else first_line(error).rstrip(".")


def _checkpointer(*, is_shared: bool) -> Any:
    """Creates Orbax's checkpointer. One host writes a replicated shard if `is_shared`, and otherwise each does."""
    import orbax.checkpoint as ocp  # Slow, and not needed for reading.

    quieten_orbax()
    if hosts.count() == 1:
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True))
    alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
    options: dict[str, Any] = {"use_zarr3": True, "multiprocessing_options": alone}
    if not is_shared:
        handler = ocp.type_handlers.ArrayHandler(primary_host=None, replica_id=None, use_replica_parallel=False)
        options["type_handler_registry"] = ocp.type_handlers.create_type_handler_registry((jax.Array, handler))
    inner = ocp.BasePyTreeCheckpointHandler(enable_post_merge_validation=False, **options)  # It wants every shard.
    return ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(handler_impl=inner, **options),
        async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        multiprocessing_options=alone,
    )
