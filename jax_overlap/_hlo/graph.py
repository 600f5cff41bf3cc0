"""One HLO computation as a graph that can be edited."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import graphlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_overlap._hlo.instruction import LOCAL_ID, Instruction, Shape
from jax_overlap._hlo.schema import InstructionProto
from jax_overlap._hlo.views import View

EMPTY = "AllocateBuffer"
"""The custom call that gives memory with anything in it."""


@dataclasses.dataclass(eq=False)
class Node(Instruction):
    operands: list[Node]
    users: list[Node] = dataclasses.field(default_factory=list, repr=False)
    """Once for each use."""
    level: int = 0
    """The most matmuls on a path to here: a measure of when the value exists."""
    controls: Sequence[Node] = ()
    """Those that it waits for, and does not read."""
    on_devices: np.ndarray | None = None
    """What `ranks.values_of` has found."""
    stack_order: Sequence[int] = ()
    """In a slice of a transposed stack, which is not contiguous: that transpose's dimensions."""
    spent: bool = False
    """Another does its work, so it goes once it has no users, whatever it is."""

    @property
    def dtype(self) -> str:
        return self.shape.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape.dims

    @property
    def directive(self) -> str:
        """A frontend attribute, if any, that tells XLA how to run this very instruction.

        One that is meant for loops lies on every instruction of its scope, as in MaxText's step.
        """
        return min((n for n in self.attributes if n[:1] == "_" and "_loop_" not in n), default="")

    @property
    def multiplies(self) -> bool:
        """Or may do so."""
        return (
            self.opcode in ("dot", "convolution", "custom-call", "while") and self.target != EMPTY
        )

    def find_level(self) -> None:
        self.level = max((operand.level for operand in self.operands), default=0) + self.multiplies

    def as_view(self) -> View | None:
        """Of its operand, if this is a reshape or a transpose."""
        if self.opcode not in ("reshape", "transpose") or not self.shape.is_plain:
            return None
        base = View.of(self.operands[0].dims)
        if self.opcode == "reshape":
            return base.reshape(*self.dims)
        return base.transpose(self.dimensions)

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

    @property
    def copies_operand(self) -> bool:
        """Whether it has its operand's elements, in their order and dtype."""
        if self.opcode != "reduce-precision":
            return self.opcode == "reshape" and self.shape.is_plain
        bits = self.proto.exponent_bits, self.proto.mantissa_bits
        return bits == _FLOAT_BITS.get(self.dtype)  # jax.checkpoint puts these on what it saves.

    def original(self) -> Node:
        """The first of the nodes that it is a copy of."""
        return self.operands[0].original() if self.copies_operand else self

    def readers(self) -> Iterator[Node]:
        """The users of it and of its copies, other than those."""
        for user in self.users:
            yield from user.readers() if user.copies_operand else [user]


