"""Text, JSONL and Parquet files as numbered documents."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from maxdeck.engine.data.paths import format_of
from maxdeck.engine.data.spool import Span, Spool
from maxdeck.engine.errors import InputError, first_line, some

MAX_ROW_BYTES = 64 * 2**20
MAX_ARRAY_BYTES = 2**31
TOKEN_FIELD = "input_ids"


class Document(NamedTuple):
    content: Any  # Text or token ids, if the row is good.
    begins_text: bool = True
    ends_text: bool = True


class DocumentFile(Protocol):
    span: Span

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Document: ...

    def where(self, index: int) -> str:
        """The file and line, for an error."""


def _decoded(span: Span, offset: int, size: int) -> str:
    data = span.read(offset, size)
    try:
        if b"\0" in data:
            raise UnicodeDecodeError("utf-8", data, data.index(b"\0"), len(data), "NUL")
        return data.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{span.where(offset + error.start)}: not UTF-8 text. Save the file as UTF-8.") from error


def _pick_field(wanted: str, present: list[str]) -> str | None:
    return wanted if wanted in present else TOKEN_FIELD if wanted == "text" and TOKEN_FIELD in present else None


def _no_field(where: str, wanted: str, present: list[str]) -> InputError:
    return InputError(
        f"{where} has no field {wanted!r}, only: {some(present)}. Name the right one in train_data_columns."
    )


class TextFile:
    """One text, cut into pieces of about `piece_bytes` that can be shuffled. It needs no index."""

    def __init__(self, span: Span, piece_bytes: int) -> None:
        self.span, self._piece_bytes = span, piece_bytes

    def __len__(self) -> int:
        return max(1, self.span.size // self._piece_bytes) if self.span.size else 0

    def __getitem__(self, index: int) -> Document:
        start, stop = self._cut(index), self._cut(index + 1)
        text = _decoded(self.span, start, stop - start).replace("\r\n", "\n").replace("\r", "\n")
        return Document(text, begins_text=index == 0, ends_text=index == len(self) - 1)

    def where(self, index: int) -> str:
        return self.span.where(self._cut(index))

    def _cut(self, index: int) -> int:
        """After a paragraph if one ends nearby; else after a line, before a word, or between two characters."""
        if index in (0, len(self)):
            return index and self.span.size
        offset = index * self._piece_bytes
        ahead = self.span.read(offset, self._piece_bytes // 2)
        for mark in (b"\n\n", b"\n\r\n", b"\n"):
            if mark in ahead:
                return offset + ahead.index(mark) + len(mark)
        between = next((i for i, byte in enumerate(ahead) if byte & 0xC0 != 0x80), 0)
        return offset + (ahead.index(b" ") if b" " in ahead else between)


class JsonLinesFile:
    """Without a field, a document is the whole row."""

    def __init__(self, span: Span, field: str | None) -> None:
        self.span, self._field = span, field
        ends, offset = [], 0
        for block in span.blocks():
            data = np.frombuffer(block, np.uint8)
            ends.append(offset + np.flatnonzero((data == ord("\n")) | (data == ord("\r"))))
            offset += len(block)
        stops = np.concatenate([*ends, [span.size]]).astype(np.int64)
        starts = np.concatenate([[0], stops[:-1] + 1])
        self._starts, self._stops = starts[stops > starts], stops[stops > starts]
        if len(self) and (sizes := self._stops - self._starts).max() > MAX_ROW_BYTES:
            raise InputError(f"{self.where(sizes.argmax())}: a row may hold {MAX_ROW_BYTES // 2**20} MiB. Split it.")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Document:
        row = self._row(index)
        if row is None or self._field is None:
            return Document("" if row is None else row)
        if (field := _pick_field(self._field, list(row))) is None:
            raise _no_field(self.where(index), self._field, list(row))
        return Document(row[field])

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Every row in order, with its file and line."""
        line, offset = 1, 0
        for index, start in enumerate(self._starts.tolist()):
            line, offset = line + self.span.read(offset, start - offset).count(b"\n"), start
            if (row := self._row(index)) is not None:
                yield f"{self.span.path}, line {line}", row

    def _row(self, index: int) -> dict[str, Any] | None:
        """None for a blank line. Joined files may have a byte-order mark at the start of any line."""
        start = int(self._starts[index])
        line = _decoded(self.span, start, int(self._stops[index]) - start).removeprefix("\ufeff").strip()
        if not line:
            return None
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply or holds a huge number")
            arrays = ": an array or indented JSON is not read" if self._field else ", or one array of them"
            fix = f"Write one whole object on each line{arrays}."
            raise InputError(f"{self.where(index)}: the line is not valid JSON ({reason}). {fix}") from error
        if not isinstance(row, dict):
            raise InputError(f'{self.where(index)}: expected one JSON object a line, such as {{"text": "..."}}.')
        return row

    def where(self, index: int) -> str:
        return self.span.where(int(self._starts[index]))


