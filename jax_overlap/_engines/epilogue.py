"""The steps that may follow a call's products. kernels/common/epilogue.h is this module's twin."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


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

    def __str__(self) -> str:
        """As `explain` prints it."""
        return type(self).__name__.lower()


@dataclasses.dataclass(frozen=True)
class Bias(Step):
    biased: bool = True
    absent: ClassVar = {"biased": False}
    operand: ClassVar = "bias"

    def apply(self, ys: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [add_bias(y, bias) for y, bias in zip(ys, arrays, strict=True)]


@dataclasses.dataclass(frozen=True)
class Activation(Step):
    activation: str
    gated: bool = False
    """The products' columns are two halves, and the second multiplies the activated first."""
    absent: ClassVar = {"activation": "none", "gated": False}

    def apply(self, ys: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        activate = ACTIVATIONS[self.activation]
        if not self.gated:
            return [activate(y) for y in ys]
        gate, up = ys if len(ys) == 2 else jnp.split(ys[0], 2, -1)
        return [activate(gate) * up]

    def widths(self, ns: tuple[int, ...]) -> tuple[int, ...]:
        return (sum(ns) // 2,) if self.gated else ns

    def __str__(self) -> str:
        return "gated " * self.gated + self.activation


STEPS: tuple[type[Step], ...] = (Bias, Activation)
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
