"""Derivatives of the primitive, written as further calls of it.

    forward         tangent                             transpose
    all_gather      call(dx, w) + gathered x @ dw       dx: a reduce_scatter over (dy_i, w_i) pairs
    reduce_scatter  one call on (dx, w) and (x, dw)     an all_gather gives dx and the dy for dw
    all_reduce      the same                            local matmuls

Where a reduction's x is an activation's value, its tangent starts from those of the activation's
inputs. The transposed gather then applies the activation's derivative in its epilogue, and
computes the value again for dw. So the backward pass keeps only those inputs.

A reduction's tangent is a single call, so that its transpose gathers dy once. The dy of a
float32 result enters a call in bfloat16 if the operands have that dtype. float16 lacks its range,
so there the call is in float32. Operands that are already FP8 take the derivatives of the `lax`
expression, and so does the second derivative of a grouped call.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_overlap._base import varying
from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.limits import MOST_PARTS
from jax_overlap._engines import epilogue, xla
from jax_overlap._engines.epilogue import Activation, Bias, Derivative
from jax_overlap._engines.kinds import ALL_GATHER, KINDS, REDUCE_SCATTER
from jax_overlap._engines.problem import Format
from jax_overlap._engines.registry import ON_PEERS
from jax_overlap._engines.scaling import is_fp8
from jax_overlap._op import checkpoint, precision, program
from jax_overlap._op.primitive import Spec, bind, collective_matmul_p, on_xla


def _is_zero(value: Any) -> bool:
    return type(value) is ad.Zero


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _dot(spec: Spec, x: jax.Array, w: jax.Array) -> jax.Array:
    problem = spec.problem
    return xla.dot(
        x, w, problem.transposed, spec.precision, jnp.float32 if problem.widens else None
    )


def plain_jvp(
    function: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]

    def of_moving(*values: jax.Array) -> Any:
        return function(
            *(dict(enumerate(primals)) | dict(zip(moving, values, strict=True))).values()
        )

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _in_two_steps(spec: Spec, *flat: jax.Array) -> list[jax.Array]:
    """A call that only adds the bias. The other steps follow, since their derivatives need that."""
    operands = spec.problem.named(flat)
    ys = bind(spec.changed(epilogue=(Bias(),), drops_gathered=False), operands)
    gathered = [ys.pop()] if spec.problem.kind.gathers else []
    steps = [step for step in spec.problem.epilogue if step != Bias()]
    return [*epilogue.finish(steps, [*map(checkpoint.saveable, ys)], operands), *gathered]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, spec: Spec) -> Any:
    problem = spec.problem
    if is_fp8(problem.x.dtype) or problem.kind.grouped:
        return plain_jvp(functools.partial(on_xla, spec=spec), primals, tangents)
    steps = [step for step in problem.epilogue if step != Bias()]
    if steps and not (problem.keeps and len(steps) == 1):
        return plain_jvp(functools.partial(_in_two_steps, spec), primals, tangents)
    count, step = sum(problem.counts().values()), spec.behind
    spec = dataclasses.replace(spec, behind=None)
    operands, changes = problem.named(primals), problem.named(tangents)
    xs, ws, dxs, dws = operands["x"], operands["w"], changes["x"], changes["w"]
    spec = spec.changed(drops_gathered=False)
    results = bind(spec, operands)
    derived = dataclasses.replace(spec, note="a derivative").changed(epilogue=())
    linear = results[len(steps) :]
    if problem.kind.gathers:
        terms = _gather_terms(derived, xs[0], ws, dxs[0], dws, gathered=results[-1])
    elif step and not all(map(_is_zero, tangents[count:])):
        moved = [*map(ad.instantiate_zeros, tangents[count:]), *dws * (not _is_zero(dws[0]))]
        arrays = [ws[0], *primals[count:], *moved]
        terms = [[tangent_p.bind(*arrays, spec=derived, step=step, inputs=len(primals) - count)]]
    else:
        terms = [_reduction_terms(derived, xs, ws, dxs, dws)]
    for i, dbias in enumerate(changes.get("bias", ())):
        if not _is_zero(dbias):
            # By way of f32, so that the transpose sums the rows in f32.
            spread = lax.broadcast(dbias.astype(jnp.float32), linear[i].shape[:2])
            terms[i].append(spread.astype(dbias.dtype))
    totals = [
        _total(t) if t else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, t in zip(linear, terms, strict=True)
    ]
    if steps:
        inputs = [*map(checkpoint.saveable, linear[:-1])]
        totals[:0] = plain_jvp(lambda *ys: steps[0].apply(ys, ())[:1], inputs, totals[:-1])[1]
    return results, totals


def _gather_terms(
    spec: Spec, x: jax.Array, ws: list[jax.Array], dx: Any, dws: list[Any], gathered: jax.Array
) -> list[list[jax.Array]]:
    """The terms of each result's tangent."""
    terms: list[list[jax.Array]] = [[] for _ in range(len(ws) + 1)]
    if not _is_zero(dx):
        terms = [[term] for term in bind(spec, {"x": [dx], "w": ws})]
    moving = [i for i, dw in enumerate(dws) if not _is_zero(dw)]
    if not moving:
        return terms
    if spec.save_gathered:
        gathered = checkpoint.saveable(gathered)
        products = [_dot(spec, gathered, dws[i]) for i in moving]
    else:
        products = bind(spec, {"x": [x], "w": [dws[i] for i in moving]})[:-1]
    for i, product in zip(moving, products, strict=True):
        terms[i].append(product)
    return terms


