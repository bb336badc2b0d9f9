"""Reads plain text, JSONL and JSON files as numbered documents."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxdeck.engine.data.readers.documents import (
    MAX_ROW_BYTES,
    NOT_DECODED,
    BadRowError,
    Document,
    content_of,
    too_large,
)
from maxdeck.engine.data.readers.spool import BLOCK_BYTES, FileSpan, Spool
from maxdeck.engine.errors import InputError

_NO_JSON = (ValueError, RecursionError)
_JSON_OPENING = re.compile(rb'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"\s*")
_OPENING, _COMMA, _CLOSING, _EMPTY_ARRAY = map(re.compile, (r"\s*\[\s*", r"\s*,\s*", r"\s*\]\s*", r"\s*\[\s*\]\s*"))


def _decoded(data: bytes) -> str:
    if b"\0" in data:
        raise UnicodeDecodeError("utf-8", data, data.index(b"\0"), len(data), "NUL")
    return data.decode()


def _why_no_json(error: Exception) -> str:
    return f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply or holds a huge number')})"


class TextFile:
    """Reads one text in pieces of about `piece_bytes` that can be shuffled. It needs no index."""

    def __init__(self, span: FileSpan, piece_bytes: int) -> None:
        self.span = span
        self._piece_bytes = piece_bytes

    def __len__(self) -> int:
        return max(1, self.span.size // self._piece_bytes) if self.span.size else 0

    def __getitem__(self, index: int) -> Document:
        start = self._cut(index)
        stop = self._cut(index + 1)
        try:
            text = _decoded(self.span.read(start, stop - start)).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            raise BadRowError(f"{self.span.where(start + error.start)}: {NOT_DECODED}.") from error
        return Document(text, begins_text=index == 0, ends_text=index == len(self) - 1)

    def where(self, index: int) -> str:
        """Returns the file and the line on which a piece starts."""
        return self.span.where(self._cut(index))

    def _cut(self, index: int) -> int:
        """Returns a piece's offset: after a nearby paragraph, or else a line, a word or a whole character."""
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
    """Indexes and reads a JSONL file. A document is one field of a row, or without a field the whole row."""

    def __init__(self, span: FileSpan, field: str | None, spool: Spool) -> None:
        self.span = span
        self._field = field
        self._index = spool.new_index(span.path)
        offset = 0
        start = 0
        line = 1
        for block in span.blocks():
            data = np.frombuffer(block, np.uint8)
            ends = np.flatnonzero((data == ord("\n")) | (data == ord("\r")))
            starts = np.concatenate([[start], offset + ends + 1])
            lines = line + np.concatenate([[0], np.cumsum(data[ends] == ord("\n"))])
            sizes = np.append(offset + ends, offset + len(block)) - starts  # The last row may go on.
            if sizes.max() > MAX_ROW_BYTES:
                raise too_large(f"{span.path}, line {lines[sizes.argmax()]}")
            self._index.extend(np.stack([starts, sizes, lines], 1)[:-1][sizes[:-1] > 0])
            offset = offset + len(block)
            start = starts[-1]
            line = lines[-1]
        self._index.extend([(start, offset - start, line)] if offset > start else [])

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Document:
        try:  # Joined files may have a byte-order mark at the start of any line.
            line = _decoded(self.span.read(*self._index[index][:2])).removeprefix("\ufeff").strip()
            row = line and json.loads(line, strict=False)
        except UnicodeDecodeError as error:
            raise ValueError(NOT_DECODED) from error
        except _NO_JSON as error:
            raise ValueError(f"the line is {_why_no_json(error)}. Write one whole object on each line") from error
        return Document(line and content_of(row, self._field))

    def where(self, index: int) -> str:
        """Returns the file and the row's line."""
        return f"{self.span.path}, line {self._index[index][2]}"


def json_rows(span: FileSpan, field: str | None) -> Iterator[tuple[int, Any]]:
    """Yields each row of a JSON file with its number. A bad row is its ValueError."""
    for number, value in enumerate(_json_values(span), 1):
        try:
            yield number, content_of(value, field)
        except ValueError as error:
            yield number, error


def _json_values(span: FileSpan) -> Iterator[Any]:
    """Yields an array's elements, or consecutive indented objects. About one row is in memory at a time."""
    is_array = span.read(0, 4096).lstrip().startswith(b"[")
    decoder = json.JSONDecoder(strict=False)
    gap, ending = (_OPENING, _EMPTY_ARRAY) if is_array else (_SPACE, _SPACE)
    file = io.TextIOWrapper(span.as_file(), "utf-8")
    text = ""
    at = 0
    line = 1
    while True:
        try:
            if not (found := gap.match(text, at)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            value, at = decoder.raw_decode(text, found.end())
        except _NO_JSON as error:
            place = getattr(error, "pos", at)
            where = f"{span.path}, line {line + text.count(chr(10), 0, place)}"
            may_go_on = len(text[place:].strip()) < 32 or "Unterminated" in str(error)  # The block ends in a row.
            if may_go_on and len(text) - at > MAX_ROW_BYTES:
                raise too_large(where) from error
            more = _next_block(file, span) if may_go_on else ""
            if more:
                line += text.count("\n", 0, at)
                text = text[at:] + more
                at = 0
            elif ending.fullmatch(text, at):
                return
            else:
                fix = "Write one array of objects, or one object a line."
                raise InputError(f"{where}: {_why_no_json(error)}. {fix}") from error
        else:
            yield value
            gap, ending = (_COMMA, _CLOSING) if is_array else (gap, ending)


def _next_block(file: io.TextIOWrapper, span: FileSpan) -> str:
    try:
        return file.read(BLOCK_BYTES)
    except UnicodeDecodeError as error:
        raise InputError(f"{span.path}: {NOT_DECODED}.") from error


def holds_json(span: FileSpan) -> bool:
    """Returns whether a file begins with a whole JSON object, alone on its line or in an array."""
    if not _JSON_OPENING.match(span.read(0, 4096)):
        return False
    text = span.read(0, MAX_ROW_BYTES).decode(errors="replace").lstrip()
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
    except _NO_JSON:
        return False
    return text.startswith("[") or not text[end : end + 100].partition("\n")[0].strip(" \t\r,").partition("{")[0]