class SpooledRows:
    """Values that are copied to the spool: in place, a shuffled read of Parquet would decode a row group for each."""

    def __init__(self, path: Path, values: Iterable[list[Any]], spool: Spool) -> None:
        self._path, sizes = path, [0]

        def lines() -> Iterator[bytes]:
            for batch in values:
                rows = [
                    json.dumps(value, ensure_ascii=False, default=_as_text).encode(errors="surrogatepass")
                    for value in batch
                ]
                sizes.extend(map(len, rows))
                yield b"".join(rows)

        self.span = spool.hold(path, lines())
        self._offsets = np.cumsum(sizes)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Document:
        start, stop = self._offsets[index : index + 2].tolist()
        return Document(json.loads(self.span.read(start, stop - start)))

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"


def open_documents(path: Path, span: Span | None, field: str, spool: Spool, piece_bytes: int) -> DocumentFile:
    """`span` has the file's text, unless it is Parquet."""
    if span is None:
        return SpooledRows(path, _column_batches(spool.open(path), field), spool)
    return JsonLinesFile(span, field) if format_of(path) == "jsonl" else TextFile(span, piece_bytes)


def open_rows(path: Path, columns: Collection[str] | None, spool: Spool) -> DocumentFile:
    """Each document is a row's fields by name. Of Parquet, only `columns` are read, if they are given."""
    if format_of(path) == "parquet":
        batches = _parquet_batches(spool.open(path), lambda names: [n for n in names if n in (columns or ())] or names)
        return SpooledRows(path, (_without_nulls(batch.to_pylist()) for batch in batches), spool)
    if (head := (span := spool.open_text(path)).read(0, 4096).lstrip()).startswith(b"["):
        return SpooledRows(path, ([row] for row in _json_array(span)), spool)
    if format_of(path) == "text" and not head.startswith(b"{"):
        raise InputError(f"{path} is plain text. This job reads JSONL, JSON or Parquet; `maxdeck train` reads text.")
    return JsonLinesFile(span, None)


def _json_array(span: Span) -> list[Any]:
    fix = 'Write one array of objects, or one object a line, such as {"messages": [...]}.'
    if span.size > MAX_ARRAY_BYTES:
        raise InputError(f"{span.path}: a JSON array may hold {MAX_ARRAY_BYTES // 2**30} GiB. Write one object a line.")
    try:
        rows = json.loads(_decoded(span, 0, span.size), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{span.path} is not valid JSON ({first_line(error)}). {fix}") from error
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{span.path}, row {number} is no object. {fix}")
    return rows


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _as_text(value: Any) -> str | None:
    """Some writers store strings as plain binary. Anything else becomes a null, which is refused with its row."""
    try:
        return value.decode() if isinstance(value, bytes) else None
    except UnicodeDecodeError:
        return None


def _column_batches(span: Span, field: str) -> Iterator[list[Any]]:
    def pick(names: list[str]) -> list[str]:
        if (column := _pick_field(field, names)) is None:
            raise _no_field(str(span.path), field, names)
        return [column]

    return (batch.column(0).to_pylist() for batch in _parquet_batches(span, pick))


def _parquet_batches(span: Span, pick_columns: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(b"".join(span.blocks())) if span.scratch else span.path)
        yield from file.iter_batches(batch_size=1024, columns=pick_columns(file.schema_arrow.names))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{span.path} is not a readable Parquet file ({first_line(error)}).") from error
