"""Opens a file of any format as numbered documents."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from maxdeck.engine.data.chat.fields import normalized
from maxdeck.engine.data.chat.layouts import ROW_FIELDS
from maxdeck.engine.data.chat.pretokenized import MASK_FIELDS, TOKEN_FIELD
from maxdeck.engine.data.readers.documents import DocumentFile, SpooledRows, content_of, is_blank, pick_field
from maxdeck.engine.data.readers.megatron import MegatronFile
from maxdeck.engine.data.readers.paths import TEXT_FORMATS, DataFile, FilePart, as_part, format_of
from maxdeck.engine.data.readers.read_ahead import RemoteRows, reading_ahead
from maxdeck.engine.data.readers.records import ArrayRecordFile, TfRecordFile
from maxdeck.engine.data.readers.spool import FETCHED_BYTES, FileSpan, Spool
from maxdeck.engine.data.readers.spreadsheets import csv_rows, excel_rows
from maxdeck.engine.data.readers.tables import column_names, first_row_number, table_batches, whole_rows
from maxdeck.engine.data.readers.text_files import JsonLinesFile, TextFile, holds_json, json_rows
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import suppressed

COPIED_BYTES = 2**28  # A smaller file is downloaded, which takes a few requests in place of one for each row.
_COPIED_INDEX_BYTES = 2**32


def open_span(file: DataFile, spool: Spool, encoding: str = "") -> FileSpan:
    """Returns a file's bytes for random access, decompressed and converted to UTF-8 as needed.

    A remote file is downloaded, unless it is large and its format has an index.
    """
    path = as_part(file).path
    kind = format_of(path)
    if kind == "text":  # It is read in place, and there may be a million such files.
        return spool.open_text(path, encoding, sample_bytes=2**18)
    if kind in TEXT_FORMATS:
        return spool.open_text(path, encoding)
    if kind in ("parquet", "arrow"):
        span = spool.expand(spool.fetch(path, FETCHED_BYTES))
        return replace(span, part=file) if isinstance(file, FilePart) else span
    if kind in ("megatron", "arrayrecord"):
        return (Spool() if kind == "arrayrecord" else spool).fetch(path, COPIED_BYTES)
    return spool.fetch(path)


def format_of_content(span: FileSpan) -> str:
    """Returns a file's format by its name, except that JSON content is never taken for plain text."""
    kind = format_of(span.path)
    return "jsonl" if kind == "text" and holds_json(span) else kind


def open_documents(span: FileSpan, field: str, spool: Spool, piece_bytes: int) -> DocumentFile:
    """Opens one field of a file. Each document is a text, token ids, or a dict of token ids and masks."""
    path = span.path
    kind = format_of_content(span)

    def pick(names: list[str]) -> list[str]:
        try:
            masks = [name for name in names if name in (TOKEN_FIELD, *MASK_FIELDS)] if TOKEN_FIELD in names else []
            return [*dict.fromkeys([pick_field(field, names), *(masks if len(masks) > 1 else ())])]
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from error

    if kind == "text":
        return TextFile(span, piece_bytes)
    if kind == "megatron":
        return _with_read_ahead(MegatronFile(span, spool.fetch(path.with_suffix(".idx"), _COPIED_INDEX_BYTES)))
    if kind in ("parquet", "arrow"):
        rows = (row for batch in table_batches(span, kind, pick) for row in batch.to_pylist())
        return SpooledRows(path, enumerate((content_of(row, field) for row in rows), first_row_number(span)), spool)
    return _rows(span, field, {normalized(field), TOKEN_FIELD}, spool)


def open_rows(
    file: DataFile,
    spool: Spool,
    *,
    encoding: str = "",
    known: Collection[str] = ROW_FIELDS,
    needs: Callable[[str], bool] = lambda _: True,
    enough: int | None = None,
) -> DocumentFile:
    """Opens a file as rows of named fields. The `known` names tell a spreadsheet's header from its title.

    Of Parquet and Arrow files, only the columns that the caller `needs` are read, and only `enough` rows.
    """
    span = open_span(file, spool, encoding)
    path = span.path
    if (kind := format_of_content(span)) in ("parquet", "arrow"):
        batches = table_batches(span, kind, lambda names: [*filter(needs, names)] or names)
        return SpooledRows(
            path, enumerate(itertools.islice(whole_rows(batches), enough), first_row_number(span)), spool
        )
    if kind == "megatron" or (kind == "text" and not span.read(0, 4096).lstrip().startswith((b"{", b"["))):
        raise InputError(
            f"{path} is plain {'text' if kind == 'text' else 'tokens'}. This job reads rows with fields, as in JSONL, "
            "CSV or Parquet; `maxdeck train` reads that file. If it is a table, name it .csv."
        )
    return _rows(span, None, known, spool)


def _with_read_ahead(file: DocumentFile) -> DocumentFile:
    return RemoteRows(file) if file.span.is_remote else file


def _rows(span: FileSpan, field: str | None, known: Collection[str], spool: Spool) -> DocumentFile:
    kind = format_of(span.path)
    if kind == "tfrecord":
        return TfRecordFile(span, field, spool)
    if kind == "arrayrecord":
        return _with_read_ahead(ArrayRecordFile(span, field))
    if kind == "csv":
        return SpooledRows(span.path, csv_rows(span, field, known), spool, "line")
    if kind == "excel":
        return SpooledRows(span.path, excel_rows(span, field, known), spool)
    head = span.read(0, 4096).lstrip()
    if head.startswith(b"[") or head.partition(b"\n")[0].strip() == b"{":
        return SpooledRows(span.path, json_rows(span, field), spool)
    return JsonLinesFile(span, field, spool)


def first_fields(span: FileSpan, field: str) -> list[str]:
    """Returns the first row's field names. There are none in plain text or records, or if that row is bad."""
    kind = format_of_content(span)
    names = list[str]()
    readers: dict[str, Any] = {
        "csv": csv_rows,
        "excel": excel_rows,
        "jsonl": lambda span, field, _: json_rows(span, field),
    }
    with suppress(InputError), suppressed():
        if kind in ("parquet", "arrow"):
            names = column_names(span, kind)
        elif kind in readers:
            _, row = next(readers[kind](span, None, {normalized(field), TOKEN_FIELD}), (0, None))
            names += row if isinstance(row, dict) else ()
    return names


def contents(file: DocumentFile) -> Iterator[tuple[str, Any]]:
    """Yields the location and the content of every row but the blank ones, in order."""
    indexes = range(len(file))
    for index in reading_ahead(indexes, file.start_reading) if isinstance(file, RemoteRows) else indexes:
        try:
            content = file[index].content
        except ValueError as error:
            raise InputError(f"{file.where(index)}: {error}.") from error
        if not is_blank(content):
            yield file.where(index), content
