"""Applies the pass's rules to a module's computations, in their order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines.peer import GAIN, LATENCY
from jax_overlap._engines.registry import FUSED
from jax_overlap._hlo.graph import Graph
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import (
    calls,
    collectives,
    footprint,
    guests,
    in_place,
    placed,
    ragged,
    ranks,
    restoring,
    sequels,
    stacks,
    tokens,
    vectors,
)


class Estimate(NamedTuple):
    """Of a rewritten program's entry."""

    waits_ns: float
    """What its communication adds."""
    calls_ns: float

    def beats(self, other: Estimate) -> bool:
        """Both may be wrong about their calls, so only the time in further calls is doubted."""
        doubt_ns = calls.DOUBT * max(self.calls_ns - other.calls_ns, 0)
        return self.waits_ns + doubt_ns < other.waits_ns


def holders(module: Module) -> set[int]:
    """The computations with a collective, a fused call, or what may be a ragged dot's mask."""
    ours = (holder for holder, call in module.find("custom-call") if call.target in FUSED.targets)
    masks = (holder for holder, iota in module.find("iota") if len(iota.shape.dims) == 3)
    return {*ours, *masks, *(holder for holder, _ in module.find(*ranks.OPCODES))}


def _is_sum(module: Module, computation: int) -> bool:
    (root,) = module.graph(computation).caller.operands
    inputs = {operand for operand in root.operands if operand.opcode == "parameter"}
    return root.opcode == "add" and len(inputs) == 2


def split_tokens(module: Module, groups: Sequence[GroupInfo]) -> float | None:
    """As `tokens.split`. It is worth a trial only where there are estimates to judge it by."""
    entry = module.graph(module.entry, (f"jax_overlap_own.{n}" for n in itertools.count()))
    is_sum = functools.partial(_is_sum, module)
    judged = [] if entry.is_ordered else filter(calls.must_gain, groups)
    found = (tokens.split(entry, module.shardings, group, is_sum) for group in judged)
    if not (spared := [ns for ns in found if ns is not None]):
        return None
    entry.store()
    return sum(spared)


def rewrite(
    module: Module, groups: Sequence[GroupInfo], ban: str, spared_ns: float = 0.0
) -> Estimate:
    """`spared_ns` counts as a gain of the entry's calls."""
    names = (f"jax_overlap.{number}" for number in itertools.count())
    is_sum = functools.partial(_is_sum, module)
    graphs = {holder: module.graph(holder, names) for holder in sorted(holders(module))}
    entry = graphs.get(module.entry) or module.graph(module.entry)
    for graph in graphs.values():
        if not (ban or graph.is_ordered):
            ragged.rewrite(graph, groups)
    spellings = {g: vectors.as_dots(g, is_sum) for g in graphs.values() if not g.is_ordered}
    footprints = footprint.of(entry, graphs.values())
    exposed_ns = 0.0
    loops = stacks.Loops(module)
    for holder, graph in graphs.items():
        stacks.mark_slices(graph, holder, loops)
        for group in groups:
            own_ns = collectives.rewrite(graph, group, is_sum, ban, footprints[graph])
            exposed_ns += own_ns * (graph is entry)
        if not (ban or graph.is_ordered):
            _improve(graph, groups, is_sum, footprints[graph])
        placed.credit(graph.nodes, spared_ns * (graph is entry))
        vectors.spell_out(graph, spellings.get(graph, {}))
        stacks.keep_layouts(graph)
        graph.store()
    ours = [node.attributes for node in entry.nodes if GAIN in node.attributes]
    gain_ns, calls_ns = (sum(int(notes.get(name, 0)) for notes in ours) for name in (GAIN, LATENCY))
    return Estimate(exposed_ns - gain_ns, calls_ns)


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
