"""Defines TFRecord framing, for data files and TensorBoard: the length and then the bytes, each with a checksum."""

import struct

import google_crc32c

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    """Returns TFRecord's masked CRC-32C of the data."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def framed(data: bytes) -> bytes:
    """Returns the data as one TFRecord, with its header and footer."""
    size = len(data)
    return HEADER.pack(size, masked_crc(size.to_bytes(8, "little"))) + data + FOOTER.pack(masked_crc(data))
