"""Lets a process that drives several GPUs run our calls in CUDA graphs.

Its threads must meet before any of them starts a kernel that waits for a peer, and a graph calls
no handler. So the program starts with a gate: a custom call that only holds that meeting. Nothing
in JAX can put an operation first, so a pass over the scheduled HLO does. Until that pass has
renamed them, the calls have a target that stays out of graphs, and is safe without a gate.
"""

from __future__ import annotations

import functools
import re

import jax.extend.xla

from jax_overlap._base import wire

UNGATED = "_ungated"
_GATE = b"jax_overlap_gate"

# Field numbers of xla/service/hlo.proto, by message.
_COMPUTATIONS, _ENTRY_ID, _SCHEDULE = 3, 6, 7
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_NAME, _OPCODE, _SHAPE, _TARGET, _ID, _CONFIG, _SIDE_EFFECT, _API = 1, 2, 3, 28, 35, 43, 65, 77
_KEY, _SEQUENCE, _IDS = 1, 2, 1
_EMPTY_TUPLE = wire.serialize([(2, 13)])

_CALL = re.compile(rb"(jax_overlap_\w+)" + UNGATED.encode())
_GROUP = re.compile(rb'group = .*?", ')


def ungated(target: str) -> str:
    """The target that a call takes until the pass has made it `target`."""
    _register()
    return target + UNGATED


@functools.cache
def _register(platform: str = "cuda") -> None:
    try:
        jax.extend.xla.register_hlo_module_transformation(
            add_gates,
            name="jax_overlap_gates",
            stage=jax.extend.xla.PipelineStage.POST_SCHEDULER,
            platforms=platform,
        )
    except jax.errors.JaxRuntimeError:
        _register.cache_clear()  # The program is lowered for a platform that is not here.


def add_gates(serialized: bytes) -> bytes | None:
    """Takes and returns an `HloModuleProto`. XLA passes it every program of the process."""
    if UNGATED.encode() not in serialized:
        return None
    module = wire.parse(serialized)
    calls: dict[bytes, wire.Fields] = {}
    module = [(n, _admit_calls(v, calls) if n == _COMPUTATIONS else v) for n, v in module]
    if not calls or not wire.get(module, _SCHEDULE):
        return None

    entry_id, ids = wire.get(module, _ENTRY_ID), range(0)
    for index, (number, value) in enumerate(module):
        if (
            number == _COMPUTATIONS
            and wire.get(entry := wire.parse(value), _COMPUTATION_ID) == entry_id
        ):
            last = max(wire.get(wire.parse(v), _ID) for n, v in entry if n == _INSTRUCTIONS)
            ids = range(last + 1, last + 1 + len(calls))
            gates = [
                (_INSTRUCTIONS, _gate(*pair)) for pair in zip(ids, calls.values(), strict=True)
            ]
            module[index] = number, wire.serialize(entry + gates)
    return wire.serialize(
        [(n, _schedule_first(v, entry_id, ids) if n == _SCHEDULE else v) for n, v in module]
    )


def _admit_calls(computation: bytes, calls: dict[bytes, wire.Fields]) -> bytes:
    """Renames each call's target, and notes one call of each group."""
    if UNGATED.encode() not in computation:
        return computation
    fields = wire.parse(computation)
    for index, (number, value) in enumerate(fields):
        if number != _INSTRUCTIONS or UNGATED.encode() not in value:
            continue
        call = wire.parse(value)
        name = _CALL.fullmatch(wire.get(call, _TARGET, b""))
        if name and (group := _GROUP.search(wire.get(call, _CONFIG, b""))):
            calls.setdefault(group[0], call)
            renamed = [(n, name[1] if n == _TARGET else v) for n, v in call]
            fields[index] = number, wire.serialize(renamed)
    return wire.serialize(fields)


def _gate(identity: int, call: wire.Fields) -> bytes:
    """It takes the call's attributes, of which its handler reads the group."""
    own = [(_NAME, b"%b.%d" % (_GATE, identity)), (_ID, identity), (_TARGET, _GATE)]
    own += [(_SHAPE, _EMPTY_TUPLE), (_SIDE_EFFECT, 1)]
    return wire.serialize(own + [(n, v) for n, v in call if n in (_OPCODE, _CONFIG, _API)])


def _schedule_first(schedule: bytes, computation_id: int, ids: range) -> bytes:
    """A repeated field may be written in several pieces, so the new ids only need to come first."""
    first = wire.serialize([(_IDS, identity) for identity in ids])
    sequences = []
    for number, value in wire.parse(schedule):
        pair = wire.parse(value)
        if wire.get(pair, _KEY) == computation_id:
            value = wire.serialize([(n, first + v if n == _SEQUENCE else v) for n, v in pair])
        sequences.append((number, value))
    return wire.serialize(sequences)
