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
from jax_overlap._engines.epilogue import Activation, Derivative, Residual, Step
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
    behind: Activation | None = None
    """The activation whose value is x. Its inputs follow the operands, for a derivative's sake."""

    def changed(self, **fields: Any) -> Spec:
        """With other `fields` of the problem."""
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **fields))

    def exchange(self, kind: Kind) -> xla.Exchange:
        return xla.Exchange(kind, self.axes, self.problem.ranks, 2 if self.problem.hidden else 1)


@dataclasses.dataclass(frozen=True)
class Behind:
    """Says that a call's x is the value of an activation at these inputs."""

    step: Activation
    inputs: Sequence[jax.Array]

    def attach(
        self, spec: Spec, operands: dict[str, list[jax.Array]]
    ) -> tuple[Spec, dict[str, list[jax.Array]]]:
        """Only a reduce-scatter has a gather in its backward pass."""
        if not spec.problem.kind.scatters:
            return spec, operands
        inputs = [v.reshape(*operands["x"][0].shape[:2], -1) for v in self.inputs]
        return dataclasses.replace(spec, behind=self.step), operands | {"behind": inputs}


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
    behind = [varying.cast(v, axes) for v in operands["behind"]] if spec.behind else []
    return collective_matmul_p.bind(*problem.flat(cast), *behind, spec=spec)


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
    problem, spec = spec.problem, dataclasses.replace(spec, behind=None)
    count = sum(problem.counts().values())
    flat, dims = flat[:count], dims[:count]
    operands, places = problem.named(flat), problem.named(dims)
    by_rows = [name for name in ("x", Derivative.operand, Residual.operand) if name in operands]
    others = [d for name in places.keys() - by_rows for d in places[name] if d is not None]
    if not any(d is not None for d in dims):
        return (results := bind(spec, operands)), [None] * len(results)
    if others or problem.scales != "none" or problem.experts:
        return loop_over_batch(lambda *one: bind(spec, problem.named(one)), flat, dims)

    size = next(v.shape[d] for v, d in zip(flat, dims, strict=True) if d is not None)
    whole = problem.hidden or not problem.kind.moves_rows
    for name in by_rows:
        pairs = zip(operands[name], places[name], strict=True)
        arrays = [batching.bdim_at_front(array, d, size) for array, d in pairs]
        _, outer, rows, _ = arrays[0].shape
        leading = (1, size * rows) if whole else (size * outer, rows)
        operands[name] = [array.reshape(*leading, array.shape[3]) for array in arrays]
    results = bind(spec, operands)
    shapes = [(size, *result.shape) for result in problem.results()]
    return [y.reshape(shape) for y, shape in zip(results, shapes, strict=True)], [0] * len(results)


batching.primitive_batchers[collective_matmul_p] = _batch


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A gather drops the weights whose results are unused. With none left it is a plain gather.

    An unused gathered x stays among the results, as the engine's scratch.
    """
    spec = dataclasses.replace(eqn.params["spec"], behind=None)
    problem, outputs = spec.problem, len(spec.problem.widths)
    if not any(used):
        return [False] * len(eqn.invars), None
    needed, returned = [True] * sum(problem.counts().values()), [True] * outputs
    if problem.kind.shares_x and not problem.kind.grouped:
        steps, kept, returned = _needed_for(problem, used[:outputs])
        arrays = {name: kept for name in ("w", "w_scale", *(step.operand for step in steps))}
        arrays |= {name: [True] * 2 for name in ("x", "x_scale")}
        arrays[Derivative.operand] = [any(kept)] * 2
        counts = problem.counts().items()
        needed = [f for name, count in counts for f in arrays.get(name, [False] * count)[:count]]
        spec = spec.changed(
            n=tuple(n for n, keep in zip(problem.n, kept, strict=True) if keep),
            epilogue=steps,
            drops_gathered=problem.kind.gathers and not any(used[outputs:]),
        )
    needed += [False] * (len(eqn.invars) - len(needed))
    results = [v for v, keep in zip(eqn.outvars, returned, strict=False) if keep]
    return needed, eqn.replace(
        invars=[v for v, keep in zip(eqn.invars, needed, strict=True) if keep],
        outvars=[*results, *eqn.outvars[outputs:]],
        params={"spec": spec},
    )


def _needed_for(
    problem: Problem, used: list[bool]
) -> tuple[tuple[Step, ...], list[bool], list[bool]]:
    """The steps, weights and outputs that remain where only the `used` outputs are read."""
    *first, last = problem.epilogue or (None,)
    steps, every = tuple(step for step in first if step), [True] * problem.parts
    if not any(used):
        return (), [False] * problem.parts, used
    if isinstance(last, Activation) and last.keeps and not used[0]:
        return steps, used[1:], used
    if isinstance(last, Activation):
        keeps = last.keeps and any(used[1:])
        returned = [True] + [keeps] * (len(used) - 1)
        return (*steps, dataclasses.replace(last, keeps=keeps)), every, returned
    if isinstance(last, Derivative):
        returned = [True] * last.arrays(1) + used[-1:] * last.restores
        return (dataclasses.replace(last, restores=last.restores and used[-1]),), every, returned
    return problem.epilogue, used, used


jax_tracing.register_dce_rule(collective_matmul_p, _drop_unused)