class Graph:
    def __init__(self, computation: Any, names: Iterator[str]) -> None:
        self._computation, self._names = computation, names
        self._before: dict[Node, tuple[list[Node], list[Node], bool]] | None = None
        by_id: dict[int, Node] = {}
        self.nodes: dict[Node, None] = {}
        """In the order in which they were added."""
        for proto in computation.instructions:
            node = Node(proto, [by_id[i & LOCAL_ID] for i in proto.operand_ids])
            node.controls = [by_id[i & LOCAL_ID] for i in proto.control_predecessor_ids]
            by_id[proto.id & LOCAL_ID] = self._enter(node)
        self.last_id = max(node.identity for node in self.nodes)
        # The root's user stands for the caller, so that every live node has one.
        root = by_id[computation.root_id & LOCAL_ID]
        self.caller = Node(InstructionProto(opcode="caller"), [root])
        self.caller.shape = root.shape
        root.users.append(self.caller)

    @property
    def is_ordered(self) -> bool:
        """Whether the program says when some nodes run. Merging others could contradict that."""
        return any(
            node.controls
            or node.target == "control_dep"
            or "_scheduling_group_id" in node.attributes
            for node in self.nodes
        )

    def added_since(self, identity: int) -> list[Node]:
        """Those that remain, of the nodes that were added after `last_id` was `identity`."""
        newest_first = reversed(self.nodes)
        return list(itertools.takewhile(lambda n: n.identity > identity, newest_first))

    def in_order(self) -> list[Node]:
        """Raises `graphlib.CycleError` if an edit made a node depend on itself."""
        before = {node: [*node.operands, *node.controls] for node in self.nodes}
        return list(graphlib.TopologicalSorter(before).static_order())

    def in_sequence(self, ids: Sequence[int]) -> list[Node]:
        by_id = {node.identity & LOCAL_ID: node for node in self.nodes}
        return [by_id[identity & LOCAL_ID] for identity in ids]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Undoes the block's edits if it raises."""
        self._before = {}
        try:
            yield
        except Exception:
            for node, (operands, users, present) in self._before.items():
                node.operands, node.users = operands, users
                if present:
                    self.nodes[node] = None
                else:
                    self.nodes.pop(node, None)
            raise
        finally:
            self._before = None

    def _will_change(self, *nodes: Node) -> None:
        for node in nodes:
            if self._before is not None and node not in self._before:
                self._before[node] = list(node.operands), list(node.users), node in self.nodes

    def _enter(self, node: Node) -> Node:
        self._will_change(node, *node.operands)
        node.find_level()
        for operand in node.operands:
            operand.users.append(node)
        self.nodes[node] = None
        return node

    def add(self, opcode: str, shape: Shape, operands: Sequence[Node] = (), **fields: Any) -> Node:
        self.last_id += 1
        fields |= {"name": next(self._names), "id": self.last_id, "shape": shape.to_proto()}
        return self._enter(Node(InstructionProto(opcode=opcode, **fields), list(operands)))

    def add_like(self, model: Node, shape: Shape, operands: Sequence[Node]) -> Node:
        """With all of `model`'s attributes, known to us or not."""
        node = self.add(model.opcode, shape, operands)
        own = node.proto
        node.proto = copy.deepcopy(model.proto)
        for name in ("shape", "sharding"):
            node.proto.ClearField(name)
        node.proto.MergeFrom(own)
        return node

    def integers(self, values: np.ndarray) -> Node:
        shape = Shape("int32", values.shape)
        literal = {"shape": shape.to_proto(), "s32s": values.ravel().tolist()}
        return self.add("constant", shape, literal=literal)

    def view(self, node: Node, view: View) -> Node:
        """Looks through the views that `node` is made by, so that no two transposes cancel."""
        base, earlier = node.origin()
        if joined := earlier.then(view):
            node, view = base, joined
        if view.moves_data:
            shape, order = view.steps()
            moved = Shape(node.dtype, tuple(shape[axis] for axis in order))
            node = self.add("transpose", moved, [self._reshape(node, shape)], dimensions=order)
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
            self._will_change(old, new, *old.users)
            for user in old.users:
                user.operands[user.operands.index(old)] = new
            new.users += old.users
            old.users = []
        self.drop(replacements)

    def replace_in(self, user: Node, old: Node, new: Node) -> None:
        """Only for this user."""
        assert old.shape == new.shape
        self._will_change(old, new, user)
        while old in user.operands:
            user.operands[user.operands.index(old)] = new
            old.users.remove(user)
            new.users.append(user)
        self.drop([old])

    def find_levels(self) -> None:
        """An edit leaves those of the later nodes as they were."""
        for node in self.in_order():
            node.find_level()

    def drop(self, unused: Iterable[Node]) -> None:
        pending = list(unused)
        while pending:
            node = pending.pop()
            # Whatever else there is may have an effect, and XLA knows which.
            if not node.users and node in self.nodes and (node.spent or node.opcode in _PURE):
                self._will_change(node, *node.operands)
                del self.nodes[node]
                for operand in node.operands:
                    operand.users.remove(node)
                pending += node.operands

    def store(self) -> None:
        """Writes the graph back into its computation. It must not be edited afterwards."""
        order = self.in_order()
        for node in order:
            node.proto.operand_ids[:] = [operand.identity for operand in node.operands]
        self._computation.ClearField("instructions")
        self._computation.instructions.extend(node.proto for node in order)
        self._computation.root_id = self.caller.operands[0].identity


ELEMENTWISE = {"add", "subtract", "multiply", "divide", "negate", "maximum", "minimum", "convert"}
"""Some of those that have no attributes."""
ANY_ELEMENTWISE = {*ELEMENTWISE, "exponential", "exponential-minus-one", "log", "log-plus-one"}
ANY_ELEMENTWISE |= {"tanh", "logistic", "erf", "abs", "sign", "sqrt", "rsqrt", "power", "clamp"}
ANY_ELEMENTWISE |= {"compare", "select", "and", "or", "not", "fma", "reduce-precision"}
_PURE = {*ANY_ELEMENTWISE, "reshape", "transpose", "broadcast", "slice", "dynamic-slice"}
_PURE |= {"concatenate", "pad", "dynamic-update-slice", "dot", "get-tuple-element", "opt-barrier"}
_PURE |= {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "reduce"}
COMPARISONS = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal}
COMPARISONS |= {"GT": np.greater, "GE": np.greater_equal}
_FLOAT_BITS = {"bfloat16": (8, 7), "float16": (5, 10), "float32": (8, 23)}


class Lineage:
    """Which of some `sources` each node is computed from. A search for each would be quadratic."""

    def __init__(self, graph: Graph, sources: Sequence[Node]) -> None:
        self._own = {source: 1 << index for index, source in enumerate(sources)}
        self._bits = dict(self._own)
        for node in graph.in_order() if sources else ():
            for operand in node.operands:
                self._bits[node] = self._bits.get(node, 0) | self._bits.get(operand, 0)

    def depends(self, node: Node, sources: Iterable[Node]) -> bool:
        return any(self._bits.get(node, 0) & self._own[source] for source in sources)

    def include(self, added: Iterable[Node]) -> None:
        """Their readers may now depend on more than they did."""
        pending = [(operand, node) for node in added for operand in node.operands]
        while pending:
            operand, node = pending.pop()
            if more := self._bits.get(operand, 0) & ~self._bits.get(node, 0):
                self._bits[node] = self._bits.get(node, 0) | more
                pending += ((node, user) for user in node.users)
