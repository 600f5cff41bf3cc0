"""Keeps XLA from copying a whole stack of weights, where a scan runs over an inner dimension.

MaxText stores its layers so by default. The loop takes the stack's transpose, which costs nothing
as long as XLA chooses the stack's layout. A call of ours fixes that of its operands, and XLA would
pass it on from the layer's slice to the stack.
"""

from __future__ import annotations

import numpy as np

from jax_overlap._engines import registry
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.module import Module

_CONSTRAINT = {
    "custom_call_target": "LayoutConstraint",
    "custom_call_api_version": 1,
    "constrain_layout": True,
}


class Loops:
    """The program's loops as they were before the pass."""

    def __init__(self, module: Module) -> None:
        holders = {holder for holder, _ in module.find("while")}
        self._by_body = {
            node.called[0]: (holder, node)
            for holder in holders
            for node in module.graph(holder).nodes
            if node.opcode == "while"
        }

    def order_of(self, computation: int, node: Node) -> list[int] | None:
        """The dimensions of the transpose that made `node`, here or before its loop."""
        if node.opcode == "transpose":
            return node.dimensions
        if node.opcode != "get-tuple-element":
            return None
        (source,), index = node.operands, node.proto.tuple_index
        if source.opcode == "parameter" and computation in self._by_body:
            computation, source = self._by_body[computation]
        if source.opcode != "while" or source.operands[0].opcode != "tuple":
            return None
        return self.order_of(computation, source.operands[0].operands[index])


def mark_slices(graph: Graph, computation: int, loops: Loops) -> None:
    for node in graph.nodes:
        if node.opcode == "dynamic-slice" and (stack := node.operands[0]).shape.is_plain:
            order = stack.opcode != "transpose" and loops.order_of(computation, stack)
            if order and order[0] and order[1:] == sorted(order[1:]):
                node.stack_order = order


def keep_layouts(graph: Graph) -> None:
    if not any(node.target in registry.FFI_TARGETS for node in graph.nodes):
        return
    held: dict[Node, Node] = {}
    for node in [node for node in graph.nodes if node.stack_order]:
        if (stack := node.operands[0]) not in held:
            own = held[stack] = graph.add("custom-call", stack.shape, [stack], **_CONSTRAINT)
            own.proto.shape.layout.minor_to_major[:] = np.argsort(node.stack_order)[::-1].tolist()
            own.proto.operand_shapes_with_layout.append(own.proto.shape)
        graph.replace_in(node, stack, held[stack])
