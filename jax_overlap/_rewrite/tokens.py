"""Splits among the ranks the work on single tokens that lies between an all-reduce and a matmul.

    f(all_reduce(y)) @ w = all_gather(f(reduce_scatter(y))) @ w

The right form moves as many bytes, but has two matmuls to hide them in. A rank's share of an array
is a run of its tokens, as `[tokens / ranks, ...]`. Whatever else f reads must be the same on all
ranks, which is known only in a program's entry.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost
from jax_overlap._hlo.graph import ANY_ELEMENTWISE, Graph, Node
from jax_overlap._hlo.instruction import NOTES, Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import collectives, copies, ranks
from jax_overlap._rewrite.reductions import Reduction

_LEAST_LINK_NS = 10_000
"""A shorter all-reduce would lose more by a second call's start than it can hide."""
_PASSES = 2
"""To compute an array, XLA at least reads one of its size and writes it."""


def split(
    graph: Graph, shardings: Sequence[Any], group: GroupInfo, is_sum: Callable[[int], bool]
) -> float | None:
    """`graph` is the entry, and `shardings` its parameters'.

    Returns the nanoseconds that a rank saves by working on fewer tokens, or None with no change.
    """
    order, ours = graph.in_order(), ranks.groups_of(group)
    sources = {
        node
        for node in order
        if node.opcode == "all-reduce"
        and not collectives.objection(node, ours, is_sum)
        and _can_scatter(node, group)
    }
    if not sources:
        return None
    tokens = _tokens_of(order, sources, copies.among(order, shardings, ours))
    region = _around_matmuls(tokens)
    shares = _Shares(graph, group, {node: tokens[node] for node in order if node in region})
    computed = [node for node in shares.replace(is_sum) if node.origin()[0] not in sources]
    spared = _PASSES * sum(node.shape.size_bytes for node in computed) * (1 - 1 / group.ranks)
    return spared / cost.rates_of(group).memory_bytes if region else None


def _can_scatter(node: Node, group: GroupInfo) -> bool:
    ours = ranks.groups_of(group)
    return (
        ranks.joined_by(node) == ours
        and Reduction.of(node, ours).axis is None
        and node.operands[0].origin()[0].opcode in ("dot", "add", "convert")
        and math.prod(node.dims[:-1]) % group.ranks == 0
        and node.shape.size_bytes / cost.rates_of(group).link_bytes >= _LEAST_LINK_NS
    )


def _tokens_of(order: Sequence[Node], sources: set[Node], same: set[Node]) -> dict[Node, int]:
    """The nodes that are computed from the `sources` token by token, and their tokens' count."""
    tokens: dict[Node, int] = {}
    for node in order:
        counts = {tokens[operand] for operand in node.operands if operand in tokens}
        if node in sources and not counts:
            tokens[node] = math.prod(node.dims[:-1])
        elif len(counts) == 1 and node in same and _keeps_tokens_apart(node, *counts):
            (tokens[node],) = counts
    return tokens


def _leading(node: Node, tokens: int) -> int:
    """How many of its first dimensions count the tokens, or 0 if none do."""
    sizes = list(itertools.accumulate(node.dims, lambda a, b: a * b))
    return sizes.index(tokens) + 1 if tokens in sizes else 0


def _keeps_tokens_apart(node: Node, tokens: int) -> bool:
    leading, before = _leading(node, tokens), _leading(node.operands[0], tokens)
    if not leading or node.directive or not all(v.shape.is_plain for v in (node, *node.operands)):
        return False
    if node.opcode == "broadcast":
        outer, inner = node.dimensions[:before], node.dimensions[before:]
        return outer == sorted(outer) and outer[-1] < leading <= min(inner, default=leading)
    if node.opcode == "reduce":
        return min(node.dimensions, default=before) >= before
    return node.opcode == "reshape" or node.opcode in ANY_ELEMENTWISE


def _around_matmuls(tokens: dict[Node, int]) -> set[Node]:
    """The connected parts of which a matmul reads something."""
    pending = [node for node in tokens if any(u.opcode == "dot" for _, u, _ in node.uses())]
    region = set(pending)
    while pending:
        node = pending.pop()
        near = {v for v in (*node.operands, *node.users) if v in tokens} - region
        region |= near
        pending += near
    return region


