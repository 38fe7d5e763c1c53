"""Just enough of protobuf's wire format to move weights without putting them in a message."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

MAX_MESSAGE_BYTES = 2**31 - 1
# Within one file, a weight of this many bytes or more is aligned, so that it can be used where it lies.
MAPPED_BYTES, MAPPED_ALIGNMENT = 1 << 18, 64

GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
METADATA = onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER
INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class TruncatedError(DecodeError):
    """A field runs past the end of its message."""


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    number: int
    encoded: memoryview
    content: memoryview | None  # of a string, bytes or message field


def prefix(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a bytes or message field."""
    return _varint(number << 3 | _SIZED) + _varint(size)


def fields(message: memoryview) -> Iterator[Field]:
    end = 0
    while (start := end) < len(message):
        tag, position = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (_VARINT, _SIZED, *_FIXED_WIDTHS):
            raise DecodeError("it is not in protobuf format")
        if kind in _FIXED_WIDTHS:
            end = position + _FIXED_WIDTHS[kind]
        else:
            value, position = _read_varint(message, position)
            end = position + value if kind == _SIZED else position
        if end > len(message):
            raise TruncatedError
        yield Field(number, message[start:end], message[position:end] if kind == _SIZED else None)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(message):
            raise TruncatedError
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError("it is not in protobuf format")
