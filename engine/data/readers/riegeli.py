"""Reads an ArrayRecord file by ranges, which its own library cannot do in a bucket.

The file is a series of Riegeli chunks, with a 24-byte block header at every multiple of 64 KiB. Its last block has the
offset of a footer chunk, which lists every other chunk's offset and number of records. Hashes are not checked.
"""

import struct

import numpy as np

from maxdeck.engine.data.readers.spool import FileSpan, check_expansion

_BLOCK_BYTES = 2**16
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc7x8x")  # The size of the data, and the chunk's type.
_SIMPLE_CHUNK = b"r"
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}
_OFFSET_TAG = 0x08  # Protobuf's tags of a footer's fields 1 and 3.
_COUNT_TAG = 0x18


class RiegeliRecords:
    """Gives the records of an ArrayRecord file, at one read each. A ValueError says that the file cannot be read so."""

    def __init__(self, span: FileSpan) -> None:
        self._span = span
        postscript, _ = self._chunk(max(0, span.size - _BLOCK_BYTES), span.size)
        footer_offset = _varint(postscript, 1)[0]
        footers, ends = self._chunk(footer_offset, span.size - _BLOCK_BYTES)
        tags, values = _varints(footers[ends[0] :]).reshape(-1, 2).T  # The first record describes the file.
        self._offsets = np.append(values[tags == _OFFSET_TAG], footer_offset)
        self._firsts = np.cumsum(np.append(0, values[tags == _COUNT_TAG]))
        self.mean_chunk_bytes = footer_offset // max(1, len(self._offsets) - 1)

    def num_records(self) -> int:
        """Returns the number of records in the file."""
        return int(self._firsts[-1])

    def read(self, indexes: list[int]) -> list[bytes]:
        """Returns the records that have these indexes."""
        return [*map(self._record, indexes)]

    def _record(self, index: int) -> bytes:
        number = int(np.searchsorted(self._firsts, index, "right")) - 1
        values, ends = self._chunk(int(self._offsets[number]), int(self._offsets[number + 1]))
        place = index - self._firsts[number]
        if place >= len(ends):
            raise ValueError("its chunk has fewer records than the footer lists")
        return values[ends[place - 1] if place else 0 : ends[place]]

    def _chunk(self, start: int, stop: int) -> tuple[bytes, np.ndarray]:
        """Returns the joined records of the chunk at `start`, and where each of them ends."""
        chunk = _without_block_headers(self._span.read(start, stop - start), start)
        size, kind = _CHUNK_HEADER.unpack(chunk[: _CHUNK_HEADER.size].ljust(_CHUNK_HEADER.size))
        data = chunk[_CHUNK_HEADER.size : _CHUNK_HEADER.size + size]
        if kind != _SIMPLE_CHUNK or len(data) != size:
            raise ValueError("it has no plain chunk there")
        sizes_bytes, at = _varint(data, 1)
        ends = np.cumsum(_varints(self._decompressed(data[at : at + sizes_bytes], data[0])))
        values = self._decompressed(data[at + sizes_bytes :], data[0])
        if not len(ends) or ends[-1] != len(values):
            raise ValueError("its chunk's sizes do not add up")
        return values, ends

    def _decompressed(self, data: bytes, compression: int) -> bytes:
        import pyarrow

        if not compression:
            return data
        size, at = _varint(data, 0)
        check_expansion(self._span, size)
        try:
            return pyarrow.decompress(data[at:], size, _CODECS[compression], asbytes=True)
        except (OSError, KeyError) as error:
            raise ValueError("its chunk cannot be decompressed") from error


def _without_block_headers(data: bytes, offset: int) -> bytes:
    first = -offset % _BLOCK_BYTES
    blocks = (data[at + _BLOCK_HEADER_BYTES : at + _BLOCK_BYTES] for at in range(first, len(data), _BLOCK_BYTES))
    return data[:first] + b"".join(blocks)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the base-128 integer at an offset, and the offset after it."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise ValueError("a number in it is cut short")


def _varints(data: bytes) -> np.ndarray:
    """Decodes a series of base-128 integers at once, since a footer may have millions."""
    raw = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(np.append(True, raw[:-1] < 0x80))[: len(raw)]
    places = np.arange(len(raw)) - np.repeat(starts, np.diff(starts, append=len(raw)))
    return np.add.reduceat((raw & 0x7F).astype(np.int64) << 7 * places, starts)
