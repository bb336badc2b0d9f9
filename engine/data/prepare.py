"""Implements `maxdeck data prepare`, which tokenizes a data set into Megatron's files. Each part is whole or absent."""

import hashlib
import math
import queue
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine import notices
from maxdeck.engine.config.schema import Config, DataConfig
from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.loader.processes import DataWorker, Message, serve
from maxdeck.engine.data.loader.shards import grouped
from maxdeck.engine.data.opening import open_corpus
from maxdeck.engine.data.readers.documents import BadRowError
from maxdeck.engine.data.readers.locations import training_data
from maxdeck.engine.data.readers.megatron import write_megatron
from maxdeck.engine.data.readers.paths import PREPARED_NOTE, Files, data_path
from maxdeck.engine.data.readers.prepared import (
    describe_part,
    read_note,
    tokenizer_checksum,
    vocabulary_checksum,
    write_note,
)
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError, JobError, short_list
from maxdeck.engine.storage.digests import digest_of, file_digests
from maxdeck.engine.storage.lock import exclusive

PART_BYTES = 2**24
MAX_PARTS = 4096
_COUNTS = ("documents", "tokens", "bad_rows")
_NOTED_KEYS = {"train_data_columns", "row_template", "add_bos", "add_eos", "max_target_length"}


class PreparedPart(NamedTuple):
    """Describes one output file: the `share`th of `shares` equal runs of the documents in some files."""

    name: str
    files: list[str]
    share: int
    shares: int


def prepare(
    config: Config, tokenizer: Tokenizer | None, folder: Path, workers: int, show: Callable[[str, int, int], None]
) -> dict[str, Any]:
    """Tokenizes the parts that the folder lacks or has out of date, and returns the totals. `show` reports progress."""
    if config.data.is_mixture or not config.kind.reads_plain_text or config.data.dataset_type == "synthetic":
        raise InputError("This tokenizes one data set of texts. Prepare each of a mixture alone, and no conversations.")
    (located,) = training_data(config)
    if any(folder.resolve() in path.resolve().parents for path in located.files if isinstance(path, Path)):
        raise InputError(f"{folder} holds the data itself. Name a new folder.")
    if (
        read_note(folder) is None
        and folder.exists()
        and (folder.is_file() or {x.name for x in folder.iterdir()} - {".lock"})
    ):
        raise InputError(f"{folder} holds something other than prepared data. Name a new folder.")
    with exclusive(folder, instead="--output"):
        note = _note(config, tokenizer, located.files, folder)
        parts = _parts(located.files)
        sources = _source_digests(config, tokenizer, located.files, parts)
        note["parts"] = _current_parts(folder, note["parts"], sources)
        left = [part for part in parts if part.name not in note["parts"]]
        write_note(folder, note | {"is_complete": not left})
        for path in folder.glob("part-*"):
            if path.stem not in sources:
                path.unlink()
        show("tokenizing", 0, len(left))
        for done, (part, counts) in enumerate(_written(config, tokenizer, folder, left, workers), 1):
            bad = counts["bad_rows"] + sum(each["bad_rows"] for each in note["parts"].values())
            if bad > config.data.max_bad_rows:
                raise InputError(f"{bad} rows are bad, over max_bad_rows={config.data.max_bad_rows}. Raise it.")
            note["parts"][part.name] = counts | {
                "source": sources[part.name],
                "files": describe_part(folder, part.name),
            }
            write_note(folder, note | {"is_complete": done == len(left)})
            show("tokenizing", done, len(left))
    totals = {name: sum(counts[name] for counts in note["parts"].values()) for name in _COUNTS}
    return {"path": str(folder), **totals, "parts": len(parts), "parts_written": len(left)}


def _source_digests(
    config: Config, tokenizer: Tokenizer | None, files: Files, parts: list[PreparedPart]
) -> dict[str, str]:
    """Returns a digest of all that each part's tokens depend on, besides the keys in the note."""
    by_path = {str(path): digest for path, digest in file_digests(files, whole=True).items()}
    stored = tokenizer.files() if tokenizer else {}
    rules = {name: hashlib.sha256(content).hexdigest() for name, content in stored.items()}
    rules |= config.data.model_dump(mode="json", include={"data_encoding", "ignored_columns"})
    return {x.name: digest_of([[by_path[path] for path in x.files], x.share, x.shares, rules]) for x in parts}


def _current_parts(folder: Path, noted: dict[str, Any], sources: dict[str, str]) -> dict[str, Any]:
    """Returns the noted parts that are intact, and whose source has not changed."""

    def is_current(name: str) -> bool:
        with suppress(InputError):  # One of its files is missing.
            is_same_source = name in sources and noted[name].get("source") == sources[name]
            return is_same_source and noted[name]["files"] == describe_part(folder, name)
        return False

    return {name: noted[name] for name in noted if is_current(name)}


