"""Shows the other rules the matmuls of one token, which XLA has spelled as sums of products.

Those that no call takes get XLA's spelling back, so that it compiles them as it would have.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import NOTES
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import formulas

Spellings = Mapping[Node, Sequence[Node]]
"""For each `dot`, the nodes that it replaced: a broadcast, a product, and so on to the result."""


def as_dots(graph: Graph, is_sum: Callable[[int], bool]) -> Spellings:
    spellings = {}
    for node in [node for node in graph.nodes if node.opcode == "reduce"]:
        if spelled := _spelled_around(node, is_sum):
            spread, product, _, total, result = spelled
            (weight,) = (operand for operand in product.operands if operand is not spread)
            summed = sorted(total.dimensions)
            numbers = {
                "lhs_contracting_dimensions": range(len(summed)),
                "rhs_contracting_dimensions": summed,
            }
            x = graph.view(spread.operands[0], View.of([spread.dims[d] for d in summed]))
            dot = graph.add(
                "dot",
                result.shape,
                [x, weight],
                dot_dimension_numbers=numbers,
                **total.only(*NOTES),
            )
            graph.replace({result: dot})
            spellings[dot] = spelled
    if spellings:
        graph.find_levels()
    return spellings


def spell_out(graph: Graph, spellings: Spellings) -> None:
    for dot, (spread, product, wide, total, result) in spellings.items():
        if dot in graph.nodes:
            x, weight = dot.operands
            x = graph.view(x, View.of([spread.dims[d] for d in spread.dimensions]))
            node = graph.add_like(spread, spread.shape, [x])
            node = graph.add_like(product, product.shape, [node, weight])
            node = graph.add_like(wide, wide.shape, [node])
            node = graph.add_like(total, total.shape, [node, total.operands[1]])
            graph.replace({dot: graph.add_like(result, result.shape, [node])})


def _spelled_around(total: Node, is_sum: Callable[[int], bool]) -> list[Node]:
    wide, initial, *_ = total.operands
    if total.dtype != "float32" or wide.opcode != "convert" or initial.opcode != "constant":
        return []
    (product,), results = wide.operands, total.users
    spreads = [operand for operand in product.operands if operand.opcode == "broadcast"]
    if product.opcode != "multiply" or len(spreads) != 1 or len(results) != 1:
        return []
    (spread,), (result,) = spreads, results
    spelled = [spread, product, wide, total, result]
    fits = (
        result.opcode == "convert"
        and result.dtype == product.dtype in ("bfloat16", "float16")
        and len(product.users) == len(wide.users) == 1
        and 0 < len(spread.dimensions) < len(spread.dims)
        and spread.dimensions == sorted(spread.dimensions)
        # A slice of a scan's stack keeps a dimension of 1, which XLA sums over too.
        and all(spread.dims[d] == 1 for d in {*spread.dimensions} ^ {*total.dimensions})
        and {*spread.dimensions} <= {*total.dimensions}
        and formulas.constant_in(initial) == 0
        and all(node.shape.is_plain and not node.directive for node in spelled)
    )
    return spelled if fits and is_sum(*total.called) else []
