"""`maxdeck data prepare`: tokenizes a data set ahead, into Megatron's files. Each part is whole or absent."""

import math
import queue
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine import notices
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.corpus import Corpus
from maxdeck.engine.data.documents import BadRowError
from maxdeck.engine.data.locations import training_data
from maxdeck.engine.data.megatron import write_megatron
from maxdeck.engine.data.opening import open_corpus
from maxdeck.engine.data.paths import PREPARED_NOTE, Files, data_path
from maxdeck.engine.data.prepared import read_note, tokenizer_mark, write_note
from maxdeck.engine.data.processes import Message, Worker, serve
from maxdeck.engine.data.shards import grouped
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError, JobError, some
from maxdeck.engine.storage.lock import exclusive

PART_BYTES, MAX_PARTS = 2**24, 4096
_COUNTS = ("documents", "tokens", "bad_rows")


class Part(NamedTuple):
    """The `share`th of `shares` equal runs of the documents in some files."""

    name: str
    files: list[str]
    share: int
    shares: int


def prepare(
    config: Config, tokenizer: Tokenizer | None, folder: Path, workers: int, show: Callable[[str, int, int], None]
) -> dict[str, Any]:
    if config.data.is_mixture or config.data.is_chat or config.rl.use_rl or config.data.dataset_type == "synthetic":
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
        note, parts = _note(config, tokenizer, located.files, folder), _parts(located.files)
        left = [part for part in parts if part.name not in note["parts"] or not _is_whole(folder, part)]
        write_note(folder, note | {"is_complete": not left})
        show("tokenizing", 0, len(left))
        for done, (part, counts) in enumerate(_written(config, tokenizer, folder, left, workers), 1):
            if (
                bad := sum(x["bad_rows"] for x in (note["parts"] | {part.name: counts}).values())
            ) > config.data.max_bad_rows:
                raise InputError(f"{bad} rows are bad, over max_bad_rows={config.data.max_bad_rows}. Raise it.")
            note["parts"][part.name] = counts
            write_note(folder, note | {"is_complete": done == len(left)})
            show("tokenizing", done, len(left))
    totals = {name: sum(counts[name] for counts in note["parts"].values()) for name in _COUNTS}
    return {"path": str(folder), **totals, "parts": len(parts), "parts_written": len(left)}


def _is_whole(folder: Path, part: Part) -> bool:
    return all((folder / f"{part.name}{suffix}").is_file() for suffix in (".bin", ".idx"))


def _note(config: Config, tokenizer: Tokenizer | None, files: Files, folder: Path) -> dict[str, Any]:
    made = {
        "files": zlib.crc32(repr([(path.name, size) for path, size in files.items()]).encode()),
        "tokenizer": tokenizer_mark(tokenizer),
        **config.data.model_dump(
            mode="json", include={"train_data_columns", "add_bos", "add_eos", "max_target_length"}
        ),
    }
    source = config.data.tokenizer_path or config.model.load_parameters_path or config.model.model_name
    note = read_note(folder) or made | {"tokenizer_path": source, "parts": {}}
    if changed := [name for name, value in made.items() if note.get(name) != value]:
        raise InputError(f"By its {PREPARED_NOTE}, {folder} was begun with other {some(changed)}. Name a new folder.")
    return note


def _parts(files: Files) -> list[Part]:
    size = max(PART_BYTES, sum(files.values()) // MAX_PARTS)
    groups = (([*map(str, group)], max(1, math.floor(sum(group.values()) / size))) for group in grouped(files, size))
    shares = ((paths, share, count) for paths, count in groups for share in range(count))
    return [Part(f"part-{number:05}", *share) for number, share in enumerate(shares)]


def _written(
    config: Config, tokenizer: Tokenizer | None, folder: Path, parts: list[Part], count: int
) -> Iterator[tuple[Part, dict[str, int]]]:
    """In the order in which they are finished."""
    if (count := min(count, len(parts))) < 2:
        yield from zip(parts, map(_writer(config, tokenizer, folder), parts), strict=True)
        return
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def write(part: Part) -> tuple[Part, dict[str, int]]:
        worker = idle.get()
        try:
            worker.ask(part=part, folder=str(folder))
            return part, worker.reply()[0]
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        stack.callback((threads := ThreadPoolExecutor(count)).shutdown, wait=False, cancel_futures=True)
        files = tokenizer.files() if tokenizer else {}
        for worker in (Worker(__name__, config, files) for _ in range(count)):
            stack.callback(worker.close)
            idle.put(worker)
        for finished in as_completed([threads.submit(write, part) for part in parts]):
            yield finished.result()


def _writer(config: Config, tokenizer: Tokenizer | None, folder: Path) -> Callable[[Part], dict[str, int]]:
    @lru_cache(1)
    def opened(*paths: str) -> Corpus:
        token = config.model.hf_access_token.get_secret_value()
        return open_corpus(config, [data_path(path, token) for path in paths], tokenizer)

    def write(part: Part) -> dict[str, int]:
        corpus, counts = opened(*part.files), dict.fromkeys(_COUNTS, 0)
        rows = range(*(len(corpus) * share // part.shares for share in (part.share, part.share + 1)))
        documents = (_counted(corpus, row, counts, config.data.max_bad_rows) for row in rows)
        try:
            write_megatron(folder / f"{part.name}.bin", documents, tokenizer.size if tokenizer else 2**31)
        except OSError as error:
            raise JobError(f"Could not write to {folder}: {error.strerror}. Make room, and run this again.") from error
        return counts

    return write


def _counted(corpus: Corpus, row: int, counts: dict[str, int], budget: int) -> np.ndarray:
    """A bad or blank row stays, empty, so that the documents keep their numbers and so their order in a run."""
    try:
        document = corpus[row]
    except BadRowError as error:
        if counts["bad_rows"] == budget:
            raise InputError(f"{error} max_bad_rows sets how many such rows may be skipped.") from error
        if not counts["bad_rows"]:
            notices.notice(f"Skipping {error}")
        counts["bad_rows"] += 1
        return np.zeros(0, np.int32)
    counts["documents"] += len(document) > 0
    counts["tokens"] += len(document)
    return document


def _serve(config: Config, tokenizer: Tokenizer | None, requests: Iterator[Message]) -> Iterator[Message]:
    writer = lru_cache(1)(lambda folder: _writer(config, tokenizer, Path(folder)))
    return ((writer(fields["folder"])(Part(*fields["part"])), b"") for fields, _ in requests)


if __name__ == "__main__":
    serve(_serve)
