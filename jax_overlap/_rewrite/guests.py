"""Gives a call that would wait for the link a weight's gradient to compute meanwhile."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from jax_overlap._base.axes import Groups
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost
from jax_overlap._engines.division import Division
from jax_overlap._engines.problem import Guest, Problem
from jax_overlap._engines.registry import FUSED
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._rewrite import calls, durations, fusions, placed, ranks
from jax_overlap._rewrite.cover import ODDS_OF_SIDE_WORK
from jax_overlap._rewrite.footprint import Footprint
from jax_overlap._rewrite.placed import Placed
from jax_overlap._rewrite.products import Product, Unfit


def rewrite(graph: Graph, hosts: Sequence[Placed], footprint: Footprint) -> None:
    """A guest is ready when its host is, or one matmul sooner. An older one would hold memory."""
    graph.find_levels()
    by_level = collections.defaultdict(list)
    for node in filter(_is_weight_gradient, graph.nodes):
        by_level[node.level].append(node)
    for host in hosts:
        level, ours = host.node.level, ranks.groups_of(host.group)
        ready = [dot for dot in (*by_level[level], *by_level[level - 1]) if dot.users]
        if not ready or _xla_needs_cover(graph, level, ours):
            continue
        if calls.must_gain(host.group):
            ready = [dot for dot in ready if footprint.allows(_held_bytes(host, dot), level)]
        gains = {
            dot: _gain_ns(host.problem, host.group, dot)
            for dot in ready
            if not _is_needed_by(dot, level)
        }
        if gains and (gain := gains[dot := max(gains, key=gains.__getitem__)]) > 0:
            operands, shapes = {"guest": dot.operands}, [*host.shapes(), dot.shape]
            new, results = host.changed(graph, _hosting(host.problem, dot), operands, shapes, gain)
            new.node.level = level
            graph.replace({dot: placed.shielded(graph, results[-1])})


def foreseen_gain_ns(
    dots: Sequence[Node], group: GroupInfo, division: Division, level: int
) -> float:
    """Of the best guests among `dots`, for calls that are not yet placed.

    Memory or another host may yet keep a guest away, so it has the odds of XLA's own side work.
    A divided call counts on two: over hosts, only its first two calls are near enough in level.
    """
    ready = {dot for dot in dots if level - 1 <= dot.level <= level and _is_weight_gradient(dot)}
    gains = sorted((_gain_ns(division.piece, group, dot) for dot in ready), reverse=True)
    return ODDS_OF_SIDE_WORK * sum(gains[: 1 if division.is_one_call else 2])


def _is_weight_gradient(node: Node) -> bool:
    if node.opcode != "dot" or node.contracted != ([0], [0]):
        return False
    try:
        Product.of(node, 0)
    except Unfit:
        return False
    return all(len(v.dims) == 2 and v.dtype == node.dtype for v in (node, *node.operands))


def _is_needed_by(dot: Node, level: int) -> bool:
    """Whether a matmul that is due by then is computed from it."""
    seen, pending = {dot}, [dot]
    while pending:
        for user in pending.pop().users:
            if user not in seen and user.level <= level:
                if user.multiplies:
                    return True
                seen.add(user)
                pending.append(user)
    return False


def _xla_needs_cover(graph: Graph, level: int, ours: Groups) -> bool:
    """Whether the pass left a collective of a matmul nearby, for XLA to hide behind the others."""
    return any(
        node.opcode in ranks.OPCODES
        and level - 1 <= node.level <= level
        and node.operands[0].origin()[0].opcode in ("dot", "add")
        and node.shape.is_matrix
        and ranks.crosses(ranks.joined_by(node), ours)
        for node in graph.nodes
    )


def _held_bytes(host: Placed, dot: Node) -> int:
    """An earlier matmul's operands wait for the host. And XLA overwrites no part of a tuple,
    which matters for an all-reduce's large result."""
    waiting = sum(v.shape.size_bytes for v in dot.operands) * (dot.level < host.node.level)
    return waiting + host.node.shape.size_bytes * (not host.problem.kind.scatters)


def _hosting(host: Problem, dot: Node) -> Problem:
    return dataclasses.replace(host, guest=Guest(dot.operands[0].dims[0], *dot.dims))


def _gain_ns(host: Problem, group: GroupInfo, dot: Node) -> float:
    """Zero where it is within error. Ranks that share a GPU take any guest."""
    problem = _hosting(host, dot)
    if host.guest or dot.dtype != problem.x.dtype or FUSED.refusal(problem, group):
        return 0.0
    if FUSED.divide(problem, group).piece != problem or FUSED.needs(host, {"lines": -1}).pushes:
        return 0.0
    if not calls.must_gain(group):
        return durations.of_dot(dot, cost.rates_of(group))
    rates, ours = cost.rates_of(group), FUSED.nanoseconds(problem, group)
    apart = FUSED.nanoseconds(host, group) + durations.of_dot(dot, rates)
    # cuBLAS adds to a running sum on its way, and writes straight into a stack.
    copies = any(r.opcode in ("add", "dynamic-update-slice") for _, r, _ in dot.uses())
    lost = cost.kernel_ns(0, 2 * dot.shape.size_bytes, rates) * copies
    gain = apart - ours - lost - fusions.prologue_ns(dot, dot.operands, rates)
    return gain if gain >= calls.DOUBT * ours else 0.0
