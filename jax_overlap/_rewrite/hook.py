"""Marks the programs that are to be rewritten, and rewrites them when XLA has partitioned them.

The partitioned module does not say which devices it is for, so lowering, which knows, marks it.
The mark is part of the module, and so of the persistent cache's key.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.extend.xla

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import identity, passes
from jax_overlap._engines.choice import FallbackWarning
from jax_overlap._engines.peer import GAIN, LATENCY
from jax_overlap._engines.registry import FUSED
from jax_overlap._hlo.graph import Graph
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import (
    calls,
    collectives,
    deferred,
    footprint,
    guests,
    in_place,
    placed,
    ranks,
    restoring,
    sequels,
    tokens,
    vectors,
)

MARK = "jax_overlap_rewrite"
_OWN_STREAMS = b"_xla_stream_annotation"

_marked: dict[str, Sequence[GroupInfo]] = {}


def mark_for(groups: Sequence[GroupInfo]) -> str:
    """A digest of all that decides the pass's result. It is the same in every process."""
    _register()
    facts = [
        (dataclasses.replace(group, meshes=frozenset()), sorted(map(repr, group.tuned)))
        for group in groups
    ]
    mark = hashlib.sha256(f"{_own_digest()} {facts}".encode()).hexdigest()[:32]
    _marked[mark] = groups
    return mark


def groups_in(module: Module) -> Sequence[GroupInfo]:
    """Those that a program which this process lowered is marked for."""
    return _marked.get(module.attributes().get(MARK, ""), ())


@functools.cache
def _own_digest() -> str:
    package = Path(__file__).parents[1]
    patterns = "_rewrite/*.py", "_engines/*.py", "_hlo/*.py", "_base/**/*.py"
    sources = sorted(source for pattern in patterns for source in package.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@functools.cache
def _register() -> None:
    if not extension.missing():
        extension.register_handlers()
    passes.register()  # Not from within a compilation.
    add = functools.partial(jax.extend.xla.register_hlo_module_transformation, platforms="cuda")
    add(lambda serialized: _safely(run, serialized), name=MARK)
    after = jax.extend.xla.PipelineStage.POST_SCHEDULER
    add(lambda serialized: _safely(_reorder, serialized), name=f"{MARK}_order", stage=after)


def _reorder(serialized: bytes) -> bytes | None:
    if _OWN_STREAMS in serialized:
        return None
    module = Module(serialized)
    return module.serialize() if deferred.bring_forward(module) else None


def _safely(step: Callable[[bytes], bytes | None], serialized: bytes) -> bytes | None:
    """XLA passes it every program of the process. A fault of ours must not fail a compilation."""
    if MARK.encode() not in serialized:
        return None
    try:
        return step(serialized)
    except FallbackWarning:
        raise  # The user made warnings errors.
    except Exception as error:
        message = (
            f"jax_overlap could not rewrite a program, which runs as XLA made it ({error!r}); "
            "report it, with the version of JAX"
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None


def run(serialized: bytes) -> bytes | None:
    module = Module(serialized)
    groups = groups_in(module)
    if not groups or not _holders(module):
        return None
    if module.is_scheduled or b"__cublas$" in serialized:
        raise RuntimeError("this XLA calls the pass after it has chosen its matmuls")
    ban = "the program puts work on streams of its own" * (_OWN_STREAMS in serialized)
    reduces = any(holder == module.entry for holder, _ in module.find("all-reduce"))
    plain = _rewrite(module, groups, ban)
    if reduces and not ban:
        other = Module(serialized)
        if (spared_ns := _split_tokens(other, groups)) is not None:
            split = _rewrite(other, groups, ban, spared_ns)
            gains = split.waits_ns + calls.DOUBT * split.calls_ns < plain.waits_ns
            module = other if gains else module
    identity.number_calls(module)
    return module.serialize()


class _Estimate(NamedTuple):
    """Of a rewritten program's entry."""

    waits_ns: float
    """What its communication adds."""
    calls_ns: float


def _holders(module: Module) -> set[int]:
    """The computations with a collective, or with a fused call."""
    ours = (holder for holder, call in module.find("custom-call") if call.target in FUSED.targets)
    return {*ours, *(holder for holder, _ in module.find(*ranks.OPCODES))}


def _is_sum(module: Module, computation: int) -> bool:
    (root,) = module.graph(computation).caller.operands
    inputs = {operand for operand in root.operands if operand.opcode == "parameter"}
    return root.opcode == "add" and len(inputs) == 2


def _split_tokens(module: Module, groups: Sequence[GroupInfo]) -> float | None:
    """As `tokens.split`. It is worth a trial only where there are estimates to judge it by."""
    entry = module.graph(module.entry, (f"jax_overlap_own.{n}" for n in itertools.count()))
    is_sum = functools.partial(_is_sum, module)
    judged = [] if entry.is_ordered else filter(calls.must_gain, groups)
    found = (tokens.split(entry, module.shardings, group, is_sum) for group in judged)
    if not (spared := [ns for ns in found if ns is not None]):
        return None
    entry.store()
    return sum(spared)


def _rewrite(
    module: Module, groups: Sequence[GroupInfo], ban: str, spared_ns: float = 0.0
) -> _Estimate:
    """`spared_ns` counts as a gain of the entry's calls."""
    names = (f"jax_overlap.{number}" for number in itertools.count())
    is_sum = functools.partial(_is_sum, module)
    graphs = {holder: module.graph(holder, names) for holder in sorted(_holders(module))}
    entry = graphs.get(module.entry) or module.graph(module.entry)
    spellings = {g: vectors.as_dots(g, is_sum) for g in graphs.values() if not g.is_ordered}
    footprints = footprint.of(entry, graphs.values())
    exposed_ns = 0.0
    for graph in graphs.values():
        for group in groups:
            own_ns = collectives.rewrite(graph, group, is_sum, ban, footprints[graph])
            exposed_ns += own_ns * (graph is entry)
        if not (ban or graph.is_ordered):
            _improve(graph, groups, is_sum, footprints[graph])
        placed.credit(graph, spared_ns * (graph is entry))
        vectors.spell_out(graph, spellings.get(graph, {}))
        graph.store()
    ours = [node.attributes for node in entry.nodes if GAIN in node.attributes]
    gain_ns, calls_ns = (sum(int(notes.get(name, 0)) for notes in ours) for name in (GAIN, LATENCY))
    return _Estimate(exposed_ns - gain_ns, calls_ns)


def _improve(
    graph: Graph,
    groups: Sequence[GroupInfo],
    is_sum: Callable[[int], bool],
    memory: footprint.Footprint,
) -> None:
    """Our calls, whether the pass or the program placed them."""
    for call in placed.Placed.all_in(graph, groups):
        sequels.Finder(graph, call.group, is_sum).extend(call)
    restoring.rewrite(graph, list(placed.Placed.all_in(graph, groups)))
    for call in placed.Placed.all_in(graph, groups):
        in_place.rewrite(graph, call)
    guests.rewrite(graph, list(placed.Placed.all_in(graph, groups)), memory)
