"""Reads and edits a scheduled `HloModuleProto`. The numbers are those of XLA's hlo.proto."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from jax_overlap._base import wire

_COMPUTATIONS, _ENTRY_ID, _SCHEDULE = 3, 6, 7
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_NAME, _OPCODE, _SHAPE, _TARGET, _ID, _CALLED, _CONFIG = 1, 2, 3, 28, 35, 38, 43
_SIDE_EFFECT, _API_VERSION = 65, 77
_SEQUENCE_KEY, _SEQUENCE, _SEQUENCE_IDS = 1, 2, 1
_EMPTY_TUPLE = wire.serialize([(2, 13)])


@dataclasses.dataclass
class Instruction:
    computation: int
    fields: wire.Fields
    _siblings: wire.Fields
    _index: int

    @property
    def opcode(self) -> bytes:
        return wire.get(self.fields, _OPCODE, b"")

    @property
    def config(self) -> bytes:
        """JSON, or a custom call's attributes in MLIR's syntax."""
        return wire.get(self.fields, _CONFIG, b"")

    @property
    def called(self) -> list[int]:
        """The ids of the computations that it calls."""
        return wire.unpack(wire.get(self.fields, _CALLED, b""))

    @property
    def target(self) -> str:
        return wire.get(self.fields, _TARGET, b"").decode()

    @target.setter
    def target(self, name: str) -> None:
        self.fields = [(n, name.encode() if n == _TARGET else v) for n, v in self.fields]
        self._siblings[self._index] = _INSTRUCTIONS, wire.serialize(self.fields)


class Module:
    def __init__(self, serialized: bytes) -> None:
        fields = wire.parse(serialized)
        self._rest = [(number, value) for number, value in fields if number != _COMPUTATIONS]
        parsed = (wire.parse(value) for number, value in fields if number == _COMPUTATIONS)
        self._computations = {wire.get(each, _COMPUTATION_ID): each for each in parsed}

    def serialize(self) -> bytes:
        computations = map(wire.serialize, self._computations.values())
        return wire.serialize(self._rest + [(_COMPUTATIONS, each) for each in computations])

    def instructions(self, word: bytes) -> Iterator[Instruction]:
        """Those whose bytes hold `word`. Parsing all would take seconds in a large model."""
        for identity, fields in self._computations.items():
            for index, (number, value) in enumerate(fields):
                if number == _INSTRUCTIONS and word in value:
                    yield Instruction(identity, wire.parse(value), fields, index)

    def start_with(self, target: str, models: Sequence[Instruction]) -> None:
        """Runs first, for each of `models`, a custom call with its attributes and no arrays."""
        entry_id = wire.get(self._rest, _ENTRY_ID)
        entry = self._computations[entry_id]
        last = max(wire.get(wire.parse(v), _ID) for n, v in entry if n == _INSTRUCTIONS)
        ids = range(last + 1, last + 1 + len(models))
        for identity, model in zip(ids, models, strict=True):
            call = [(n, v) for n, v in model.fields if n in (_OPCODE, _CONFIG, _API_VERSION)]
            call += [(_NAME, f"{target}.{identity}".encode()), (_ID, identity)]
            call += [(_TARGET, target.encode()), (_SHAPE, _EMPTY_TUPLE), (_SIDE_EFFECT, 1)]
            entry.append((_INSTRUCTIONS, wire.serialize(call)))
        self._rest = [
            (n, _schedule_first(v, entry_id, ids) if n == _SCHEDULE else v) for n, v in self._rest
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
