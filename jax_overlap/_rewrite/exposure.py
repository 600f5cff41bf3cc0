"""Estimates how long a compiled program would wait for XLA's collectives.

It follows XLA's own schedule with two clocks, one for the GPU and one for the link. A call
of ours holds up the collectives that are on the link with it.
"""

from __future__ import annotations

from typing import NamedTuple

from jax_overlap._engines import cost
from jax_overlap._hlo.graph import Node
from jax_overlap._hlo.instruction import CALLERS
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import durations, report
from jax_overlap._rewrite.transfers import Transfer


class _Times(NamedTuple):
    busy: float
    exposed: float


def exposed_ns(module: Module, rates: cost.Rates) -> float:
    """A conditional counts as its longest branch."""
    return _follow(module, module.entry, rates).exposed if module.is_scheduled else 0.0


def _follow(module: Module, computation: int, rates: cost.Rates) -> _Times:
    graph = module.graph(computation)
    busy = waited = link_free = on_link = 0.0
    arrivals: dict[Node, float] = {}
    within_a_host = set()
    for node in graph.in_sequence(module.sequence(computation)):
        if node.operands and node.operands[0] in arrivals:
            waited += max(arrivals.pop(node.operands[0]) - busy - waited, 0)
        elif transfer := Transfer.begun_by(node, module):
            duration = transfer.nanoseconds(rates)
            on_link += duration
            link_free = max(link_free, busy + waited) + duration
            if _has_an_end(node):
                arrivals[node] = link_free
                if transfer.ranks > transfer.hosts(rates):
                    within_a_host.add(node)
            else:
                waited = link_free - busy
        elif node.opcode in CALLERS:
            inner = max((_follow(module, called, rates) for called in node.called), key=sum)
            busy += inner.busy * report.turns(node)
            waited += inner.exposed * report.turns(node)
            on_link += inner.exposed * report.turns(node)
        elif node.opcode != "async-done":
            for start in within_a_host.intersection(arrivals):
                if arrivals[start] > busy + waited:
                    arrivals[start] += durations.on_link(node, module)
                    link_free = max(link_free, arrivals[start])
            busy += durations.of_scheduled(node, module, rates)
    return _Times(busy, waited + cost.HIDING_TOLL * max(on_link - waited, 0))


def _has_an_end(node: Node) -> bool:
    """In a rehearsal the start is a bitcast, or a tuple of one that the end unpacks."""
    boxed = node.dtype == "tuple" and len(node.users) == 1
    return boxed or node.opcode.endswith(("-start", "bitcast"))
