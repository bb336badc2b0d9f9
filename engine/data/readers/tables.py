"""Reads the rows of Parquet and Arrow files, in order."""

import base64
import datetime
import itertools
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from maxdeck.engine.data.readers.documents import MAX_ROW_BYTES, as_text, too_large
from maxdeck.engine.data.readers.paths import FilePart
from maxdeck.engine.data.readers.spool import BLOCK_BYTES, FileSpan, check_expansion
from maxdeck.engine.errors import InputError, first_line

PickColumns = Callable[[list[str]], list[str]]
_BATCH_ROWS = 256


def table_batches(span: FileSpan, kind: str, pick: PickColumns) -> Iterator[Any]:
    """Yields a table's record batches, with the columns that `pick` chooses from all their names."""
    import pyarrow

    expanded = 0
    try:
        for batch in (_parquet_batches if kind == "parquet" else _arrow_batches)(span, pick):
            expanded += batch.nbytes
            check_expansion(span, expanded)
            yield batch
    except (OSError, pyarrow.ArrowException) as error:
        raise _unreadable(span, kind, error) from error


def column_names(span: FileSpan, kind: str) -> list[str]:
    """Returns the names of a table's columns, without reading their data."""
    found: list[str] = []

    def pick_none(names: list[str]) -> list[str]:
        found.extend(names)
        return []

    next(table_batches(span, kind, pick_none), None)
    return found


def row_group_rows(span: FileSpan) -> list[int]:
    """Returns the number of rows in each row group of a Parquet file."""
    import pyarrow

    try:
        metadata = _open_parquet(span).metadata
    except (OSError, pyarrow.ArrowException) as error:
        raise _unreadable(span, "parquet", error) from error
    return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]


def first_row_number(span: FileSpan) -> int:
    """Returns the number, from 1, that a table's first row has in its file."""
    if not span.part:
        return 1
    rows = row_group_rows(span)
    return 1 + sum(rows[: span.part.row_groups(len(rows)).start])


def _unreadable(span: FileSpan, kind: str, error: Exception) -> InputError:
    return InputError(f"{span.path} is not a readable {kind.title()} file ({first_line(error)}).")


def _open_parquet(span: FileSpan) -> Any:
    from pyarrow import parquet

    if span.is_remote:  # The wanted columns of a row group are then fetched together, and no others.
        return parquet.ParquetFile(span.as_file(buffer_bytes=1), pre_buffer=True)
    return parquet.ParquetFile(span.as_file(), buffer_size=2**20, pre_buffer=False)


def _parquet_batches(span: FileSpan, pick: PickColumns) -> Iterator[Any]:
    file = _open_parquet(span)
    columns = pick(file.schema_arrow.names)
    for number in (span.part or FilePart(span.path)).row_groups(file.num_row_groups):
        # The footer gives the sizes, before anything is decompressed.
        group = file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        size = sum(x.total_uncompressed_size for x in chunks if x.path_in_schema.split(".")[0] in columns)
        if size > MAX_ROW_BYTES * max(1, group.num_rows):
            raise too_large(f"{span.path}, from row {1 + sum(row_group_rows(span)[:number])}")
        check_expansion(span, size)
        yield from file.iter_batches(_BATCH_ROWS, [number], columns, use_threads=False)


def _arrow_batches(span: FileSpan, pick: PickColumns) -> Iterator[Any]:
    """Reads Arrow's stream format, which Hugging Face's datasets writes, or its file format, Feather."""
    import pyarrow

    is_in_place = not span.scratch and not span.is_remote
    source = pyarrow.memory_map(str(span.path)) if is_in_place else pyarrow.PythonFile(span.as_file(BLOCK_BYTES), "r")
    is_file = span.read(0, 6) == b"ARROW1"
    reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source)
    columns = pick(reader.schema.names)
    first_row = 1
    for whole in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch = whole.select(columns)
        if batch.nbytes > MAX_ROW_BYTES * max(1, len(batch)):
            raise too_large(f"{span.path}, from row {first_row}")
        batch.validate(full=True)  # Arrow trusts a file's offsets otherwise.
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))
        first_row += len(batch)


def whole_rows(batches: Iterator[Any]) -> Iterator[Any]:
    """Yields each row of the batches as a dict of JSON data."""
    return itertools.chain.from_iterable(_as_json(batch.to_pylist()) for batch in batches)


def _as_json(value: Any) -> Any:
    """Converts a value to what a JSONL file would hold, without the nulls that a table adds to its structs."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes) and as_text(value) is None:
        value = {"bytes": value}
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # A file, as Hugging Face stores media.
        return {"bytes": base64.b64encode(value["bytes"]).decode()}
    if isinstance(value, dict):
        return {name: _as_json(x) for name, x in value.items() if x is not None}
    return [*map(_as_json, value)] if isinstance(value, list) else value
