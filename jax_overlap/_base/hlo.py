"""Reads and edits an `HloModuleProto`. The numbers are those of XLA's .proto files."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp

from jax_overlap._base import wire

_COMPUTATIONS, _ENTRY_ID, _SCHEDULE, _MODULE_ATTRIBUTES = 3, 6, 7, 19
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_SEQUENCE_KEY, _SEQUENCE, _SEQUENCE_IDS = 1, 2, 1
_TYPE, _DIMS, _ELEMENTS, _LAYOUT, _DYNAMIC = 2, 3, 4, 5, 6
_DTYPES = {1: "bool", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "uint8", 7: "uint16"}
_DTYPES |= {8: "uint32", 9: "uint64", 10: "float16", 11: "float32", 12: "float64", 13: "tuple"}
_DTYPES |= {15: "complex64", 16: "bfloat16", 18: "complex128"}
_DTYPES |= {19: "float8_e5m2", 20: "float8_e4m3fn"}
_TYPES = {name: number for number, name in _DTYPES.items()}


class Field(enum.IntEnum):
    """Of an instruction."""

    NAME, OPCODE, SHAPE, METADATA, LITERAL, TUPLE_INDEX, DIMENSIONS = 1, 2, 3, 7, 8, 13, 14
    CHANNEL = 26
    TARGET, DOT, ID, OPERANDS, CONTROLS, CALLED, CONFIG = 28, 30, 35, 36, 37, 38, 43
    REPLICA_GROUPS, PRECISION, PAIRS, CONSTRAIN_LAYOUT, OPERAND_SHAPES = 49, 51, 52, 56, 57
    DIRECTION, SIDE_EFFECT, FRONTEND_ATTRIBUTES, GLOBAL_IDS, API_VERSION = 63, 65, 68, 71, 77
    SLICE, SLICE_SIZES, LISTED_GROUPS, IOTA_GROUPS, MESH_GROUPS = 17, 20, 87, 92, 93


@dataclasses.dataclass(frozen=True)
class Shape:
    dtype: str
    """NumPy's name, "tuple", or "other"."""
    dims: tuple[int, ...]
    elements: tuple[Shape, ...] = ()
    is_dynamic: bool = False

    @classmethod
    def parse(cls, message: bytes) -> Shape:
        """It leaves out a tuple's elements, of which a loop may have thousands."""
        fields = wire.parse(message)
        dims, dynamic = (wire.unpack(wire.get(fields, n, b"")) for n in (_DIMS, _DYNAMIC))
        return cls(_DTYPES.get(wire.get(fields, _TYPE), "other"), tuple(dims), (), any(dynamic))

    def serialize(self) -> bytes:
        """Arrays are row-major."""
        fields: wire.Fields = [(_TYPE, _TYPES[self.dtype])]
        if self.dtype == "tuple":
            return wire.serialize(fields + [(_ELEMENTS, e.serialize()) for e in self.elements])
        minor_to_major = wire.serialize([(1, wire.pack(reversed(range(len(self.dims)))))])
        fields += [(_DIMS, wire.pack(self.dims)), (_DYNAMIC, bytes(len(self.dims)))]
        return wire.serialize([*fields, (_LAYOUT, minor_to_major)])

    @property
    def is_plain(self) -> bool:
        """An array of a known dtype and a fixed size, which is not empty."""
        return self.dtype not in ("tuple", "other") and not self.is_dynamic and all(self.dims)

    @property
    def size_bytes(self) -> int:
        """The dtypes that are not named here have at most one byte."""
        known = self.dtype not in ("tuple", "other")
        return math.prod(self.dims) * (jnp.dtype(self.dtype).itemsize if known else 1)


def string_map(values: Mapping[str, str]) -> bytes:
    """A `FrontendAttributes` message."""
    pairs = ([(1, key.encode()), (2, value.encode())] for key, value in values.items())
    return wire.serialize([(1, wire.serialize(pair)) for pair in pairs])


