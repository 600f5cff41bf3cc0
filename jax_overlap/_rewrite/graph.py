"""One HLO computation as a graph that can be edited. What is not edited keeps its bytes."""

from __future__ import annotations

import dataclasses
import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax_overlap._base import wire
from jax_overlap._base.hlo import Field, Instruction, Shape
from jax_overlap._rewrite.views import View

_INSTRUCTIONS, _ROOT_ID = 2, 6
# An id's upper half is its computation's. Operands may be named by the lower half alone.
_LOCAL_ID = (1 << 32) - 1


@dataclasses.dataclass(eq=False)
class Node(Instruction):
    operands: list[Node]
    users: list[Node] = dataclasses.field(default_factory=list, repr=False)
    """Once for each use."""
    level: int = 0
    """The most matmuls on a path to here: a measure of when the value exists."""

    @property
    def dtype(self) -> str:
        return self.shape.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape.dims

    def as_view(self) -> View | None:
        """Of its operand, if this is a reshape or a transpose."""
        if self.opcode not in ("reshape", "transpose") or not self.shape.is_plain:
            return None
        base = View.of(self.operands[0].dims)
        if self.opcode == "reshape":
            return base.reshape(*self.dims)
        return base.transpose(self.integers(Field.DIMENSIONS))

    def uses(self, view: View | None = None) -> Iterator[tuple[Node, Node, View]]:
        """Each view of this array that something else reads, that reader, and the view.

        With `view`, which gives this array, they are views of its base.
        """
        view = view or View.of(self.dims)
        for user in dict.fromkeys(self.users):
            if longer := view.then(user.as_view()):
                yield from user.uses(longer)
            else:
                yield self, user, view

    def origin(self) -> tuple[Node, View]:
        """The array that this one is a view of."""
        node, view = self, View.of(self.dims)
        while (own := node.as_view()) and (longer := own.then(view)):
            node, view = node.operands[0], longer
        return node, view


class Graph:
    def __init__(self, fields: wire.Fields, names: Iterator[str]) -> None:
        self._fields, self._names = fields, names
        by_id: dict[int, Node] = {}
        self.nodes: list[Node] = []
        for value in (value for number, value in fields if number == _INSTRUCTIONS):
            own = wire.parse(value)
            operands = [
                by_id[i & _LOCAL_ID] for i in wire.unpack(wire.get(own, Field.OPERANDS, b""))
            ]
            node = self._enter(Node(own, operands))
            by_id[wire.get(own, Field.ID) & _LOCAL_ID] = node
        self._last_id = max(wire.get(node.fields, Field.ID) for node in self.nodes)
        # The root's user stands for the caller, so that every live node has one.
        root = by_id[wire.get(fields, _ROOT_ID) & _LOCAL_ID]
        self.caller = Node([(Field.OPCODE, b"caller"), *root.only(Field.SHAPE)], [root])
        root.users.append(self.caller)
        self.is_ordered = any(wire.get(node.fields, Field.CONTROLS) for node in self.nodes)
        """Some nodes wait for others that they do not read."""

    def _enter(self, node: Node) -> Node:
        multiplies = node.opcode in ("dot", "convolution", "custom-call", "while")
        node.level = max((operand.level for operand in node.operands), default=0) + multiplies
        for operand in node.operands:
            operand.users.append(node)
        self.nodes.append(node)
        return node

    def add(
        self,
        opcode: str,
        shape: Shape,
        operands: Sequence[Node] = (),
        fields: Iterable[tuple[int, object]] = (),
    ) -> Node:
        self._last_id += 1
        own: wire.Fields = [(Field.NAME, next(self._names).encode()), (Field.ID, self._last_id)]
        own += [(Field.OPCODE, opcode.encode()), (Field.SHAPE, shape.serialize()), *fields]
        return self._enter(Node(own, list(operands)))

    def view(self, node: Node, view: View) -> Node:
        """Looks through the views that `node` is made by, so that no two transposes cancel."""
        base, earlier = node.origin()
        if joined := earlier.then(view):
            node, view = base, joined
        if view.moves_data:
            shape, order = view.steps()
            moved = Shape(node.dtype, tuple(shape[axis] for axis in order))
            dimensions = [(Field.DIMENSIONS, wire.pack(order))]
            node = self.add("transpose", moved, [self._reshape(node, shape)], dimensions)
        return self._reshape(node, view.shape)

    def _reshape(self, node: Node, dims: tuple[int, ...]) -> Node:
        assert math.prod(dims) == math.prod(node.dims)
        return node if node.dims == dims else self.add("reshape", Shape(node.dtype, dims), [node])

    def cast(self, node: Node, dtype: str) -> Node:
        return node if node.dtype == dtype else self.add("convert", Shape(dtype, node.dims), [node])

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        """Also drops what only the old nodes needed: XLA keeps some unused collectives."""
        for old, new in replacements.items():
            assert old.shape == new.shape
            for user in old.users:
                user.operands = [new if operand is old else operand for operand in user.operands]
            new.users += old.users
            old.users = []
        self.drop(replacements)

    def drop(self, unused: Iterable[Node]) -> None:
        pending, dropped = list(unused), set()
        while pending:
            node = pending.pop()
            # Whatever else there is may have an effect, and XLA knows which.
            if not node.users and node not in dropped and node.opcode in _PURE:
                dropped.add(node)
                for operand in node.operands:
                    operand.users.remove(node)
                pending += node.operands
        self.nodes = [node for node in self.nodes if node not in dropped]

    def serialize(self) -> wire.Fields:
        """Raises `graphlib.CycleError` if an edit made a node depend on itself."""
        order = graphlib.TopologicalSorter({node: node.operands for node in self.nodes})
        ids = {node: wire.get(node.fields, Field.ID) for node in self.nodes}
        fields = [(n, v) for n, v in self._fields if n not in (_INSTRUCTIONS, _ROOT_ID)]
        for node in order.static_order():
            own = node.without(Field.OPERANDS)
            own.append((Field.OPERANDS, wire.pack([ids[operand] for operand in node.operands])))
            fields.append((_INSTRUCTIONS, wire.serialize(own)))
        return [*fields, (_ROOT_ID, ids[self.caller.operands[0]])]


ELEMENTWISE = {"add", "subtract", "multiply", "divide", "negate", "maximum", "minimum", "convert"}
"""Some of those that have no attributes."""
_PURE = {*ELEMENTWISE, "reshape", "transpose", "broadcast", "slice", "dynamic-slice", "concatenate"}
_PURE |= {"dot", "get-tuple-element", "opt-barrier"}
_PURE |= {"all-gather", "all-reduce", "reduce-scatter", "all-to-all"}


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """They include `nodes`."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().users) - found
        found |= fresh
        pending += fresh
    return found