class _Shares:
    """Builds this rank's shares of a region's nodes."""

    def __init__(self, graph: Graph, group: GroupInfo, tokens: dict[Node, int]) -> None:
        self._graph, self._group, self._tokens = graph, group, tokens
        self._built: dict[Node, Node] = {}
        self._starts: dict[int, tuple[Node, Node]] = {}

    def replace(self, is_sum: Callable[[int], bool]) -> list[Node]:
        """What reads the region from outside gets a gather, or a sum of the ranks' own sums.

        Returns the old nodes that those stand for.
        """
        replacements = {}
        for node in self._tokens:
            if node.opcode == "all-reduce":
                source = node
            self._built[node], node.spent = self._build(node), True
            for user in dict.fromkeys(user for user in node.users if user not in self._tokens):
                if self._sums_tokens(user, is_sum):
                    replacements[user], user.spent = self._total(user, source), True
                elif node not in replacements:
                    replacements[node] = self._gathered(node, source)
        self._graph.replace(replacements)
        return list(replacements)

    def _shape(self, node: Node, tokens: int) -> Shape:
        rest = node.dims[_leading(node, tokens) :]
        return Shape(node.dtype, (tokens // self._group.ranks, *rest))

    def _build(self, node: Node) -> Node:
        graph, tokens, first = self._graph, self._tokens[node], node.operands[0]
        shape = self._shape(node, tokens)
        if node.opcode == "all-reduce":
            rows = graph.view(first, View.of((tokens, *shape.dims[1:])))
            kept = node.only("called_computation_ids", *NOTES, *ranks.GROUP_FIELDS)
            return graph.add("reduce-scatter", shape, [rows], dimensions=[0], **kept)
        own = graph.add_like(node, shape, [self._of(v, tokens) for v in node.operands])
        if node.opcode == "broadcast":
            inner = node.dimensions[_leading(first, tokens) :]
            own.proto.dimensions[:] = [0, *(axis + 1 - _leading(node, tokens) for axis in inner)]
        elif node.opcode == "reduce":
            own.proto.dimensions[:] = [a + 1 - _leading(first, tokens) for a in node.dimensions]
        return own

    def _of(self, node: Node, tokens: int) -> Node:
        """The share of an operand, which may lie outside the region."""
        if node in self._built or not node.dims:
            return self._built.get(node, node)
        shape, (start, zero) = self._shape(node, tokens), self._start(tokens)
        rows = self._graph.view(node, View.of((tokens, *shape.dims[1:])))
        operands = [rows, start, *[zero] * len(shape.dims[1:])]
        return self._graph.add("dynamic-slice", shape, operands, dynamic_slice_sizes=shape.dims)

    def _start(self, tokens: int) -> tuple[Node, Node]:
        """The index of this rank's first token, and a zero."""
        if tokens not in self._starts:
            firsts = np.arange(0, tokens, tokens // self._group.ranks)
            own = ranks.own_entry(self._graph, self._group, firsts)
            self._starts[tokens] = own, self._graph.integers(np.array(0))
        return self._starts[tokens]

    def _gathered(self, node: Node, source: Node) -> Node:
        share = self._built[node]
        shape = Shape(node.dtype, (self._tokens[node], *share.dims[1:]))
        kept = source.only(*ranks.GROUP_FIELDS) | node.only("metadata")
        whole = self._graph.add("all-gather", shape, [share], dimensions=[0], **kept)
        return self._graph.view(whole, View.of(node.dims))

    def _sums_tokens(self, node: Node, is_sum: Callable[[int], bool]) -> bool:
        """As for the gradient of a norm's scale. Partial sums in 16 bits would lose accuracy."""
        if node.opcode != "reduce" or node.dtype != "float32" or not is_sum(*node.called):
            return False
        array, initial = node.operands
        from_zero = initial.opcode == "constant" and initial.proto.literal.float32 == bytes(4)
        return from_zero and set(node.dimensions) >= {*range(_leading(array, self._tokens[array]))}

    def _total(self, node: Node, source: Node) -> Node:
        array, initial = node.operands
        leading = _leading(array, self._tokens[array])
        own = self._graph.add_like(node, node.shape, [self._built[array], initial])
        own.proto.dimensions[:] = [0, *(a + 1 - leading for a in node.dimensions if a >= leading)]
        kept = source.only(*ranks.GROUP_FIELDS) | node.only("called_computation_ids", "metadata")
        return self._graph.add("all-reduce", node.shape, [own], **kept)
