"""Finds the collectives over a group's axes in one computation, and hands each to its rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from jax_overlap._base.axes import Groups
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost, registry
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._rewrite import (
    calls,
    exchanges,
    gathers,
    guests,
    placed,
    ranks,
    reductions,
    report,
)
from jax_overlap._rewrite.cover import Cover
from jax_overlap._rewrite.footprint import Footprint
from jax_overlap._rewrite.sequels import Finder

_NO_ENGINE = "no engine makes such an exchange"
_FETCHED_AHEAD = "this axis gathers only weights, which XLA fetches behind other matmuls"
_FEWEST_WEIGHTS = 3
"""A layer of tensor parallelism may start with two gathers: of its input, and of its gradient."""


def rewrite(
    graph: Graph, group: GroupInfo, is_sum: Callable[[int], bool], ban: str, footprint: Footprint
) -> float:
    """Returns how long XLA would wait for those that we could take, in nanoseconds.

    `is_sum` judges a computation by its id; `ban` is a reason for all.
    """
    ours = ranks.groups_of(group)
    every = [node for node in graph.nodes if node.opcode in ranks.OPCODES]
    found = [node for node in every if ranks.crosses(ranks.joined_by(node), ours)]
    if refusal := registry.why_none_serves(group):
        ban = refusal
    elif found and graph.is_ordered:
        ban = "its computation has control dependencies or scheduling groups"
    elif calls.must_gain(group) and _gathers_only_weights(found):
        ban = ban or _FETCHED_AHEAD
    left = {node: why for node in found if (why := ban or objection(node, ours, is_sum))}
    open_ = [node for node in found if node not in left]
    passed, exposed_ns = _replace(graph, open_, group, is_sum, footprint) if open_ else ({}, 0.0)
    for node, reason in (left | passed).items():
        report.note_reason(node, reason)
    return exposed_ns


def _gathers_only_weights(collectives: list[Node]) -> bool:
    """As under FSDP, where a call in the place of the first gather delays the others."""
    sources = {node.operands[0].origin()[0] for node in collectives if node.opcode == "all-gather"}
    matrices = [source for source in sources if source.shape.is_matrix]
    return len(matrices) >= _FEWEST_WEIGHTS and not any(source.level for source in matrices)


def _replace(
    graph: Graph,
    open_: list[Node],
    group: GroupInfo,
    is_sum: Callable[[int], bool],
    footprint: Footprint,
) -> tuple[dict[Node, str], float]:
    """Returns those that are left, each with the reason, and what all would have cost."""
    open_ = open_ + exchanges.rewrite(graph, open_, group)

    def live(*opcodes: str) -> list[Node]:
        return [node for node in open_ if node.opcode in opcodes and node.users]

    left = dict.fromkeys(live("all-to-all"), _NO_ENGINE)
    sums = reductions.sums_in(graph, live("all-reduce", "reduce-scatter"), group)
    merged = reductions.as_merged(sums) | gathers.as_merged(live("all-gather"))
    cover = Cover(graph, cost.rates_of(group), merged)

    def stakes_of(collectives: Iterable[Node]) -> calls.Stakes:
        nodes = list(collectives)
        side_work = [dot for node in nodes for dot in cover.side_work(node)]
        hosting = functools.partial(guests.foreseen_gain_ns, side_work, group)
        return calls.Stakes(sum(map(cover.cost_ns, nodes)), footprint, hosting)

    sequels, known = Finder(graph, group, is_sum), graph.last_id
    passed = reductions.rewrite(sums, sequels, stakes_of)
    left |= gathers.rewrite(graph, live("all-gather"), group, stakes_of)
    stock = {node: cover.cost_ns(node) for node in open_}
    stayed = [node for node in open_ if node.users]
    if len(stayed) == len(open_):
        return left | passed, sum(stock.values())
    # Our calls change the others' stakes: they use the link, and may apply an activation.
    cover.deal_again()
    again = [added for added in sums if added[0].collective in passed]
    left |= reductions.rewrite(again, sequels, stakes_of)
    left |= gathers.rewrite(graph, live("all-gather"), group, stakes_of)
    placed.credit(graph.added_since(known), sum(stock[n] - cover.cost_ns(n) for n in stayed))
    return left, sum(stock.values())


def objection(collective: Node, ours: Groups, is_sum: Callable[[int], bool]) -> str:
    joined = ranks.joined_by(collective)
    splits = collective.opcode == "all-to-all" and collective.dimensions
    if collective.opcode not in ("all-gather", "all-reduce", "reduce-scatter") and not splits:
        return _NO_ENGINE
    if sorted(map(sorted, joined)) != sorted(map(sorted, ours)):
        return "its groups are not those of the axis"
    if joined != ours and collective.opcode != "all-reduce":
        return "it takes the ranks in another order"
    if collective.directive:
        return f"it has the attribute {collective.directive}, which only XLA can follow"
    if not ranks.joins_partitions(collective):
        return "it is across replicas"
    if not collective.shape.is_plain or not collective.users:
        return "it has several operands, or an empty one"
    if collective.called and not is_sum(*collective.called):
        return "it reduces by something else than a sum"
    return ""
