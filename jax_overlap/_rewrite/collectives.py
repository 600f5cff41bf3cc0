"""Finds the collectives over a group's axes in one computation, and hands each to its rule."""

from __future__ import annotations

from collections.abc import Callable

from jax_overlap._base import wire
from jax_overlap._base.axes import Groups
from jax_overlap._base.hlo import Field
from jax_overlap._base.state import GroupInfo
from jax_overlap._rewrite import gathers, ranks, reductions, report
from jax_overlap._rewrite.graph import Graph, Node


def rewrite(graph: Graph, group: GroupInfo, is_sum: Callable[[int], bool], ban: str) -> None:
    """`is_sum` judges a computation by its id; `ban` is a reason for all."""
    ours = ranks.groups_of(group)
    found = [
        node for node in graph.nodes if node.opcode in ranks.OPCODES and ranks.crosses(node, ours)
    ]
    if graph.is_ordered:
        ban = "its computation has control dependencies"
    left = {node: why for node in found if (why := ban or _objection(node, ours, is_sum))}
    open_ = [node for node in found if node not in left]
    left |= reductions.rewrite(graph, [n for n in open_ if n.opcode != "all-gather"], group)
    left |= gathers.rewrite(graph, [n for n in open_ if n.opcode == "all-gather"], group)
    for node, reason in left.items():
        node.fields = [*node.without(Field.METADATA), report.metadata(node, reason)]


def _objection(collective: Node, ours: Groups, is_sum: Callable[[int], bool]) -> str:
    joined = ranks.joined_by(collective)
    if collective.opcode in ("all-to-all", "collective-permute"):
        return "no engine makes such an exchange"
    if sorted(map(sorted, joined)) != sorted(map(sorted, ours)):
        return "its groups are not those of the axis"
    if joined != ours and collective.opcode != "all-reduce":
        return "it takes the ranks in another order"
    if not wire.get(collective.fields, Field.GLOBAL_IDS):
        return "it is across replicas"
    if not collective.shape.is_plain or not collective.users:
        return "it has several operands, or an empty one"
    if collective.opcode != "all-gather" and not is_sum(*collective.called):
        return "it reduces by something else than a sum"
    return ""
