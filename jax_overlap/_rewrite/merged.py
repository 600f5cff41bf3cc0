"""Takes apart a matmul that XLA made of several with one operand in common.

Each of its slices may be reduced on its own, as a weight's and its LoRA adapter's products are.
And XLA's own matmul reads the joined weights where they lie, which a call of ours can only do if it
takes them one by one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from jax_overlap._base.limits import MOST_PARTS
from jax_overlap._engines import cost
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import NOTES, Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import durations

_JOINING_EFFICIENCY = 0.55
"""At 512 tokens on an H200, XLA found the copy faster. So it is at most this, over cuBLAS's."""


def split_before(graph: Graph, collectives: Iterable[Node]) -> None:
    """Splits the merged matmuls whose slices `collectives` sum."""
    pending, seen = [operand for node in collectives for operand in node.operands][::-1], set()
    while pending:
        if (node := pending.pop().origin()[0]) in seen or node not in graph.nodes:
            continue
        seen.add(node)
        if node.opcode in ("add", "convert"):
            pending += node.operands
        elif node.opcode == "slice" and (dot := node.operands[0].origin()[0]).opcode == "dot":
            split(graph, dot)


def split_after(graph: Graph, gathers: Iterable[Node], rates: cost.Rates) -> float:
    """Splits the merged matmuls that read `gathers`, where one call can take all the pieces.

    Returns the time that XLA would have spent on joining their weights.
    """
    spared = 0.0
    for dot in dict.fromkeys(user for gather in gathers for _, user, _ in gather.uses()):
        if dot.opcode == "dot":
            joining = _joining_ns(dot, rates)
            spared += joining if split(graph, dot, MOST_PARTS) else 0
    return spared


def _joining_ns(dot: Node, rates: cost.Rates) -> float:
    """XLA copies the weights into one, or reads them in place with a slower matmul."""
    origins = (operand.origin()[0] for operand in dot.operands)
    joined = sum(node.shape.size_bytes for node in origins if node.opcode == "concatenate")
    in_place = cost.kernel_ns(durations.dot_flops(dot) / _JOINING_EFFICIENCY, 0, rates)
    return min(2 * joined / rates.memory_bytes, max(in_place - durations.of_dot(dot, rates), 0))


def split(graph: Graph, dot: Node, most: float = math.inf) -> list[Node]:
    """Returns the matmuls that replace it, if there are at most `most`."""
    if any(
        len(node.dims) not in (1, 2) or not node.shape.is_plain for node in (dot, *dot.operands)
    ):
        return []
    for side, operand in enumerate(dot.operands):
        contracted = dot.contracted[side]
        if len(contracted) != 1 or dot.is_batched:
            return []
        if len(operand.dims) == 1:
            continue
        free = 1 - contracted[0]
        pieces = _pieces(operand, free)
        spans = {user: _span(user, view, side, dot.dims[-side]) for _, user, view in dot.uses()}
        if set(spans.values()) <= set(pieces) and len(pieces) <= most:
            replacements: dict[Node, Node] = {}
            products = []
            for span, piece in pieces.items():
                if users := [user for user in spans if spans[user] == span]:
                    product = _product(graph, dot, side, piece, free)
                    products.append(product)
                    replacements |= {u: graph.view(product, View.of(u.dims)) for u in users}
            graph.replace(replacements)
            return products
    return []


def _pieces(operand: Node, free: int) -> dict[tuple[int, int], Node]:
    """What `operand` joins along its free dimension, by where each starts and ends."""
    joined, view = operand.origin()
    if joined.opcode != "concatenate" or view.moves_data:
        return {}
    (axis,) = joined.dimensions
    if axis != -free % len(joined.dims) or joined.dims[axis] != operand.dims[free]:
        return {}
    ends = itertools.accumulate((piece.dims[axis] for piece in joined.operands), initial=0)
    return dict(zip(itertools.pairwise(ends), joined.operands, strict=True))


def _span(user: Node, view: View, side: int, size: int) -> tuple[int, int] | None:
    """The rows (side 0) or columns (side 1) of the product that `user` slices out, if only that."""
    if user.opcode != "slice" or view.moves_data or view.shape[-side] != size:
        return None
    bounds = user.proto.slice_dimensions
    spans = [(each.start, each.limit) for each in bounds]
    own, whole = spans.pop(-side), [(0, length) for length in view.shape]
    del whole[-side]
    return own if spans == whole and all(each.stride == 1 for each in bounds) else None


def _product(graph: Graph, dot: Node, side: int, piece: Node, free: int) -> Node:
    operands, dims = list(dot.operands), list(dot.dims)
    matrix = list(operands[side].dims)
    dims[-side] = matrix[free] = piece.dims[-free]
    operands[side] = graph.view(piece, View.of(matrix))
    kept = dot.only("dot_dimension_numbers", "precision_config", *NOTES)
    return graph.add("dot", Shape(dot.dtype, tuple(dims)), operands, **kept)
