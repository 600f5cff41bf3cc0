"""Recognises what XLA makes of an operand of `lax.ragged_dot`: a masked copy for each expert.

    select(starts[e] <= row < ends[e], x[row, column], 0)    with starts = [0, *ends[:-1]]

Where the ranks split the rows, `row` has the rank's offset added.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import formulas


@dataclasses.dataclass(frozen=True)
class Groups:
    """Which rows belong to each expert."""

    starts: Node
    ends: Node
    offset: Node | None

    def sizes(self, graph: Graph, rows: int) -> Node:
        """As XLA's mask does, it drops what lies past the last row."""
        shape = self.ends.shape

        def spread(scalar: Node) -> Node:
            return graph.add("broadcast", shape, [scalar])

        def within(bound: Node) -> Node:
            if self.offset:
                bound = graph.add("subtract", shape, [bound, spread(self.offset)])
            low, high = (graph.integers(np.array(limit)) for limit in (0, rows))
            return graph.add("clamp", shape, [spread(low), bound, spread(high)])

        return graph.add("subtract", shape, [within(self.ends), within(self.starts)])


@dataclasses.dataclass(frozen=True)
class Expansion:
    node: Node
    groups: Groups
    axes: tuple[int, int, int]
    """Those of the experts, the rows and the columns."""

    @classmethod
    def of(cls, node: Node) -> Expansion | None:
        if node.opcode != "select" or len(node.dims) != 3:
            return None
        mask, copies, rest = node.operands
        if mask.opcode != "and" or copies.opcode != "broadcast" or formulas.constant_in(rest) != 0:
            return None
        tests = {each.proto.comparison_direction: each.operands for each in mask.operands}
        if tests.keys() != {"LE", "LT"}:
            return None
        (starts, row), (same_row, ends) = tests["LE"], tests["LT"]
        if not (counter := _counter(row)) or counter != _counter(same_row):
            return None
        rows, offset = counter
        for expert in {0, 1, 2} - {rows, *copies.dimensions}:
            if all(v.opcode == "broadcast" and v.dimensions == [expert] for v in (starts, ends)):
                groups = Groups(starts.operands[0], ends.operands[0], offset)
                if _follow_on(groups.starts, groups.ends):
                    return cls(node, groups, (expert, rows, 3 - expert - rows))
        return None

    @property
    def sizes(self) -> tuple[int, ...]:
        """In the order of `axes`."""
        return tuple(self.node.dims[axis] for axis in self.axes)

    def is_seen_as(self, view: View, *order: int) -> bool:
        """Whether `view` has its elements in this order of `axes`."""
        wanted = View.of(self.node.dims).transpose([self.axes[i] for i in order])
        return wanted is not None and wanted.runs == view.runs

    def matrix(self, graph: Graph) -> Node:
        """x, as `[rows, columns]`."""
        copies, kept = self.node.operands[1], sorted(self.axes[1:])
        shape = Shape(copies.dtype, tuple(copies.dims[axis] for axis in kept))
        (x,), along = copies.operands, [kept.index(axis) for axis in copies.dimensions]
        if along != [0, 1]:
            x = graph.add("broadcast", shape, [x], dimensions=along)
        view = View.of(shape.dims).transpose([kept.index(axis) for axis in self.axes[1:]])
        assert view is not None
        return graph.view(x, view)


def _counter(row: Node) -> tuple[int, Node | None] | None:
    """The axis along which it counts, and the scalar that it starts from, if any."""
    if row.opcode == "iota" and row.dtype == "int32":
        return row.dimensions[0], None
    for iota, term in (row.operands, row.operands[::-1]) if row.opcode == "add" else ():
        if iota.opcode == "iota" and term.opcode == "broadcast" and not term.dimensions:
            return (iota.dimensions[0], term.operands[0]) if row.dtype == "int32" else None
    return None


def _follow_on(starts: Node, ends: Node) -> bool:
    """Whether `starts` is a zero, and then all of `ends` but the last."""
    if starts.opcode != "concatenate" or len(starts.operands) != 2:
        return False
    first, rest = starts.operands
    if first.opcode != "constant" or list(first.proto.literal.s32s) != [0]:
        return False
    cut = rest.original()
    if cut.opcode != "slice" or cut.operands[0].original() is not ends.original():
        return False
    return all(not each.start and each.stride == 1 for each in cut.proto.slice_dimensions) and (
        max(cut.operands[0].dims) == ends.dims[0]
    )
