"""Our calls in a graph: adding one, and changing one that the pass or the program has placed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax_overlap._base.compat import jax_lowering
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice
from jax_overlap._engines.epilogue import Activation, Derivative, Sequel
from jax_overlap._engines.peer import GAIN, CustomCall
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.registry import FUSED
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import Shape, ffi_call, with_attributes
from jax_overlap._rewrite import report


def add(
    graph: Graph,
    custom: CustomCall,
    operands: Sequence[Node],
    shapes: Sequence[Shape],
    notes: Mapping[str, str],
    gain_ns: float,
    named: Node,
) -> tuple[Node, list[Node]]:
    """Returns the call, and its results of these `shapes`."""
    every = *shapes, *(Shape(r.dtype.name, r.shape) for r in custom.scratch)
    call = graph.add(
        "custom-call",
        # JAX 0.11 cannot fuse a weight's slice into a call with a 1-tuple.
        Shape("tuple", (), every) if len(every) > 1 else every[0],
        operands,
        constrain_layout=True,
        operand_shapes_with_layout=[operand.shape.to_proto() for operand in operands],
        **ffi_call(custom.target, jax_lowering.attributes_text(custom.attributes).encode()),
        **with_attributes({**notes, **custom.notes, GAIN: str(round(gain_ns))}),
        **named.only("metadata"),
    )
    if len(every) == 1:
        return call, [call]
    return call, [
        graph.add("get-tuple-element", shape, [call], tuple_index=index)
        for index, shape in enumerate(shapes)
    ]


def credit(nodes: Iterable[Node], gain_ns: float) -> None:
    """Shares a gain out among those that are our calls."""
    notes = (entry for node in nodes for entry in node.proto.frontend_attributes.map)
    gains = [entry for entry in notes if entry.key == GAIN]
    for entry in gains:
        entry.value = str(int(entry.value) + round(gain_ns / len(gains)))


def shielded(graph: Graph, result: Node) -> Node:
    """Behind a barrier. See PeerEngine.run."""
    return graph.add("opt-barrier", result.shape, [result])


def maker_of(array: Node) -> tuple[Node, Node] | None:
    """The fused call whose result it is a copy of, if there is one, and that result."""
    while (array := array.original()).opcode == "opt-barrier":
        (array,) = array.operands
    ours = array.opcode == "get-tuple-element" and array.operands[0].target in FUSED.targets
    return (array.operands[0], array) if ours else None


def follows_epilogue(array: Node) -> bool:
    """Whether a call of ours has applied an activation to it, or a derivative."""
    if not (made := maker_of(array)):
        return False
    steps = Problem.from_attributes(report.attributes_in(made[0].config.decode())).epilogue
    return any(
        isinstance(step, Activation | Derivative) or (isinstance(step, Sequel) and step.steps)
        for step in steps
    )


@dataclasses.dataclass(frozen=True)
class Placed:
    """A dense call of the fused engine."""

    node: Node
    group: GroupInfo
    problem: Problem

    @classmethod
    def all_in(cls, graph: Graph, groups: Sequence[GroupInfo]) -> Iterator[Placed]:
        return cls.among(graph.nodes, groups)

    @classmethod
    def among(cls, nodes: Iterable[Node], groups: Sequence[GroupInfo]) -> Iterator[Placed]:
        by_key = {group.key: group for group in groups}
        for node in [node for node in nodes if node.target in FUSED.targets]:
            stated = report.attributes_in(node.config.decode())
            problem, group = Problem.from_attributes(stated), by_key.get(stated["group"])
            if group and not (problem.kind.grouped or stated["traced"] or node.directive):
                yield from [cls(node, group, problem)] * _is_unpacked(node)

    def operands(self) -> dict[str, list[Node]]:
        return self.problem.named(self.node.operands[1:])

    def shapes(self) -> list[Shape]:
        """Of its results."""
        return Shape.leaves(self.node.proto.shape)

    def results(self, index: int) -> list[Node]:
        """The nodes that stand for one of them."""
        if self.node.dtype != "tuple":
            return [self.node] * (index == 0)
        return [user for user in self.node.users if user.proto.tuple_index == index]

    def overwrite(self, result: int, name: str, index: int) -> None:
        """Says that a result takes the memory of one of the operands of this name."""
        place = self.problem.named(range(1, len(self.node.operands)))[name][index]
        self.node.proto.output_operand_aliasing.add(
            output_shape_index=[result], operand_index=place
        )

    def changed(
        self,
        graph: Graph,
        problem: Problem,
        operands: Mapping[str, Sequence[Node]],
        shapes: Sequence[Shape],
        gain_ns: float,
        inserted: int | None = None,
    ) -> tuple[Placed, list[Node]]:
        """A new call and its results. Those replace the old ones that have their shapes.

        `inserted` is the place of a result that the old call lacks, unless that is the last.
        """
        new, results = self.successor(graph, problem, operands, shapes, gain_ns)
        same = [result for place, result in enumerate(results) if place != inserted]
        pairs = ((node, result) for i, result in enumerate(same) for node in self.results(i))
        graph.replace({node: result for node, result in pairs if node.shape == result.shape})
        return new, results

    def successor(
        self,
        graph: Graph,
        problem: Problem,
        operands: Mapping[str, Sequence[Node]],
        shapes: Sequence[Shape],
        gain_ns: float,
    ) -> tuple[Placed, list[Node]]:
        """A new call and its results. The old one goes once nothing reads it."""
        old = self.node
        knobs = dict(choice.choose(FUSED.name, problem, self.group).knobs)
        custom = FUSED.describe(self.group, problem, knobs)._replace(target=old.target)
        flat = [old.operands[0], *problem.flat({**self.operands(), **operands})]
        gain_ns += int(old.attributes.get(GAIN, 0))
        call, results = add(graph, custom, flat, shapes, old.attributes, gain_ns, old)
        old.spent = True
        return Placed(call, self.group, problem), results


def _is_unpacked(call: Node) -> bool:
    """Whether its results are read one by one, so that each can be replaced."""
    return call.dtype != "tuple" or {user.opcode for user in call.users} == {"get-tuple-element"}
