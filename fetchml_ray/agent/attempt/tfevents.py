"""The scalars in a TensorBoard event file, read without TensorBoard.

The file is a row of records: a length, its checksum, an Event message and its checksum.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

_HEAD, _FOOT = 12, 4
_STEP, _SUMMARY = 2, 5
_VALUE = _TAG = _TYPE = 1
_SIMPLE_VALUE, _TENSOR = 2, 8
_SHAPE, _CONTENT = 2, 4
_NUMBERS = {1: ("<f", 5), 2: ("<d", 6)}
"""By a tensor's type, how its number is packed and which field holds it."""
_MAX_RECORD = 2**20
"""A longer one holds an image or a graph, and is stepped over unread."""


def scalars(data: bytes) -> tuple[list[tuple[str, float, int]], int]:
    """Name, value and step of each, and the offset at which to go on."""
    found: list[tuple[str, float, int]] = []
    at = 0
    while at + _HEAD <= len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        end = at + _HEAD + size + _FOOT
        if size <= _MAX_RECORD:
            if end > len(data):
                break
            with suppress(DecodeError, struct.error, TypeError, ValueError, AttributeError):
                found += _in_event(data[at + _HEAD : end - _FOOT])
        at = end
    return found, min(at, 2**60)


def _fields(message: bytes) -> list[tuple[int, Any]]:
    found: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in found]


def _in_event(record: bytes) -> Iterator[tuple[str, float, int]]:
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
        elif tensor.get(_TYPE) in _NUMBERS and not tensor.get(_SHAPE):
            form, field = _NUMBERS[tensor[_TYPE]]
            yield name, struct.unpack(form, tensor.get(_CONTENT) or tensor.get(field, b""))[0], step