@dataclasses.dataclass(eq=False)
class Instruction:
    fields: wire.Fields

    @functools.cached_property
    def opcode(self) -> str:
        return str(wire.get(self.fields, Field.OPCODE).decode())

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape.parse(wire.get(self.fields, Field.SHAPE))

    @property
    def config(self) -> bytes:
        """JSON, or a custom call's attributes in MLIR's syntax."""
        return wire.get(self.fields, Field.CONFIG, b"")

    @property
    def called(self) -> list[int]:
        """The ids of the computations that it calls."""
        return self.integers(Field.CALLED)

    @property
    def target(self) -> str:
        return wire.get(self.fields, Field.TARGET, b"").decode()

    @property
    def trip_count(self) -> int | None:
        """Of a loop, where XLA knows it."""
        found = re.search(rb'"known_trip_count":\{"n":"(\d+)"', self.config)
        return int(found[1]) if found else None

    def integers(self, field: int) -> list[int]:
        return wire.unpack(wire.get(self.fields, field, b""))

    def message(self, field: int) -> wire.Fields:
        return wire.parse(wire.get(self.fields, field, b""))

    def only(self, *numbers: int) -> wire.Fields:
        return [(number, value) for number, value in self.fields if number in numbers]

    def without(self, *numbers: int) -> wire.Fields:
        return [(number, value) for number, value in self.fields if number not in numbers]


@dataclasses.dataclass(eq=False)
class Located(Instruction):
    """An instruction that a search of the module found."""

    computation: int
    _siblings: wire.Fields
    _index: int

    def retarget(self, name: str) -> None:
        self.fields = [*self.without(Field.TARGET), (Field.TARGET, name.encode())]
        self._siblings[self._index] = _INSTRUCTIONS, wire.serialize(self.fields)


class Module:
    def __init__(self, serialized: bytes) -> None:
        fields = wire.parse(serialized)
        self._rest = [(number, value) for number, value in fields if number != _COMPUTATIONS]
        parsed = (wire.parse(value) for number, value in fields if number == _COMPUTATIONS)
        self.computations = {wire.get(each, _COMPUTATION_ID): each for each in parsed}

    def serialize(self) -> bytes:
        computations = map(wire.serialize, self.computations.values())
        return wire.serialize(self._rest + [(_COMPUTATIONS, each) for each in computations])

    def instructions(self, word: bytes) -> Iterator[Located]:
        """Those whose bytes hold `word`. Parsing all would take seconds in a large model."""
        for identity, fields in self.computations.items():
            for index, (number, value) in enumerate(fields):
                if number == _INSTRUCTIONS and word in value:
                    yield Located(wire.parse(value), identity, fields, index)

    def with_opcode(self, opcode: str) -> list[Located]:
        prefixed = bytes([len(opcode)]) + opcode.encode()
        return [each for each in self.instructions(prefixed) if each.opcode == opcode]

    @property
    def entry(self) -> int:
        return wire.get(self._rest, _ENTRY_ID)

    @property
    def is_scheduled(self) -> bool:
        return bool(wire.get(self._rest, _SCHEDULE))

    def attributes(self) -> dict[str, str]:
        pairs = wire.messages(wire.parse(wire.get(self._rest, _MODULE_ATTRIBUTES, b"")), 1)
        return {wire.get(p, 1, b"").decode(): wire.get(p, 2, b"").decode() for p in pairs}

    def start_with(self, target: str, models: Sequence[Instruction]) -> None:
        """Runs first, for each of `models`, a custom call with its attributes and no arrays."""
        entry = self.computations[self.entry]
        last = max(wire.get(wire.parse(v), Field.ID) for n, v in entry if n == _INSTRUCTIONS)
        ids = range(last + 1, last + 1 + len(models))
        for identity, model in zip(ids, models, strict=True):
            call = model.only(Field.OPCODE, Field.CONFIG, Field.API_VERSION)
            call += [(Field.NAME, f"{target}.{identity}".encode()), (Field.ID, identity)]
            call += [
                (Field.TARGET, target.encode()),
                (Field.SHAPE, Shape("tuple", ()).serialize()),
                (Field.SIDE_EFFECT, 1),
            ]
            entry.append((_INSTRUCTIONS, wire.serialize(call)))
        self._rest = [
            (n, _schedule_first(v, self.entry, ids) if n == _SCHEDULE else v) for n, v in self._rest
        ]


def _schedule_first(schedule: bytes, computation_id: int, ids: range) -> bytes:
    """A repeated field may be written in several pieces, so the new ids only need to come first."""
    first = wire.serialize([(_SEQUENCE_IDS, identity) for identity in ids])
    sequences = []
    for number, value in wire.parse(schedule):
        pair = wire.parse(value)
        if wire.get(pair, _SEQUENCE_KEY) == computation_id:
            value = wire.serialize([(n, first + v if n == _SEQUENCE else v) for n, v in pair])
        sequences.append((number, value))
    return wire.serialize(sequences)