def _reduction_terms(
    spec: Spec, xs: list[jax.Array], ws: list[jax.Array], dxs: list[Any], dws: list[Any]
) -> list[jax.Array]:
    pairs = [(dx, w) for dx, w in zip(dxs, ws, strict=True) if not _is_zero(dx)]
    pairs += [(x, dw) for x, dw in zip(xs, dws, strict=True) if not _is_zero(dw)]
    calls = [pairs[i : i + MOST_PARTS] for i in range(0, len(pairs), MOST_PARTS)]
    return [bind(spec, {"x": [x for x, _ in c], "w": [w for _, w in c]})[0] for c in calls]


def _transpose(dys: Sequence[Any], *operands: Any, spec: Spec) -> list[Any]:
    if all(map(_is_zero, dys)):
        return [None] * len(operands)
    named = spec.problem.named(operands)
    xs, ws, biases = named["x"], named["w"], named.get("bias", ())
    rule = _transpose_gather if spec.problem.kind.gathers else _transpose_reduction
    dxs, dws = rule(spec, dys, xs, ws)
    dbiases = [
        dy.sum((0, 1)) if ad.is_undefined_primal(bias) and not _is_zero(dy) else None
        for bias, dy in zip(biases, dys, strict=False)
    ]
    found = [d if d is None else d.astype(spec.problem.x.dtype) for d in (*dxs, *dws, *dbiases)]
    return found + [None] * (len(operands) - len(found))


def _backward(spec: Spec, dtype: Any) -> Spec:
    problem = spec.problem
    return dataclasses.replace(spec, note="a derivative").changed(
        kind=KINDS[problem.kind.transpose or problem.kind.name],
        x=Format.of(dtype),
        w=Format.of(dtype, not problem.transposed),
        out=Format.of(dtype),
        drops_gathered=False,
    )


def _backward_call(
    spec: Spec, dys: Sequence[jax.Array], ws: Sequence[jax.Array]
) -> list[jax.Array]:
    """The call that gives dx."""
    dtype = spec.problem.x.dtype
    if not precision.loses_range(dys[0].dtype, dtype):
        return bind(_backward(spec, dtype), {"x": [dy.astype(dtype) for dy in dys], "w": ws})
    level = precision.resolve(None, jnp.float32)
    level = level if isinstance(level, lax.Precision) else lax.Precision.HIGHEST
    named = ON_PEERS.get(spec.engine)
    back = dataclasses.replace(
        _backward(spec, jnp.float32).changed(tf32=precision.allows_tf32(level)),
        engine=spec.engine if named and "float32" in named.dtypes else "auto",
        precision=level,
        note="a derivative, in float32 since float16 lacks the range of dy",
    )
    return bind(back, {"x": dys, "w": [w.astype(jnp.float32) for w in ws]})


def _weight_gradient(spec: Spec, x: jax.Array, dy: jax.Array) -> jax.Array:
    left, right = (dy, x) if spec.problem.transposed else (x, dy)
    return lax.dot_general(left, right, (((0, 1), (0, 1)), ((), ())), spec.precision)


