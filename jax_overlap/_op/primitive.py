"""The primitive behind our engines: its types, lowering, batching and dead-code rule.

Operands are the xs, the weights and the biases, in the form that `_problem` describes.
`_gradients` holds its derivatives. Transformations derive new calls with other shapes, and some of
those exist only to be transposed, so each call's engine is settled when it is lowered.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from jax_overlap._base import compat
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice as _engines
from jax_overlap._engines.problem import Problem, Shaped
from jax_overlap._op import precision as _precision
from jax_overlap._op import varying as _varying

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static part of a call."""

    collective: str
    axes: tuple[str, ...]
    group: GroupInfo
    engine: str
    """As the user requested it."""
    save_gathered: bool = True
    transposed: bool = False
    precision: lax.Precision | None = None
    """Of float32 calls. It is settled when the call is traced, and its derivatives keep it."""
    note: str = ""
    """A remark for `explain`."""

    @property
    def gathers(self) -> bool:
        return self.collective == "all_gather"


collective_matmul_p = Primitive("collective_matmul")
collective_matmul_p.multiple_results = True


def bind(
    spec: Spec,
    xs: Sequence[jax.Array],
    ws: Sequence[jax.Array],
    biases: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """A gather returns a result per weight and then the gathered x; a reduction returns its sum."""
    varying = _varying.of(*xs, *ws, *biases) | _varying.manual(spec.axes)
    operands = [_varying.cast(v, varying) for v in (*xs, *ws)]
    operands += [_varying.cast(b, _result_varying(spec, varying)) for b in biases]
    return collective_matmul_p.bind(*operands, spec=spec, parts=len(ws))


def split(operands: Sequence[T], spec: Spec, parts: int) -> tuple[list[T], list[T], list[T]]:
    """The xs, the weights and the biases."""
    xs = 1 if spec.gathers else parts
    return list(operands[:xs]), list(operands[xs : xs + parts]), list(operands[xs + parts :])


def choose(spec: Spec, xs: Sequence[Shaped], ws: Sequence[Shaped]) -> _engines.Choice:
    if not ws:
        return _engines.Choice("xla", "only the gathered x is used, so no matmul remains")
    if 0 in xs[0].shape[:2]:
        return _engines.Choice("xla", "an empty operand leaves nothing to exchange")
    return _engines.choose(spec.engine, _problem(spec, xs, ws), spec.group)


def dot(spec: Spec, x: jax.Array, w: jax.Array, dtype: Any = None) -> jax.Array:
    """The local product of `[outer, rows, K]` with a weight."""
    contracted = ((2,), (1 if spec.transposed else 0,))
    return lax.dot_general(x, w, (contracted, ((), ())), spec.precision, dtype)


def gather(spec: Spec, x: jax.Array) -> jax.Array:
    return lax.all_gather(x, spec.axes, axis=1, tiled=True)


def scatter(spec: Spec, y: jax.Array) -> jax.Array:
    return lax.psum_scatter(y, spec.axes, scatter_dimension=1, tiled=True)


def _problem(spec: Spec, xs: Sequence[Shaped], ws: Sequence[Shaped]) -> Problem:
    tf32 = _precision.allows_tf32(spec.precision)
    return Problem.of(spec.collective, spec.group.ranks, xs, ws, spec.transposed, tf32)


def _result_varying(spec: Spec, varying: frozenset[Any]) -> frozenset[Any]:
    return varying.difference(spec.axes) if spec.collective == "all_reduce" else varying


@collective_matmul_p.def_abstract_eval
def _abstract_eval(*operands: Any, spec: Spec, parts: int) -> list[Any]:
    xs, ws, _ = split(operands, spec, parts)
    kind = xs[0].manual_axis_type
    kind = kind.update(varying=_result_varying(spec, kind.varying))
    return [
        xs[0].update(shape=shape, weak_type=False, manual_axis_type=kind)
        for shape in _problem(spec, xs, ws).result_shapes()
    ]


def _with_lax(
    spec: Spec, xs: list[jax.Array], ws: list[jax.Array], biases: list[jax.Array]
) -> list[jax.Array]:
    if spec.gathers:
        extra = [gather(spec, xs[0])]
        ys = [dot(spec, extra[0], w) for w in ws]
    else:
        extra = []
        products = [dot(spec, x, w, jnp.float32) for x, w in zip(xs, ws, strict=True)]
        y = functools.reduce(operator.add, products).astype(xs[0].dtype)
        ys = [scatter(spec, y) if spec.collective == "reduce_scatter" else lax.psum(y, spec.axes)]
    if biases:
        ys = [y + bias[None, None] for y, bias in zip(ys, biases, strict=True)]
    return ys + extra


def _position(group: GroupInfo) -> jax.Array:
    """This device's row-major index in the mesh. Axes of size 1 need not be manual."""
    return lax.axis_index(tuple(name for name, size in group.mesh_shape if size > 1))


def _lower(*operands: jax.Array, spec: Spec, parts: int, cuda: bool) -> list[jax.Array]:
    xs, ws, biases = split(operands, spec, parts)
    choice = choose(spec, xs, ws)
    if cuda:
        choice.warn_if_mendable()
    if not cuda or choice.engine == "xla":
        return _with_lax(spec, xs, ws, biases)
    engine = _engines.ENGINES[choice.engine]
    problem, position = _problem(spec, xs, ws), _position(spec.group)
    return engine.call(spec.group, problem, position, xs, ws, biases, tuning=choice.tuning)


mlir.register_lowering(collective_matmul_p, mlir.lower_fun(functools.partial(_lower, cuda=False)))
mlir.register_lowering(
    collective_matmul_p, mlir.lower_fun(functools.partial(_lower, cuda=True)), platform="cuda"
)


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, spec: Spec, parts: int
) -> tuple[list[jax.Array], list[int | None]]:
    """A batch of xs is more rows of one call. A batch of weights or biases is a loop of calls."""
    size = next(v.shape[d] for v, d in zip(operands, dims, strict=True) if d is not None)
    xs, ws, biases = split(operands, spec, parts)
    x_dims, w_dims, bias_dims = split(dims, spec, parts)

    if any(d is not None for d in w_dims + bias_dims):

        def one(slices: list[jax.Array | None]) -> list[jax.Array]:
            merged = [v if s is None else s for v, s in zip(operands, slices, strict=True)]
            return bind(spec, *split(merged, spec, parts))

        stacks = [
            None if d is None else jnp.moveaxis(v, d, 0)
            for v, d in zip(operands, dims, strict=True)
        ]
        results = lax.map(one, stacks)
        return results, [0] * len(results)

    xs = [batching.bdim_at_front(x, d, size) for x, d in zip(xs, x_dims, strict=True)]
    _, outer, rows, _ = xs[0].shape
    if spec.collective == "all_reduce":
        (y,) = bind(spec, [x.reshape(1, size * rows, x.shape[3]) for x in xs], ws, biases)
        return [y.reshape(size, 1, rows, y.shape[2])], [0]
    results = bind(spec, [x.reshape(size * outer, rows, x.shape[3]) for x in xs], ws, biases)
    return [y.reshape(size, outer, *y.shape[1:]) for y in results], [0] * len(results)


batching.primitive_batchers[collective_matmul_p] = _batch


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A gather drops the weights whose results are unused. With none left it is a plain gather."""
    spec, parts = eqn.params["spec"], eqn.params["parts"]
    if not any(used):
        return [False] * len(eqn.invars), None
    if not spec.gathers:
        return [True] * len(eqn.invars), eqn
    kept = list(used[:parts])
    needed = [True, *kept, *kept][: len(eqn.invars)]
    return needed, eqn.replace(
        invars=[v for v, keep in zip(eqn.invars, needed, strict=True) if keep],
        outvars=[v for v, keep in zip(eqn.outvars, [*kept, True], strict=True) if keep],
        params={"spec": spec, "parts": sum(kept)},
    )


compat.register_dce_rule(collective_matmul_p, _drop_unused)
