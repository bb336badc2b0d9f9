"""Reads TFRecord and ArrayRecord files without TensorFlow. A record is a tf.train.Example, a JSON object or a text."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from maxdeck.engine.data.readers.documents import MAX_ROW_BYTES, Document, as_text, content_of, too_large
from maxdeck.engine.data.readers.riegeli import RiegeliRecords
from maxdeck.engine.data.readers.spool import FileSpan, Spool
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.storage.tfrecord import FOOTER, HEADER, masked_crc

OPEN_ARRAY_RECORDS = 256
_RANGED_CHUNK_BYTES = 2**20  # A record costs the download of its whole chunk.


def _record_size(header: bytes) -> int | None:
    size, crc = HEADER.unpack(header) if len(header) == HEADER.size else (0, None)
    return size if crc == masked_crc(header[:8]) else None


class TfRecordFile:
    """Indexes and reads a TFRecord file. Each record is its size and its bytes, each with a checksum."""

    def __init__(self, stored: FileSpan, field: str | None, spool: Spool) -> None:
        is_plain = _record_size(stored.read(0, HEADER.size)) is not None  # A size can look like gzip's magic bytes.
        self.span = stored if is_plain else spool.expand(stored)
        self._field = field
        self._index = spool.new_index(stored.path)
        file = self.span.as_file()
        entries = list[tuple[int, int, int]]()
        while header := file.read(HEADER.size):
            size = _record_size(header)
            number = len(self._index) + len(entries)
            if size is None or file.tell() + size + FOOTER.size > self.span.size:
                raise InputError(f"{self.where(number)} is damaged or cut short, or no TFRecord, plain or with GZIP.")
            if size > MAX_ROW_BYTES:
                raise too_large(self.where(number))
            entries.append((file.tell(), size, number))
            file.seek(size + FOOTER.size, 1)
            if len(entries) == 2**14:
                self._index.extend(entries)
                entries = []
        self._index.extend(entries)
        self._parse = _parser_for(self.span.read(*self._index[0][:2]) if len(self) else b"")

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Document:
        start, size, _ = self._index[index]
        data = self.span.read(start, size + FOOTER.size)
        if FOOTER.pack(masked_crc(data[:size])) != data[size:]:
            raise ValueError("its checksum is wrong. Fetch the file again")
        return Document(content_of(self._parse(data[:size]), self._field))

    def where(self, index: int) -> str:
        """Returns the file and the record's number, from 1."""
        return f"{self.span.path}, record {index + 1}"


class ArrayRecordFile:
    """Reads an ArrayRecord file. Its library opens by name, so a scratch file must hold no other span."""

    def __init__(self, span: FileSpan, field: str | None) -> None:
        self._field = field
        self._own: Any = _open_by_ranges(span) if span.is_remote else None
        self.span = span if self._own else Spool().on_disk(span)
        if self.span.scratch:
            self._own = _open_array_record(f"/dev/fd/{self.span.scratch.fileno()}", span.path)
        self._count: int = self._reader().num_records()
        self._parse = _parser_for(self._record(0) if self._count else b"")

    def _reader(self) -> Any:
        return self._own or _recently_opened(self)

    def _record(self, index: int) -> bytes:
        try:
            (record,) = self._reader().read([index])
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self.where(index)} is damaged ({first_line(error)}). Fetch the file again.") from error
        finally:
            self.span.require_unchanged()
        if len(record) > MAX_ROW_BYTES:
            raise too_large(self.where(index))
        return record

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Document:
        return Document(content_of(self._parse(self._record(index)), self._field))

    def where(self, index: int) -> str:
        """Returns the file and the record's number, from 1."""
        return f"{self.span.path}, record {index + 1}"


def _open_by_ranges(span: FileSpan) -> RiegeliRecords | None:
    """Returns None if the file must be downloaded, because it is transposed or its groups of records are large."""
    with suppress(ValueError):
        records = RiegeliRecords(span)
        if records.mean_chunk_bytes <= _RANGED_CHUNK_BYTES and records.read([0]):
            return records
    return None


@lru_cache(OPEN_ARRAY_RECORDS)
def _recently_opened(file: ArrayRecordFile) -> Any:
    return _open_array_record(str(file.span.path), file.span.path)


def _open_array_record(name: str, shown: object) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    with suppress(RuntimeError, ValueError):
        reader = ArrayRecordReader(name, options="readahead_buffer_size:0", file_reader_buffer_size=2**15)
        if reader.ok():
            return reader
    raise InputError(f"{shown} is no ArrayRecord file, or is cut short. Fetch it again.")


def _parser_for(first: bytes) -> Callable[[bytes], Any]:
    """Returns the parser for all of a file's records, judging by the first."""
    for parse in (_example, _json):
        with suppress(ValueError):
            row = parse(first)
            if isinstance(row, dict) and row:
                return parse
    return _text


def _text(record: bytes) -> str:
    if (text := as_text(record)) is None:
        raise ValueError("it is no tf.train.Example, JSON or UTF-8 text. Write the file again")
    return text


def _json(record: bytes) -> Any:
    try:
        return json.loads(record, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError("it is not valid JSON, as the first record is. Write the file again") from error


def _example(record: bytes) -> dict[str, Any]:
    from google.protobuf.message import DecodeError

    try:
        features = _example_type().FromString(record).features.feature
    except DecodeError as error:
        raise ValueError("it is no tf.train.Example, as the first record is. Write the file again") from error
    return {as_text(entry.key) or "": _feature_value(entry.value) for entry in features}


def _feature_value(feature: Any) -> Any:
    if texts := [*map(as_text, feature.bytes_list.value)]:
        return texts if len(texts) > 1 else texts[0]
    return [*feature.int64_list.value] or [*feature.float_list.value]


@cache
def _example_type() -> Any:
    """Builds tf.train.Example's published schema. Fields are numbered from 1, and a star means repeated."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    messages = {
        "Example": {"features": "Features"},
        "Features": {"*feature": "Entry"},
        "Entry": {"key": "BYTES", "value": "Feature"},
        "Feature": {"bytes_list": "Bytes", "float_list": "Floats", "int64_list": "Integers"},
        "Bytes": {"*value": "BYTES"},
        "Floats": {"*value": "FLOAT"},
        "Integers": {"*value": "INT64"},
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for number, (name, kind) in enumerate(fields.items(), 1):
            typed = {"type_name": f".{kind}", "type": "TYPE_MESSAGE"} if kind in messages else {"type": f"TYPE_{kind}"}
            label = "LABEL_REPEATED" if "*" in name else "LABEL_OPTIONAL"
            message.field.add(name=name.lstrip("*"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