def _note(config: Config, tokenizer: Tokenizer | None, files: Files, folder: Path) -> dict[str, Any]:
    """Returns the folder's note, brought up to date. It refuses a folder that holds another data set's tokens."""
    settings = {"tokenizer": tokenizer_checksum(tokenizer), **config.data.model_dump(mode="json", include=_NOTED_KEYS)}
    listing = {
        "files": zlib.crc32(repr([(path.name, size) for path, size in files.items()]).encode()),
        "dataset_path": getattr(config.data, config.data.data_key),
    }
    note = read_note(folder) or settings | listing | {"parts": {}}
    defaults = DataConfig().model_dump(mode="json")
    changed = [name for name, value in settings.items() if note.get(name, defaults.get(name)) != value]
    if not any(note.get(name) == value for name, value in listing.items()):
        changed.append("files")
    if changed:
        raise InputError(
            f"By its {PREPARED_NOTE}, {folder} was begun with other {short_list(changed)}. Name a new folder."
        )
    note["tokenizer_path"] = config.data.tokenizer_path or config.model.load_parameters_path or config.model.model_name
    if tokenizer:
        checksum = vocabulary_checksum(tokenizer, tokenizer.size)
        note["vocabulary"] = {"format": type(tokenizer).__name__, "size": tokenizer.size, "checksum": checksum}
    return note | listing


def _parts(files: Files) -> list[PreparedPart]:
    size = max(PART_BYTES, sum(files.values()) // MAX_PARTS)
    groups = (([*map(str, group)], max(1, math.floor(sum(group.values()) / size))) for group in grouped(files, size))
    shares = ((paths, share, count) for paths, count in groups for share in range(count))
    return [PreparedPart(f"part-{number:05}", *share) for number, share in enumerate(shares)]


def _written(
    config: Config, tokenizer: Tokenizer | None, folder: Path, parts: list[PreparedPart], count: int
) -> Iterator[tuple[PreparedPart, dict[str, int]]]:
    """Writes the parts with up to `count` workers, and yields each with its counts as it is finished."""
    if (count := min(count, len(parts))) < 2:
        yield from zip(parts, map(_writer(config, tokenizer, folder), parts), strict=True)
        return
    idle: queue.SimpleQueue[DataWorker] = queue.SimpleQueue()

    def write(part: PreparedPart) -> tuple[PreparedPart, dict[str, int]]:
        worker = idle.get()
        try:
            worker.ask(part=part, folder=str(folder))
            return part, worker.reply()[0]
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        files = tokenizer.files() if tokenizer else {}
        for worker in (DataWorker(__name__, config, files) for _ in range(count)):
            stack.callback(worker.close)
            idle.put(worker)
        for finished in as_completed([threads.submit(write, part) for part in parts]):
            yield finished.result()


def _writer(config: Config, tokenizer: Tokenizer | None, folder: Path) -> Callable[[PreparedPart], dict[str, int]]:
    @lru_cache(1)
    def opened(*paths: str) -> Corpus:
        token = config.model.hf_access_token.get_secret_value()
        return open_corpus(config, [data_path(path, token) for path in paths], tokenizer)

    def write(part: PreparedPart) -> dict[str, int]:
        corpus = opened(*part.files)
        counts = dict.fromkeys(_COUNTS, 0)
        rows = range(*(len(corpus) * share // part.shares for share in (part.share, part.share + 1)))
        documents = (_counted(corpus, row, counts, config.data.max_bad_rows) for row in corpus.reading_ahead(rows))
        try:
            write_megatron(folder / f"{part.name}.bin", documents, tokenizer.size if tokenizer else 2**31)
        except OSError as error:
            raise JobError(f"Could not write to {folder}: {error.strerror}. Free space, and run this again.") from error
        return counts

    return write


def _counted(corpus: Corpus, row: int, counts: dict[str, int], budget: int) -> np.ndarray:
    """Reads and counts a document. A bad or blank row stays, empty, so that the others keep their order in a run."""
    try:
        document = corpus[row]
    except BadRowError as error:
        if counts["bad_rows"] == budget:
            raise InputError(f"{error} max_bad_rows sets how many such rows may be skipped.") from error
        if not counts["bad_rows"]:
            notices.notice(f"Skipping {error}")
        counts["bad_rows"] += 1
        return np.zeros(0, np.int32)
    if document.ndim > 1:
        raise InputError(
            f"{corpus.where(row)}: its labels leave some tokens out of the loss, and prepared files cannot record "
            "that. Train on this file as it is."
        )
    counts["documents"] += len(document) > 0
    counts["tokens"] += len(document)
    return document


def _serve(config: Config, tokenizer: Tokenizer | None, requests: Iterator[Message]) -> Iterator[Message]:
    writer = lru_cache(1)(lambda folder: _writer(config, tokenizer, Path(folder)))
    return ((writer(fields["folder"])(PreparedPart(*fields["part"])), b"") for fields, _ in requests)


if __name__ == "__main__":
    serve(_serve)
