"""A `dot` as our engines see it: rows of one operand, times the other as a weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from jax_overlap._base import wire
from jax_overlap._base.hlo import Field
from jax_overlap._rewrite.graph import Node
from jax_overlap._rewrite.views import View

_DEFAULT, _HIGHEST = 0, 2
T = TypeVar("T")
R = TypeVar("R")


class Unfit(Exception):
    """Why a collective is left to XLA."""


def is_rounding(source: str, target: str) -> bool:
    return source == "float32" and target in ("bfloat16", "float16")


def first_fit(options: Iterable[T], attempt: Callable[[T], R]) -> tuple[T, R]:
    """If `attempt` finds all unfit, the first one's reason is raised."""
    reasons = []
    for option in options:
        try:
            return option, attempt(option)
        except Unfit as why:
            reasons.append(why)
    raise reasons[0]


def fitting(view: View | None) -> View:
    if view is None:
        raise Unfit("a reshape and a transpose between it and its matmul mix their dimensions")
    return view


@dataclasses.dataclass(frozen=True)
class Matrix:
    """An array, and the view of it that is multiplied."""

    node: Node
    view: View

    @classmethod
    def of(cls, node: Node, view: View) -> Matrix:
        base, earlier = node.origin()
        joined = earlier.then(view)
        return cls(base, joined) if joined else cls(node, view)

    def stored(self, transposed: bool) -> View:
        return fitting(self.view.transpose((1, 0))) if transposed else self.view


@dataclasses.dataclass(frozen=True)
class Product:
    dot: Node
    side: int
    """The operand that plays x."""
    x: View
    """From that operand to `[M, K]`."""
    w: Matrix
    """`[K, N]`."""
    result: View
    """From `[M, N]` to the dot's result."""
    tf32: bool

    @classmethod
    def of(cls, dot: Node, side: int) -> Product:
        numbers, precision = dot.message(Field.DOT), dot.message(Field.PRECISION)
        *contracted, batch = (wire.unpack(wire.get(numbers, n, b"")) for n in (1, 2, 3))
        if batch or len(dot.operands) != 2:
            raise Unfit("its matmul has a batch dimension")
        if not all(node.shape.is_plain for node in (dot, *dot.operands)):
            raise Unfit("its matmul is empty, or has a dynamic shape")
        x, w = dot.operands[side], dot.operands[1 - side]
        if x.dtype != w.dtype:
            raise Unfit(f"its matmul multiplies {x.dtype} by {w.dtype}")
        if dot.dtype != x.dtype and not is_rounding(dot.dtype, x.dtype):
            raise Unfit(f"its matmul returns {dot.dtype} from {x.dtype} operands")
        level = max(wire.unpack(wire.get(precision, 1, b"")), default=_DEFAULT)
        if wire.get(precision, 2) or level > (_HIGHEST if x.dtype == "float32" else _DEFAULT):
            raise Unfit("its matmul asks for a precision or an algorithm of its own")

        rows, columns = _free_first(x, contracted[side]), _free_first(w, contracted[1 - side])
        product = View.of((rows.shape[0], columns.shape[0]))
        return cls(
            dot,
            side,
            rows,
            Matrix.of(w, fitting(columns.transpose((1, 0)))),
            fitting(product.transpose((side, 1 - side))).reshape(*dot.dims),
            x.dtype == "float32" and level < _HIGHEST,
        )

    @property
    def dtype(self) -> str:
        return self.dot.operands[0].dtype

    @property
    def n(self) -> int:
        return self.w.view.shape[1]


def _free_first(operand: Node, contracted: list[int]) -> View:
    free = [axis for axis in range(len(operand.dims)) if axis not in contracted]
    view = fitting(View.of(operand.dims).transpose(free + contracted))
    return view.reshape(math.prod(view.shape[: len(free)]), math.prod(view.shape[len(free) :]))
