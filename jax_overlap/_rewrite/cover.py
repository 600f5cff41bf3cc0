"""Foresees how much of each collective XLA's scheduler would hide behind other matmuls."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from jax_overlap._engines import cost
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._rewrite import durations
from jax_overlap._rewrite.transfers import Transfer

_WINDOW = 14
"""How many matmuls before its first reader a collective may start."""
ODDS_OF_SIDE_WORK = 0.35
"""That XLA moves a matmul which could run later, such as a weight's gradient, under a collective.
It does in some programs and not in others."""


class Cover:
    """It deals the matmuls' time out to the collectives, in the order in which those are needed.

    A matmul can cover a collective if it does not lead to it, and waits for none that is still due.
    """

    def __init__(
        self, graph: Graph, rates: cost.Rates, merged: Mapping[Node, Transfer | None]
    ) -> None:
        """`merged` has what XLA would yet make of some collectives, which may be nothing."""
        order = graph.in_order()
        transfers = {n: transfer for n in order if (transfer := merged.get(n, Transfer.of(n)))}
        self._dots = {n: durations.of_dot(n, rates) for n in order if n.opcode == "dot"}
        self._bit = {node: 1 << place for place, node in enumerate([*transfers, *self._dots])}
        self._sources = _sources(order, self._bit) | {graph.caller: 0}
        self._end = graph.caller
        self._levels = {node: node.level for node in (*transfers, *self._dots)}
        self._levels[self._end] = max(node.level for node in order) + 1
        self._readers = {self._end: self._end}
        for node in reversed(order):
            onward = (u if u in self._dots else self._readers[u] for u in node.users)
            self._readers[node] = min(onward, key=self._levels.__getitem__, default=self._end)
        self._by_level = collections.defaultdict(list)
        for dot in self._dots:
            self._by_level[dot.level].append(dot)
        by_need = sorted(transfers, key=lambda node: self._levels[self._readers[node]])
        self._durations = {node: transfers[node].nanoseconds(rates) for node in by_need}
        self._costs: dict[Node, float] = dict.fromkeys(merged, 0.0)
        self._side_work: dict[Node, list[Node]] = {}
        self._deal(self._durations, dict(self._dots))

    def deal_again(self) -> None:
        """After some collectives have become calls, whose matmuls now share the link with them."""
        spare = dict(self._dots)
        stayed = {node: ns for node, ns in self._durations.items() if node.users}
        for node, left in self._durations.items():
            if node in stayed:
                continue
            at = self._readers[node] if node.opcode == "all-gather" else node
            for dot in self._by_level[self._levels[at]]:
                if not dot.users:
                    taken = min(left, spare[dot])
                    left, spare[dot] = left - taken, spare[dot] - taken
        self._deal(stayed, spare)

    def _deal(self, transfers: Mapping[Node, float], spare: dict[Node, float]) -> None:
        bit, sources, levels = self._bit, self._sources, self._levels
        due = sum(bit[node] for node in transfers)
        for node, whole in transfers.items():
            reader, hidden, left = self._readers[node], 0.0, whole
            last, self._side_work[node] = reader is self._end, []
            for level in range(levels[reader], levels[reader] - _WINDOW, -1):
                for dot in self._by_level[level]:
                    if not (sources[node] & bit[dot] or sources[dot] & due):
                        taken = min(left, spare[dot])
                        left, spare[dot] = left - taken, spare[dot] - taken
                        needed = sources[reader] & bit[dot] or (last and level > levels[node])
                        hidden += taken * (1 if needed else ODDS_OF_SIDE_WORK)
                        self._side_work[node] += [dot] * (taken > 0 and not needed)
            self._costs[node] = whole - (1 - cost.HIDING_TOLL) * hidden
            due &= ~bit[node]

    def cost_ns(self, collective: Node) -> float:
        """What it adds to the step if it stays."""
        return self._costs.get(collective, 0.0)

    def side_work(self, collective: Node) -> list[Node]:
        """The matmuls that could run later, and that `cost_ns` lets XLA hide it behind."""
        return self._side_work.get(collective, [])


def _sources(order: list[Node], bit: Mapping[Node, int]) -> dict[Node, int]:
    """For each node, the bits of those that it is computed from."""
    sources: dict[Node, int] = {}
    for node in order:
        sources[node] = 0
        for operand in node.operands:
            sources[node] |= sources[operand] | bit.get(operand, 0)
    return sources
