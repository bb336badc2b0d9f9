"""Writes checkpoints: Orbax stores the arrays in a hidden folder, which is renamed once its record is written."""

import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from maxdeck.engine.checkpoints.native import ITEMS, fingerprint
from maxdeck.engine.errors import JobError, first_line
from maxdeck.engine.layers.state import Arrays, ArraySpec
from maxdeck.engine.storage.files import rename_durably, write_atomically
from maxdeck.engine.storage.models import RECORD_FILE, saved_steps, seal_record
from maxdeck.kernels.checksum import checksums


class CheckpointWriter:
    """`files` go into every checkpoint. `on_saved(step, seconds, bytes)` is called from the writing thread."""

    def __init__(
        self,
        folder: Path,
        specs: Mapping[str, ArraySpec],
        files: Mapping[str, bytes],
        keep: int,
        on_saved: Callable[[int, float, int], None],
    ) -> None:
        import orbax.checkpoint as ocp  # Slow, and not needed for reading.

        self._folder, self._specs, self._files, self._keep, self._on_saved = (
            folder.resolve(),
            specs,
            files,
            keep,
            on_saved,
        )
        self._orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        for leftover in self._folder.glob(".*.partial"):  # From a job that was killed in mid-save.
            shutil.rmtree(leftover)

    def save(self, step: int, groups: Mapping[str, Arrays], record: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied to the host, so the next step may donate them."""
        import orbax.checkpoint as ocp

        self.wait()
        started, partial = time.monotonic(), self._folder / f".{step}.partial"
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
            partial.mkdir(parents=True)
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
        sums = zip(spec.canonical_names, checksums(array, stacked=spec.is_stacked).tolist(), strict=True)
        return {
            "layer_shape": spec.layer_shape,
            "dtype": str(array.dtype),
            "stacked": spec.is_stacked,
            "checksums": [*sums],
        }

    def _commit(self, step: int, partial: Path, record: dict[str, Any], started: float) -> None:
        try:
            self._orbax.wait_until_finished()
            if not (partial / ITEMS / "manifest.ocdbt").exists():  # Orbax only warns of this.
                raise OSError("Orbax wrote no index of the arrays")
            for name, data in self._files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                write_atomically(partial / name, data)
            files = {str(path.relative_to(partial)): fingerprint(path) for path in partial.rglob("*") if path.is_file()}
            sealed = seal_record({**record, "step": step, "files": files})
            write_atomically(partial / RECORD_FILE, sealed)
            rename_durably(partial, self._folder / str(step))
        except Exception as error:  # Orbax and TensorStore report a failed write under several types.
            raise self._failure(step, partial, error) from error
        self._on_saved(step, time.monotonic() - started, len(sealed) + sum(size for size, _ in files.values()))
        for old in saved_steps(self._folder)[self._keep :] if self._keep > 0 else ():
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))  # Never half-deleted under its own name.

    def _failure(self, step: int, partial: Path, error: Exception) -> JobError:
        shutil.rmtree(partial, ignore_errors=True)
        return JobError(
            f"Could not save step {step} in {self._folder}: {first_line(error)}. Earlier checkpoints are whole. "
            "Check the free space, then run the same command again."
        )
