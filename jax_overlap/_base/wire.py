"""Protocol buffers as lists of fields, to edit a message and leave the rest of it untouched.

jaxlib ships no Python classes for XLA's messages.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

Fields = list[tuple[int, Any]]
"""Each field's number and value: an `int`, `bytes` (a string or a message), or `Fixed`."""

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class Fixed(bytes):
    """A number of 4 or 8 bytes."""


def parse(message: bytes) -> Fields:
    fields: Fields = []
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            value, at = _read_varint(message, at)
            fields.append((number, value))
            continue
        if kind == _BYTES:
            size, at = _read_varint(message, at)
            fields.append((number, message[at : at + size]))
        else:
            size = {_FIXED64: 8, _FIXED32: 4}[kind]
            fields.append((number, Fixed(message[at : at + size])))
        at += size
    return fields


def serialize(fields: Fields) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(8 * number + _VARINT), _varint(value)]
        elif isinstance(value, Fixed):
            parts += [_varint(8 * number + (_FIXED64 if len(value) == 8 else _FIXED32)), value]
        else:
            parts += [_varint(8 * number + _BYTES), _varint(len(value)), value]
    return b"".join(parts)


def get(fields: Fields, number: int, default: Any = 0) -> Any:
    """A field that has its default value is not written."""
    return next((value for found, value in fields if found == number), default)


def messages(fields: Fields, number: int) -> list[Fields]:
    return [parse(value) for found, value in fields if found == number]


def pack(values: Iterable[int]) -> bytes:
    return b"".join(map(_varint, values))


def unpack(packed: bytes) -> list[int]:
    values, at = [], 0
    while at < len(packed):
        value, at = _read_varint(packed, at)
        values.append(value)
    return values


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = message[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at
