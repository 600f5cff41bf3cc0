"""The primitive behind our engines: its types, lowering, batching and dead-code rule.

Its operands are those of its `Problem`, and `gradients` holds its derivatives. Transformations
derive new calls with other shapes, and some of those exist only to be transposed, so each call's
engine is settled when it is lowered.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from jax_overlap._base import varying
from jax_overlap._base.batching import loop_over_batch
from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice, xla
from jax_overlap._engines.choice import Choice
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.kinds import ALL_REDUCE, Kind
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.registry import ENGINES, FALLBACK
from jax_overlap._op import program


@dataclasses.dataclass(frozen=True)
class Spec:
    """A problem, and how the user asked for it."""

    problem: Problem
    axes: tuple[str, ...]
    group: GroupInfo
    engine: str
    save_gathered: bool = True
    precision: lax.Precision | None = None
    """Of float32 and FP8 calls. It is settled when the call is traced, and derivatives keep it."""
    note: str = ""
    """A remark for `explain`."""

    def changed(self, **fields: Any) -> Spec:
        """With other `fields` of the problem."""
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **fields))

    def exchange(self, kind: Kind) -> xla.Exchange:
        return xla.Exchange(kind, self.axes, self.group.ranks, 2 if self.problem.hidden else 1)


collective_matmul_p = Primitive("collective_matmul")
collective_matmul_p.multiple_results = True


def bind(spec: Spec, operands: Mapping[str, Sequence[jax.Array]]) -> list[jax.Array]:
    """Makes a call of the form of `spec.problem` on these arrays, whatever their sizes."""
    problem = spec.problem.on(operands)
    axes = varying.of(*problem.flat(operands)) | varying.manual(spec.axes)
    of_steps = {step.operand: _result_varying(spec, axes) for step in problem.epilogue}
    cast = {
        name: [varying.cast(v, of_steps.get(name, axes)) for v in operands.get(name, ())]
        for name in problem.counts()
    }
    spec = dataclasses.replace(spec, problem=problem)
    return collective_matmul_p.bind(*problem.flat(cast), spec=spec)


def choose(spec: Spec, within: program.Program) -> Choice:
    if not spec.problem.parts:
        return Choice.fallback("only the gathered x is used, so no matmul remains")
    if not spec.problem.m:
        return Choice.fallback("an empty operand leaves nothing to exchange")
    return choice.choose(spec.engine, spec.problem, within.find(spec.group))


def _result_varying(spec: Spec, axes: frozenset[Any]) -> frozenset[Any]:
    return axes.difference(spec.axes) if spec.problem.kind == ALL_REDUCE else axes


@collective_matmul_p.def_abstract_eval
def _abstract_eval(x: Any, *_: Any, spec: Spec) -> list[Any]:
    kind = x.manual_axis_type.update(varying=_result_varying(spec, x.manual_axis_type.varying))
    if spec.problem.kind.grouped:  # Its results have other dimensions than x.
        x = x.update(sharding=x.sharding.update(spec=jax.P()))
    return [
        x.update(shape=result.shape, dtype=result.dtype, weak_type=False, manual_axis_type=kind)
        for result in spec.problem.results()
    ]


def _lower(*operands: jax.Array, spec: Spec, cuda: bool) -> list[jax.Array]:
    within = program.current()
    chosen = choose(spec, within if cuda else program.Program())
    if cuda:
        chosen.warn_if_mendable(spec.problem.kind.grouped)
    call = Launch(
        spec.group,
        spec.problem,
        spec.problem.named(operands),
        tuning=dict(chosen.knobs),
        axes=spec.axes,
        precision=spec.precision,
        one_stream=within.one_stream,
        identity=within.next_identity(),
    )
    return (ENGINES[chosen.engine] if cuda else FALLBACK).launch(call)


on_xla = functools.partial(_lower, cuda=False)
mlir.register_lowering(collective_matmul_p, mlir.lower_fun(on_xla))
program.lower_on_cuda(collective_matmul_p, functools.partial(_lower, cuda=True))


def _batch(
    flat: Sequence[jax.Array], dims: Sequence[int | None], *, spec: Spec
) -> tuple[list[jax.Array], list[int | None]]:
    """A batch of xs is more rows of one call. Any other is a loop, as with scales or routing."""
    problem, inputs = spec.problem, len(spec.problem.k)
    if any(d is not None for d in dims[inputs:]) or problem.scales != "none" or problem.experts:
        return loop_over_batch(lambda *one: bind(spec, problem.named(one)), flat, dims)

    size = next(v.shape[d] for v, d in zip(flat, dims, strict=True) if d is not None)
    xs = [batching.bdim_at_front(x, d, size) for x, d in zip(flat[:inputs], dims, strict=False)]
    _, outer, rows, _ = xs[0].shape
    whole = problem.hidden or not problem.kind.moves_rows
    leading = (1, size * rows) if whole else (size * outer, rows)
    results = bind(spec, problem.named(flat) | {"x": [x.reshape(*leading, x.shape[3]) for x in xs]})
    shapes = [(size, *result.shape) for result in problem.results()]
    return [y.reshape(shape) for y, shape in zip(results, shapes, strict=True)], [0] * len(results)


batching.primitive_batchers[collective_matmul_p] = _batch


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A gather drops the weights whose results are unused. With none left it is a plain gather.

    An unused gathered x stays among the results, as the engine's scratch.
    """
    spec = eqn.params["spec"]
    problem, outputs = spec.problem, len(spec.problem.widths)
    if not any(used):
        return [False] * len(eqn.invars), None
    if not problem.kind.gathers or problem.kind.grouped:
        return [True] * len(eqn.invars), eqn
    kept = list(used[:outputs]) * (problem.parts // max(outputs, 1))
    needed = problem.flat(dict.fromkeys(problem.counts(), kept) | {"x": [True], "x_scale": [True]})
    results = [v for v, keep in zip(eqn.outvars[:outputs], used, strict=False) if keep]
    spec = spec.changed(
        n=tuple(n for n, keep in zip(problem.n, kept, strict=True) if keep),
        epilogue=problem.epilogue * any(kept),
        drops_gathered=not any(used[outputs:]),
    )
    return needed, eqn.replace(
        invars=[v for v, keep in zip(eqn.invars, needed, strict=True) if keep],
        outvars=[*results, *eqn.outvars[outputs:]],
        params={"spec": spec},
    )


jax_tracing.register_dce_rule(collective_matmul_p, _drop_unused)
