"""A low estimate of a program's temporary memory, before XLA has fused or scheduled it."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._rewrite import ranks

_WRITTEN = ("dot", *ranks.OPCODES)
"""XLA may fuse any other value away."""


def least_bytes(entry: Graph, others: Iterable[Graph]) -> int:
    """Those of the entry, with the stacks that its loops fill, and of the largest other graph."""
    carried = (
        o for loop in entry.nodes if loop.opcode == "while" for o in loop.operands[0].operands
    )
    stacks = sum(o.shape.size_bytes for o in carried if o.opcode in ("broadcast", "custom-call"))
    return _peak(entry) + stacks + max(map(_peak, others), default=0)


def _peak(graph: Graph) -> int:
    """A value lives from its matmul's level to that of its last reader."""
    last: dict[Node, int] = {}
    live: collections.Counter[int] = collections.Counter()
    for node in reversed(graph.in_order()):
        reads = (
            user.level if user.level > node.level or user.opcode in _WRITTEN else last[user]
            for user in node.users
            if user is not graph.caller
        )
        last[node] = end = max(reads, default=node.level)
        if node.opcode in _WRITTEN:
            # A weight's gather waits until it is needed.
            start = node.level + (node.opcode != "dot") if node.level else end
            live.update(dict.fromkeys(range(start, end + 1), _kept_bytes(node)))
    return max(live.values(), default=0)


def _kept_bytes(node: Node) -> int:
    """XLA has yet to make a reduce-scatter of an all-reduce that is only sliced."""
    readers = [user for _, user, _ in node.uses()]
    sliced = node.opcode == "all-reduce" and {u.opcode for u in readers} == {"dynamic-slice"}
    return (readers[0] if sliced else node).shape.size_bytes
