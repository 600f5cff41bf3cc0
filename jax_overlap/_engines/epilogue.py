"""The steps that may follow a call's products. kernels/common/epilogue.h is this module's twin."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """Its fields are attributes of the custom call."""

    absent: ClassVar[dict[str, Any]]
    """Those attributes in a call without it."""
    operand: ClassVar[str] = ""
    """The name of the arrays that it reads, one for each product."""

    @abc.abstractmethod
    def apply(self, ys: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Its plain expression."""

    def widths(self, ns: tuple[int, ...]) -> tuple[int, ...]:
        return ns


@dataclasses.dataclass(frozen=True)
class Bias(Step):
    biased: bool = True
    absent: ClassVar = {"biased": False}
    operand: ClassVar = "bias"

    def apply(self, ys: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [add_bias(y, bias) for y, bias in zip(ys, arrays, strict=True)]


STEPS: tuple[type[Step], ...] = (Bias,)
"""In the order in which they apply."""


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    with jax.numpy_rank_promotion("allow"):
        return y + bias


def finish(
    steps: Sequence[Step], ys: Sequence[jax.Array], operands: Mapping[str, Sequence[jax.Array]]
) -> list[jax.Array]:
    for step in steps:
        ys = step.apply(ys, operands.get(step.operand, ()))
    return list(ys)


def attributes(steps: Sequence[Step]) -> dict[str, Any]:
    fields = [*(kind.absent for kind in STEPS), *map(vars, steps)]
    return {f"epilogue_{name}": value for each in fields for name, value in each.items()}


def from_attributes(found: Mapping[str, Any]) -> tuple[Step, ...]:
    fields = {kind: {name: found[f"epilogue_{name}"] for name in kind.absent} for kind in STEPS}
    return tuple(kind(**own) for kind, own in fields.items() if own != kind.absent)