def _transpose_gather(
    spec: Spec, cotangents: Sequence[Any], xs: list[Any], ws: list[Any]
) -> tuple[list[Any], list[Any]]:
    (x,), (*dys, dgathered) = xs, cotangents
    live = {i: dy for i, dy in enumerate(dys) if not _is_zero(dy)}
    dws: list[Any] = [None] * len(ws)
    if ad.is_undefined_primal(x):
        terms = [] if _is_zero(dgathered) else [spec.exchange(REDUCE_SCATTER).after(dgathered)]
        if live:
            (dx,) = _backward_call(spec, list(live.values()), [ws[i] for i in live])
            terms.append(dx.astype(spec.problem.x.dtype))
        return [_total(terms)], dws
    # The barrier keeps XLA from gathering during the forward pass and holding the result.
    x, live = lax.optimization_barrier((x, live))
    gathered = spec.exchange(ALL_GATHER).before(x)
    for i, dy in live.items():
        if ad.is_undefined_primal(ws[i]):
            dws[i] = _weight_gradient(spec, gathered, dy)
    return [None], dws


def _transpose_reduction(
    spec: Spec, cotangents: Sequence[Any], xs: list[Any], ws: list[Any]
) -> tuple[list[Any], list[Any]]:
    (dy,) = cotangents
    linear = [i for i, x in enumerate(xs) if ad.is_undefined_primal(x)]
    if spec.problem.kind.scatters:
        *products, dy = _backward_call(spec, [dy], [ws[i] for i in linear])
    else:
        # Without check_vma each rank holds its own share of dy, as in the transpose of psum.
        checked = jax_tracing.checks_vma()
        dy = varying.cast(dy, frozenset(spec.axes)) if checked else lax.psum(dy, spec.axes)
        products = [_dot(_backward(spec, dy.dtype), dy, ws[i]) for i in linear]
    dxs = dict(zip(linear, products, strict=True))
    return [dxs.get(i) for i in range(len(xs))], [
        _weight_gradient(spec, x, dy) if ad.is_undefined_primal(w) else None
        for x, w in zip(xs, ws, strict=True)
    ]


# The tangent of a reduction behind an activation. It takes the weight, the activation's inputs,
# their tangents, and the weight's tangent if there is one.
tangent_p = Primitive("collective_matmul_tangent")


def _tangent(w: jax.Array, *rest: jax.Array, spec: Spec, step: Activation, inputs: int) -> Any:
    at, moved, dw = rest[:inputs], rest[inputs : 2 * inputs], rest[2 * inputs :]
    x, dx = jax.jvp(lambda *ys: step.apply(ys, ())[0], at, moved)
    return bind(spec, {"x": [dx, x][: 1 + len(dw)], "w": [w, *dw]})[0]


def _tangent_type(w: Any, x: Any, *_: Any, spec: Spec, **__: Any) -> Any:
    return x.update(shape=spec.problem.results()[0].shape, weak_type=False)


def _tangent_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **form: Any) -> Any:
    return plain_jvp(functools.partial(_tangent, **form), primals, tangents)


def _tangent_batch(flat: Sequence[jax.Array], dims: Sequence[int | None], **form: Any) -> Any:
    return jax.vmap(functools.partial(_tangent, **form), tuple(dims))(*flat), 0


def _tangent_transpose(
    dy: Any, w: jax.Array, *rest: Any, spec: Spec, step: Activation, inputs: int
) -> list[Any]:
    if _is_zero(dy):
        return [None] * (1 + len(rest))
    with_dw = any(map(ad.is_undefined_primal, rest[2 * inputs :]))
    back = _backward(spec, spec.problem.x.dtype)
    back = back.changed(epilogue=(step.derivative(inputs, restores=with_dw),))
    *found, dy = bind(back, {"x": [dy], "w": [w], Derivative.operand: rest[:inputs]})
    if with_dw:
        found[-1] = _weight_gradient(spec, found[-1], dy)
    wanted = map(ad.is_undefined_primal, rest[inputs:])
    changes = itertools.zip_longest(found, wanted)
    return [None] * (1 + inputs) + [change if is_wanted else None for change, is_wanted in changes]


tangent_p.def_impl(_tangent)
tangent_p.def_abstract_eval(_tangent_type)
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
program.lower_on_cuda(tangent_p, lambda *flat, **form: [_tangent(*flat, **form)])
batching.primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_jvps[collective_matmul_p] = _jvp
ad.primitive_transposes[collective_matmul_p] = _transpose
