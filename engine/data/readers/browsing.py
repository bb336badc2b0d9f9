"""Finds the data below the working directory, and reads its first rows, for a user to look through."""

import itertools
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maxdeck.engine.data.readers.paths import PREPARED_NOTE, format_of, is_data_name
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.storage.files import encoding_of

MAX_DEPTH = 2
MAX_ENTRIES = 20_000  # The search stops after so many, as it might in a home folder.
_SHARDED_FROM = 8  # A folder with so many files of one format is listed as one data set.
_SHOWN_ROWS = 60
_HEAD_BYTES = 2**18
# A folder that has one of these is a run, a model, a suite's results or a Python environment.
_NOT_DATA = {"events", "config.json", "adapter_config.json", "maxdeck.json", "suite.json", "pyvenv.cfg"}


class FoundData(NamedTuple):
    """Describes a data file or a folder of them. Only the path is known of data that is elsewhere."""

    path: str
    format: str = ""
    bytes: int | None = None
    files: int = 0
    modified: float | None = None
    first_file: str = ""


def find_data(also: Iterable[str] = ()) -> list[FoundData]:
    """Returns the data in the working directory and in the `MAX_DEPTH` levels below it, the newest first.

    The paths in `also` are listed too, wherever they are.
    """
    found: list[FoundData] = []
    folders = [Path()]
    budget = iter(range(MAX_ENTRIES))
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as listing:
            entries = {entry.name: entry for entry, _ in zip(listing, budget, strict=False)}
            if folder.parts and _NOT_DATA & entries.keys():
                continue
            visible = sorted(name for name in entries if not name.startswith((".", "__")))
            files = [file for name in visible if is_data_name(name) and (file := _data_file(folder / name))]
            if PREPARED_NOTE in entries:
                found += [_joined(folder, files)._replace(format="prepared")] if files else []
            elif folder.parts and len(files) >= _SHARDED_FROM and len({file.format for file in files}) == 1:
                found.append(_joined(folder, files))
            else:
                found += files
            if len(folder.parts) < MAX_DEPTH:
                folders += [folder / name for name in visible if entries[name].is_dir()]
    listed = {data.path for data in found}
    found += [_data_file(Path(path)) or FoundData(path) for path in also if path not in listed]
    return sorted(found, key=lambda data: (-(data.modified or 0), data.path))


def _data_file(path: Path) -> FoundData | None:
    with suppress(OSError, InputError):
        if path.is_file():
            return FoundData(str(path), format_of(path), path.stat().st_size, 1, path.stat().st_mtime, str(path))
    return None


def _joined(folder: Path, files: list[FoundData]) -> FoundData:
    total = sum(file.bytes or 0 for file in files)
    modified = max(file.modified or 0 for file in files)
    return FoundData(str(folder), files[0].format, total, len(files), modified, files[0].path)


def first_rows(data: FoundData) -> list[str]:
    """Returns the first rows as text, or else one line that says why they cannot be shown."""
    if data.format not in ("text", "jsonl", "csv", "parquet"):
        return ["Its rows are not read here. A preview shows them as a model would see them."]
    import pyarrow
    from pyarrow import parquet

    try:
        if data.format == "parquet":
            batches = parquet.ParquetFile(data.first_file).iter_batches(_SHOWN_ROWS)
            rows = (row for batch in itertools.islice(batches, 1) for row in batch.to_pylist())
            return [json.dumps(row, ensure_ascii=False, default=str)[:1000] for row in rows]
        with pyarrow.input_stream(data.first_file) as stream:  # It decompresses by the suffix.
            head = stream.read(_HEAD_BYTES)
    except (OSError, InputError, pyarrow.ArrowException) as error:
        return [f"It cannot be read: {first_line(error)}"]
    lines = head.decode(encoding_of(head), "replace").removeprefix("\ufeff").splitlines()
    return [line[:1000] for line in lines if line.strip()][:_SHOWN_ROWS]


def field_names(data: FoundData, rows: list[str]) -> set[str]:
    """Returns the names of the fields in the first of `first_rows`. Plain text has none."""
    if data.format in ("jsonl", "parquet"):
        return set(re.findall(r'"(\w+)"\s*:', " ".join(rows[:1] if rows[:1] != ["["] else rows)))
    return set(re.findall(r"\w+", rows[0])) if data.format == "csv" and rows else set()
