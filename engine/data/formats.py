"""Opens a file of any format as numbered documents."""

import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from maxdeck.engine.data.documents import DocumentFile, SpooledRows, is_blank, pick_field
from maxdeck.engine.data.megatron import MegatronFile
from maxdeck.engine.data.paths import TEXT_FORMATS, format_of
from maxdeck.engine.data.records import ArrayRecordFile, TfRecordFile
from maxdeck.engine.data.spool import Span, Spool
from maxdeck.engine.data.tables import column_values, table_batches, whole_rows
from maxdeck.engine.data.text_files import JsonLinesFile, TextFile, csv_rows, json_rows
from maxdeck.engine.errors import InputError


def open_span(path: Path, spool: Spool) -> Span:
    kind = format_of(path)
    if kind in TEXT_FORMATS:
        return spool.open_text(path)
    if kind in ("parquet", "arrow"):
        return spool.expand(spool.fetch(path))
    return (Spool() if kind == "arrayrecord" else spool).fetch(path)


def open_documents(span: Span, field: str, spool: Spool, piece_bytes: int) -> DocumentFile:
    """Each is a text, or token ids."""
    path, kind = span.path, format_of(span.path)

    def pick(names: list[str]) -> list[str]:
        try:
            return [pick_field(field, names)]
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from error

    if kind == "text":
        return TextFile(span, piece_bytes)
    if kind == "megatron":
        return MegatronFile(span, spool.fetch(path.with_suffix(".idx")))
    if kind in ("parquet", "arrow"):
        return SpooledRows(path, enumerate(column_values(table_batches(span, kind, pick)), 1), spool)
    return _rows(span, field, spool)


def open_rows(
    path: Path,
    columns: Collection[str] | None,
    spool: Spool,
    enough: int | None = None,
    *,
    on_columns: Callable[[list[str]], None] = lambda _: None,
) -> DocumentFile:
    """Each document is a row's fields by name.

    Of a table, only `columns` and `enough` rows are read, if given. `on_columns` hears of all that it has.
    """
    span, kind = open_span(path, spool), format_of(path)

    def pick(names: list[str]) -> list[str]:
        on_columns(names)
        return [name for name in names if name in (columns or ())] or names

    if kind in ("parquet", "arrow"):
        batches = table_batches(span, kind, pick)
        return SpooledRows(path, enumerate(itertools.islice(whole_rows(batches), enough), 1), spool)
    if kind == "megatron" or (kind == "text" and not span.read(0, 4096).lstrip().startswith((b"{", b"["))):
        raise InputError(
            f"{path} is plain {'text' if kind == 'text' else 'tokens'}. This job reads rows with fields, as in JSONL, "
            "CSV or Parquet; `maxdeck train` reads that file."
        )
    return _rows(span, None, spool)


def _rows(span: Span, field: str | None, spool: Spool) -> DocumentFile:
    kind = format_of(span.path)
    if kind == "tfrecord":
        return TfRecordFile(span, field, spool)
    if kind == "arrayrecord":
        return ArrayRecordFile(span, field)
    if kind in ("csv", "tsv"):
        return SpooledRows(span.path, csv_rows(span, field, has_tabs=kind == "tsv"), spool, "line")
    head = span.read(0, 4096).lstrip()
    if head.startswith(b"[") or head.partition(b"\n")[0].strip() == b"{":
        return SpooledRows(span.path, json_rows(span, field), spool)
    return JsonLinesFile(span, field, spool)


def contents(file: DocumentFile) -> Iterator[tuple[str, Any]]:
    """Every row but the blank ones, in order, with its place."""
    for index in range(len(file)):
        try:
            content = file[index].content
        except ValueError as error:
            raise InputError(f"{file.where(index)}: {error}.") from error
        if not is_blank(content):
            yield file.where(index), content
