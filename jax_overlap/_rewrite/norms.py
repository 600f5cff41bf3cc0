"""The RMSNorm of an array's rows, however a model spells it.

Each instruction that the array alone determines, with constants and one vector along its columns,
gets a formula. A norm is the one that equals `y / sqrt(mean(y^2) + epsilon) * scale`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_overlap._hlo.graph import Node
from jax_overlap._rewrite import formulas

_MOST_NODES = 60
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5}


class Scale(NamedTuple):
    vector: Node
    offset: bool
    """The factor is 1 + the vector."""


@dataclasses.dataclass(frozen=True)
class _Formula:
    """`number * y^degree * (sum(y^2) + shift)^power * scale`, with the sum over a row."""

    number: float = 1
    degree: float = 0
    power: float = 0
    shift: float = 0
    scale: Scale | None = None

    def times(self, other: _Formula) -> _Formula | None:
        if (self.scale and other.scale) or (self.power and other.power):
            return None
        return _Formula(
            self.number * other.number,
            self.degree + other.degree,
            self.power + other.power,
            self.shift + other.shift,
            self.scale or other.scale,
        )

    def raised(self, power: float) -> _Formula | None:
        if self.scale or self.number <= 0 or (self.degree and power != 2):
            return None
        return _Formula(self.number**power, self.degree * power, self.power * power, self.shift)

    def plus(self, other: _Formula) -> _Formula | None:
        """With an epsilon, or as in `y + y * scale`."""
        if (
            self.number
            and self == _Formula(self.number, power=1)
            and other == _Formula(other.number)
        ):
            return dataclasses.replace(self, shift=other.number / self.number)
        if self.scale and not self.scale.offset and other == dataclasses.replace(self, scale=None):
            return dataclasses.replace(self, scale=Scale(self.scale.vector, True))
        return None


@dataclasses.dataclass(frozen=True)
class Found:
    nodes: Sequence[Node]
    """That hold its result."""
    scale: Scale
    epsilon: float
    spares_all: bool
    """Nothing else reads a step on the way, such as the rows' factors."""
    alone: bool
    """Nor does anything else read the array."""


def find(
    y: Node, columns: int, is_sum: Callable[[int], bool], is_later: Callable[[Node], bool]
) -> Found | None:
    """Of the rows that `y` has if it is reshaped to so many `columns`. No scale `is_later`."""
    known = _Follower(y, columns, is_sum, is_later).run()
    normed = [node for node, formula in known.items() if _is_norm(formula, columns)]
    nodes = [n for n in normed if n.dtype == y.dtype and not n.copies_operand]
    nodes = [n for n in nodes if set(n.readers()) - known.keys()]
    if not nodes or not (scale := (formula := known[nodes[0]]).scale):
        return None
    nodes = [node for node in nodes if known[node] == formula]
    shown = {node.original() for node in known if set(node.users) - known.keys()} - set(nodes)
    wide = {node for node in shown if known[node] == _Formula(degree=1)}
    return Found(nodes, scale, formula.shift / columns, shown == wide, not shown)


def _is_norm(formula: _Formula, columns: int) -> bool:
    form = formula.degree, formula.power, bool(formula.scale), 0 <= formula.shift < math.inf
    return (
        form == (1, -0.5, True, True)
        and math.isclose(formula.number**2, columns, rel_tol=1e-6)
        and formula.number > 0
    )


class _Follower:
    def __init__(
        self, y: Node, columns: int, is_sum: Callable[[int], bool], is_later: Callable[[Node], bool]
    ) -> None:
        self._y, self._columns, self._is_sum, self._is_later = y, columns, is_sum, is_later
        self._size = math.prod(y.dims)
        self._known = {y: _Formula(degree=1)}

    def run(self) -> dict[Node, _Formula]:
        pending = list(self._y.users)
        while pending and len(self._known) < _MOST_NODES:
            node = pending.pop(0)
            fits = node.shape.is_plain and node.dtype in (self._y.dtype, "float32")
            if node not in self._known and fits and not node.directive:
                operands = [self._of(operand) for operand in node.operands]
                if None not in operands and (own := self._apply(node, *filter(None, operands))):
                    self._known[node] = own
                    pending += node.users
        return self._known

    def _of(self, node: Node) -> _Formula | None:
        if node in self._known:
            return self._known[node]
        if (number := formulas.constant_in(node)) is not None:
            return _Formula(number)
        scale = self._scale_in(node) if math.prod(node.dims) == self._size else None
        return scale and _Formula(scale=scale)

    def _apply(self, node: Node, first: _Formula, *rest: _Formula) -> _Formula | None:
        opcode = node.opcode
        if node.copies_operand or opcode == "convert":
            return first
        if opcode in _POWERS:
            return first.raised(_POWERS[opcode])
        if opcode == "broadcast":
            return first if self._spreads_rows(node) else None
        if opcode == "reduce" and rest == (_Formula(0),) and first == _Formula(first.number, 2):
            return _Formula(first.number, power=1) if self._sums_rows(node) else None
        if opcode == "power" and rest[0] == _Formula(rest[0].number):
            return first.raised(rest[0].number)
        if opcode in ("multiply", "divide"):
            other = rest[0] if opcode == "multiply" else rest[0].raised(-1)
            return other and first.times(other)
        return (first.plus(rest[0]) or rest[0].plus(first)) if opcode == "add" else None

    def _sums_rows(self, node: Node) -> bool:
        dims = node.operands[0].dims
        axes = [axis for axis in sorted(node.dimensions) if dims[axis] > 1]
        whole = math.prod(dims[axis] for axis in axes) == self._columns
        return whole and math.prod(dims[axes[0] :]) == self._columns and self._is_sum(*node.called)

    def _spreads_rows(self, node: Node) -> bool:
        """Whether it keeps one number for each row, or repeats that along the row."""
        axes = [axis for axis in node.dimensions if node.dims[axis] > 1]
        rows = self._size // self._columns
        leading = math.prod(node.dims[: max(axes, default=-1) + 1])
        in_order = axes == sorted(axes) and leading == math.prod(node.operands[0].dims) == rows
        return in_order and math.prod(node.dims) in (rows, self._size)

    def _scale_in(self, node: Node, offset: bool = False) -> Scale | None:
        """Of an array whose rows are all the same."""
        floats = (self._y.dtype, "float32")
        if node.dtype not in floats or self._is_later(node):
            return None
        ones = [operand for operand in node.operands if formulas.constant_in(operand) == 1]
        inner = None
        if node.copies_operand or node.opcode == "convert" or self._spreads_columns(node):
            inner = self._scale_in(node.operands[0], offset)
        elif node.opcode == "add" and len(ones) == 1 and not offset:
            inner = self._scale_in(node.operands[node.operands[0] is ones[0]], True)
        return inner or (Scale(node, offset) if math.prod(node.dims) == self._columns else None)

    def _spreads_columns(self, node: Node) -> bool:
        if node.opcode != "broadcast" or math.prod(node.operands[0].dims) != self._columns:
            return False
        axes = [axis for axis in node.dimensions if node.dims[axis] > 1]
        return axes == sorted(axes) and math.prod(node.dims[axes[0] :]) == self._columns
