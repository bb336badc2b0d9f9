"""Caches a frozen model's outputs ahead of a run: reference log-probs for DPO, and a teacher's top-k logits.

They are looked up by a hash of the tokens, so the data may come in any order.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.storage.staging import staged

LOGPROBS_FILE = "reference_logprobs.bin"
TOP_K_FORMAT = 1
BatchOutputs = tuple[Batch, Any]  # A batch and the model's outputs for it, which may have more rows.
_PAIR = np.dtype([("key", "<u8"), ("logprobs", "<f4", 2)])
_PIECE = np.dtype([("key", "<u8"), ("start", "<i8")])
_FACTS = "teacher.json"
_INDEX = "index.bin"
_COLUMNS = {"tokens.bin": "<i4", "logits.bin": "<f2"}


def _key(*arrays: np.ndarray) -> np.uint64:
    return np.frombuffer(hashlib.blake2b(b"".join(x.tobytes() for x in arrays), digest_size=8).digest(), "<u8")[0]


def _by_key(entries: np.ndarray) -> bytes:
    return entries[np.unique(entries["key"], return_index=True)[1]].tobytes()


class CachedLogprobs:
    """Holds the reference model's log-probs for both answers of each pair."""

    def __init__(self, stored: bytes) -> None:
        self.stored = stored
        self._entries = np.frombuffer(stored, _PAIR)
        self._keys = self._entries["key"].copy()

    @staticmethod
    def of_batches(answers: Iterable[BatchOutputs]) -> "CachedLogprobs":
        """Builds the cache from batches of pairs and their log-probs."""
        found = [np.array([*zip(_pair_keys(sides), logprobs, strict=False)], _PAIR) for sides, logprobs in answers]
        return CachedLogprobs(_by_key(np.concatenate(found)))

    def __call__(self, sides: Batch) -> np.ndarray:
        """Returns a batch's log-probs as [rows, 2]. An empty row gets arbitrary ones, which have no weight."""
        keys = np.fromiter(_pair_keys(sides), np.uint64)
        found = self._entries[np.searchsorted(self._keys, keys) % len(self._keys)]
        if ((found["key"] != keys) & sides.weights.any((1, 2))).any():
            raise InputError("A pair was edited after the reference read it. Continue with precompute_reference=false.")
        return found["logprobs"]


def _pair_keys(sides: Batch) -> Iterator[np.uint64]:
    return map(_key, sides.tokens, sides.targets, sides.weights)


def _pieces(rows: Batch) -> Iterator[tuple[np.uint64, tuple[int, slice]]]:
    """Yields the key and the location of each document in a batch, or of each row's piece of one."""
    for row, segments in enumerate(rows.segments):
        _, starts, lengths = np.unique(segments[segments > 0], return_index=True, return_counts=True)
        for place in ((row, slice(start, start + length)) for start, length in zip(starts, lengths, strict=True)):
            yield _key(rows.tokens[place]), place


class CachedTopK:
    """Reads a folder with a teacher's top-k tokens, and their logits, at every position of the data."""

    def __init__(self, folder: Path) -> None:
        facts = read_json(folder / _FACTS)
        self._folder = folder
        if facts.get("format") != TOP_K_FORMAT:
            raise InputError(f"{folder} is from a newer maxdeck. Upgrade maxdeck.")
        try:
            self.teacher = facts["teacher"]
            self.top_k = facts["top_k"]
            shape = (facts["places"], facts["top_k"])
            self._index = np.fromfile(folder / _INDEX, _PIECE)
            self._columns = [np.memmap(folder / name, dtype, "r", shape=shape) for name, dtype in _COLUMNS.items()]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{folder} is damaged ({error}). Remove it, to have it written again.") from error
        self._keys = self._index["key"].copy()
        self.teacher_digest: str | None = facts.get("digest")

    @staticmethod
    def is_in(folder: Path) -> bool:
        """Returns whether a folder holds a teacher's logits. Raises if it holds something else."""
        is_there = (folder / _FACTS).is_file()
        if not is_there and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} holds something other than a teacher's logits. Set another offline_data_dir.")
        return is_there

    @staticmethod
    def write(folder: Path, answers: Iterable[BatchOutputs], teacher: int | None, digest: str | None) -> None:
        """Writes a teacher's outputs for these batches. The folder appears only when it is complete."""
        index = []
        places = 0
        top_k = 0
        try:
            with staged(folder) as partial, ExitStack() as stack:
                files = [stack.enter_context((partial / name).open("wb")) for name in _COLUMNS]
                for rows, columns in answers:
                    for key, place in _pieces(rows):
                        index.append((key, places))
                        for file, column in zip(files, columns, strict=True):
                            file.write(column[place].tobytes())
                        places = places + len(columns[0][place])
                        top_k = columns[0].shape[-1]
                (partial / _INDEX).write_bytes(_by_key(np.array(index, _PIECE)))
                facts = {"format": TOP_K_FORMAT, "teacher": teacher, "digest": digest, "places": places, "top_k": top_k}
                (partial / _FACTS).write_text(json.dumps(facts))
        except OSError as error:
            raise JobError(
                f"Could not write {folder}: {error.strerror}. Free space, or lower distill_top_k."
            ) from error

    def __call__(self, rows: Batch) -> tuple[np.ndarray, ...]:
        """Returns a batch's cached tokens and logits, each [rows, length, top_k]."""
        found = tuple(np.zeros((*rows.tokens.shape, x.shape[1]), x.dtype) for x in self._columns)
        for key, place in _pieces(rows):
            known, start = self._index[np.searchsorted(self._keys, key) % len(self._keys)]
            if known != key:
                raise InputError(
                    f"{self._folder} was written for other data, or another tokenizer, max_target_length or held-out "
                    "part. Set another offline_data_dir."
                )
            for whole, column in zip(found, self._columns, strict=True):
                whole[place] = column[start : start + len(whole[place])]
        return found
