"""Reading the scalars in a TensorBoard event file, without TensorBoard.

The file is a sequence of records: a length, its checksum, an Event message and its checksum.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

_HEADER_SIZE, _FOOTER_SIZE = 12, 4
_STEP, _SUMMARY = 2, 5
_VALUE = _TAG = _TYPE = 1
_SIMPLE_VALUE, _TENSOR = 2, 8
_SHAPE, _CONTENT = 2, 4
_DTYPES = {1: ("<f", 5), 2: ("<d", 6)}
"""For each tensor dtype, its struct format and the protobuf field that holds the value."""
_MAX_RECORD_SIZE = 2**20
"""Longer records hold an image or a graph, and are skipped."""


def scalars(data: bytes) -> tuple[list[tuple[str, float, int]], int]:
    """Returns (name, value, step) for each scalar, and the offset of the next unread record."""
    found: list[tuple[str, float, int]] = []
    offset = 0
    while offset + _HEADER_SIZE <= len(data):
        (size,) = struct.unpack_from("<Q", data, offset)
        end = offset + _HEADER_SIZE + size + _FOOTER_SIZE
        if size <= _MAX_RECORD_SIZE:
            if end > len(data):
                break
            with suppress(DecodeError, struct.error, TypeError, ValueError, AttributeError):
                found += _event_scalars(data[offset + _HEADER_SIZE : end - _FOOTER_SIZE])
        offset = end
    return found, min(offset, 2**60)


def _fields(message: bytes) -> list[tuple[int, Any]]:
    found: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in found]


def _event_scalars(record: bytes) -> Iterator[tuple[str, float, int]]:
    event = dict(_fields(record))
    for value in (
        dict(_fields(data))
        for number, data in _fields(event.get(_SUMMARY, b""))
        if number == _VALUE
    ):
        name, step = value.get(_TAG, b"").decode(errors="replace"), int(event.get(_STEP, 0))
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        if _SIMPLE_VALUE in value:
            yield name, struct.unpack("<f", struct.pack("<I", value[_SIMPLE_VALUE]))[0], step
        elif tensor.get(_TYPE) in _DTYPES and not tensor.get(_SHAPE):
            form, field = _DTYPES[tensor[_TYPE]]
            yield name, struct.unpack(form, tensor.get(_CONTENT) or tensor.get(field, b""))[0], step
