"""Puts a checked call in the kernels' form, chooses its engine and hands it over."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_overlap._base import state, varying
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.state import GroupInfo, Refusal
from jax_overlap._engines import choice, epilogue, scaling, xla
from jax_overlap._engines.epilogue import Bias, Norm, Residual, Step, add_bias
from jax_overlap._engines.kinds import MATMUL, Kind
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.registry import FALLBACK, FUSED
from jax_overlap._engines.scaling import Scaled
from jax_overlap._op import checkpoint, explain, primitive
from jax_overlap._op import precision as precisions
from jax_overlap._op.arguments import Call
from jax_overlap._op.primitive import Behind, Spec

SYMBOLIC = Refusal("our engines need fixed shapes, not symbolic ones; export each shape")
NO_ARRAYS: Mapping[str, Sequence[jax.Array]] = types.MappingProxyType({})


class Results(NamedTuple):
    ys: list[jax.Array]
    taken: Scaled | None = None
    """Of an FP8 call that contracts one dimension: x as it was multiplied, after any gather."""


def run(
    call: Call,
    engine: str,
    steps: Sequence[Step] = (),
    arrays: Mapping[str, Sequence[jax.Array]] = NO_ARRAYS,
    behind: Behind | None = None,
) -> Results:
    """`steps` follow the bias. If there are any, all weights have one shape.

    `arrays` are those that they read, by name, and `behind` says where x came from.
    """
    if reason := _nothing_to_exchange(call):
        return _finished(_run_on_xla(call, reason), steps, arrays)
    group = find_group(call.axes)
    problem = _problem(call, call.kind)
    chosen = choice.choose(engine, problem, group)
    if not chosen.on_peers:
        if jax_tracing.traces_for_gpu():
            chosen.warn_if_mendable()
        return _finished(_run_on_xla(call, chosen.reason), steps, arrays)
    assert isinstance(group, GroupInfo) and isinstance(problem, Problem)
    spec, operands = _in_kernel_form(call, problem, group, engine)
    if behind:
        spec, operands = behind.attach(spec, operands)
    if not steps or not (operands["bias"] or all(bias is None for bias in call.biases)):
        return _finished(_run_on_peers(call, spec, operands), steps, arrays)
    spec = spec.changed(epilogue=(Bias(), *steps))
    shapes = {Residual.operand: problem.results()[0].shape, Norm.operand: (-1,)}
    for name, given in arrays.items():
        operands[name] = [array.reshape(shapes.get(name, array.shape)) for array in given]
    ys = primitive.bind(spec, operands)[: -1 if problem.kind.gathers else None]
    return Results([y.reshape(call.result_shape(call.ws[0])) for y in ys])


def multiplies_locally(engine: str, depth: Any) -> bool:
    """Whether `run_local` is likely to take the fused kernel, on a card that has it."""
    return engine in ("auto", FUSED.name) and isinstance(depth, int) and depth % 16 == 0


def run_local(call: Call, engine: str) -> list[jax.Array]:
    """An FP8 call without a collective. Unlike XLA, the fused kernel applies scales on the way."""
    group, problem = find_group(call.axes), _problem(call, MATMUL)
    objection = {"auto": FUSED.reluctance, FUSED.name: FUSED.refusal}.get(engine)
    if not objection or objection(problem, group):
        return _with_scales(call).ys
    assert isinstance(group, GroupInfo) and isinstance(problem, Problem)
    return _run_on_peers(call, *_in_kernel_form(call, problem, group, engine)).ys


def finish(
    steps: Sequence[Step],
    ys: list[jax.Array],
    arrays: Mapping[str, Sequence[jax.Array]] = NO_ARRAYS,
) -> list[jax.Array]:
    """Applies them outside the call, whose results a checkpoint may then keep."""
    return epilogue.finish(steps, [*map(checkpoint.saveable, ys)], arrays) if steps else ys


def _finished(
    results: Results, steps: Sequence[Step], arrays: Mapping[str, Sequence[jax.Array]]
) -> Results:
    return results._replace(ys=finish(steps, results.ys, arrays))


def _nothing_to_exchange(call: Call) -> str | None:
    """Such a call is a plain matmul under any engine."""
    if call.collective is None:
        return "there is no collective"
    if call.ranks == 1:
        return f"{describe_axes(call.axes)} has size 1, which leaves nothing to exchange"
    if call.x.size == 0 or all(w.size == 0 for w in call.ws):
        return "an empty operand leaves nothing to exchange"
    return None


def find_group(axes: tuple[Any, ...]) -> GroupInfo | Refusal:
    mesh = jax.sharding.get_abstract_mesh()
    if not set(axes) <= set(mesh.manual_axes):
        return Refusal(
            f"{describe_axes(axes)} names an axis of vmap; our engines work over mesh axes only"
        )
    split = [name for name, size in mesh.shape_tuple if size > 1]
    if automatic := tuple(name for name in split if name not in mesh.manual_axes):
        return Refusal(
            f"the enclosing shard_map leaves {describe_axes(automatic)} to the compiler, which "
            "cannot partition our kernels; map every mesh axis: drop its axis_names, and move "
            "any vmap over a sharded dimension inside it",
            mendable=True,
        )
    return (
        state.find(mesh.shape_tuple, axes)
        or state.find(mesh.shape_tuple, tuple(name for name in axes if name in split))
        or Refusal(
            f"no peer group is open along {describe_axes(axes)} of mesh {dict(mesh.shape)}; "
            f"call jax_overlap.initialize(mesh, {describe_axes(axes)}) on every process first",
            mendable=True,
        )
    )


def _kernel_shapes(call: Call) -> tuple[tuple[int, int, int], list[tuple[int, int]]]:
    """x as `[outer, rows, K]`, with `axis` major in `rows`, and each weight as `[K, N]`."""
    shape, axis, free = call.x.shape, 0 if call.hidden else call.axis, call.free
    x = (math.prod(shape[:axis]), math.prod(shape[axis:free]), math.prod(shape[free:]))
    k = math.prod(call.whole_x_shape[free:])
    return x, [(k, math.prod(w.shape[call.contract :])) for w in call.ws]


def _widens(call: Call) -> bool:
    wanted = call.preferred_element_type
    narrow = call.scaled or call.x.dtype in (jnp.bfloat16, jnp.float16)
    return bool(narrow) and wanted is not None and jnp.dtype(wanted) == jnp.float32


def _scalings(call: Call) -> tuple[str, str] | Refusal:
    x, *ws = call.scaled
    result = jnp.dtype(call.preferred_element_type).name
    if result not in ("bfloat16", "float16", "float32"):
        return Refusal(
            f"our engines return 16 or 32 bits from FP8, not {result}; drop preferred_element_type"
        )
    if len({w.values.dtype for w in ws}) > 1:
        return Refusal("the weights are in both kinds of FP8; make one call for each kind")
    of_x, of_w = (
        scaling.scaling_of([x], call.free, True),
        scaling.scaling_of(ws, call.contract, False),
    )
    if of_x is None or of_w is None:
        return Refusal(
            "our engines take a scale for a whole operand, for each row of x or column of w, or "
            f"for blocks of 1 x 128 and 128 x 128, and {'w' if of_x else 'x'}_scale is finer; "
            "coarsen it"
        )
    return of_x, of_w


def _dtype_refusal(call: Call) -> Refusal | None:
    dtype, result = call.x.dtype, call.preferred_element_type
    if mixed := [w.dtype for w in call.ws if w.dtype != dtype]:
        return Refusal(f"x is {dtype} but w is {mixed[0]}; pass dtype= to cast them to one type")
    if scaling.is_fp8(dtype):
        return Refusal(
            f"our engines return no {dtype}; pass a scale, or preferred_element_type=jnp.bfloat16"
        )
    if result is not None and jnp.dtype(result) != dtype and not _widens(call):
        return Refusal(
            f"our engines return their operands' dtype, {dtype}, or float32 from 16 bits, not "
            f"preferred_element_type={jnp.dtype(result)}; drop it, as they accumulate in float32"
        )
    return None


def _problem(call: Call, kind: Kind | None) -> Problem | Refusal:
    """The call in the kernels' form, or why it has none."""
    dtype = call.x.dtype
    scalings = _scalings(call) if call.scaled else _dtype_refusal(call) or ("none", "none")
    if isinstance(scalings, Refusal):
        return scalings
    precision = precisions.resolve(call.precision, dtype)
    if isinstance(precision, Refusal):
        return precision
    operands = (call.x, *call.ws)
    if not all(isinstance(size, int) for v in operands for size in v.shape):
        return SYMBOLIC
    axes, *others = {call.product_varying(w) for w in call.ws}
    if others:
        return Refusal("the weights vary over different mesh axes; make one call for each kind")
    if not all(varying.is_plain(v, axes) for v in operands):
        return Refusal(
            "our engines take no operand that stays reduced or unreduced over a mesh axis; "
            "make it vary with lax.pcast"
        )
    assert kind is not None
    (x, ws), fp8 = _kernel_shapes(call), bool(call.scaled)
    weights = [jax.ShapeDtypeStruct(w[::-1] if fp8 else w, call.ws[0].dtype) for w in ws]
    return Problem.of(
        kind,
        call.ranks,
        {"x": [jax.ShapeDtypeStruct(x, dtype)], "w": weights},
        transposed=fp8,  # Hopper multiplies FP8 only where K is contiguous.
        tf32=precisions.allows_tf32(precision),
        hidden=call.hidden,
        result=call.preferred_element_type,
        drops_gathered=not fp8,  # Which of an FP8 call's results are read shows later.
        x_scaling=scalings[0],
        w_scaling=scalings[1],
        promotes=precisions.promotes(precision),
    )


def kernel_adds(call: Call, w: jax.Array, bias: jax.Array | None) -> bool:
    """Whether the kernel's epilogue gives the same answer as adding `bias` afterwards."""
    dtype = call.preferred_element_type if call.scaled else call.x.dtype
    if bias is None or bias.dtype != dtype or bias.shape != call.feature_shape(w):
        return False
    if _widens(call):
        return False
    # An all-reduce gives every rank the same bits, so its bias must be known to be the same too.
    if call.kind and not call.kind.moves_rows and not jax_tracing.checks_vma():
        return False
    return varying.is_plain(bias, call.result_varying(w))


def _in_kernel_form(
    call: Call, problem: Problem, group: GroupInfo, engine: str
) -> tuple[Spec, dict[str, list[jax.Array]]]:
    precision = precisions.resolve(call.precision, call.x.dtype)
    assert not isinstance(precision, Refusal)
    spec = Spec(
        problem, call.axes, group, engine, call.save_gathered, precision, explain.current_note()
    )
    x_shape, w_shapes = _kernel_shapes(call)
    inside = all(kernel_adds(call, w, b) for w, b in zip(call.ws, call.biases, strict=True))
    ws = [w.reshape(shape) for w, shape in zip(call.ws, w_shapes, strict=True)]
    operands = {
        "x": [call.x.reshape(x_shape)],
        "w": [w.T for w in ws] if problem.transposed else ws,
        "bias": [bias.ravel() for bias in call.biases if inside and bias is not None],
    }
    if (of_x := problem.x_scaling) != "none":
        operands["x_scale"] = [scaling.kernel_scale(call.scaled[0], of_x, call.free, True)]
    if (of_w := problem.w_scaling) != "none":
        scaled = call.scaled[1:]
        operands["w_scale"] = [scaling.kernel_scale(w, of_w, call.contract, False) for w in scaled]
    return spec, operands


def _run_on_peers(call: Call, spec: Spec, operands: dict[str, list[jax.Array]]) -> Results:
    results = primitive.bind(spec.changed(epilogue=(Bias(),)), operands)
    ys = [
        add_bias(y.reshape(call.result_shape(w)), None if operands["bias"] else bias)
        for y, w, bias in zip(results, call.ws, call.biases, strict=False)
    ]
    if not (call.scaled and spec.problem.kind.gathers):
        return Results(ys, *call.scaled[:1])
    gathered, scale, *_ = *results[len(ys) :], None
    return Results(ys, scaling.scaled_x(gathered.reshape(*ys[0].shape[: call.free], -1), scale))


def _run_on_xla(call: Call, reason: str) -> Results:
    _, w_shapes = _kernel_shapes(call)
    explanation = explain.Explanation(
        call.collective,
        call.axes,
        call.ranks,
        math.prod(call.whole_x_shape[: call.free]),
        tuple(n for _, n in w_shapes),
        w_shapes[0][0],
        call.x.dtype.name,
        FALLBACK.name,
        explain.with_note(explain.current_note(), reason),
        hidden=call.hidden,
        widens=_widens(call),
    )
    (first, *rest), taken = _with_scales(call) if call.scaled else (_with_lax(call), None)
    return Results([explain.mark(first, explanation), *rest], taken)


def _with_scales(call: Call) -> Results:
    exchange = xla.Exchange(call.kind, call.axes, call.ranks, call.axis)
    x, arithmetic = (
        exchange.scaled_before(call.scaled[0]),
        (call.precision, call.preferred_element_type),
    )
    products = (scaling.product(x, w, call.contract, *arithmetic) for w in call.scaled[1:])
    pairs = zip(products, call.biases, strict=True)
    return Results([add_bias(exchange.after(y), bias) for y, bias in pairs], x)


def _with_lax(call: Call) -> list[jax.Array]:
    """On the arrays as they were given, so that JAX's own rules transform it."""
    exchange = xla.Exchange(call.kind, call.axes, call.ranks, call.axis)
    gathers = bool(call.kind and call.kind.gathers)
    dot = functools.partial(
        jnp.tensordot,
        axes=call.contract,
        precision=call.precision,
        preferred_element_type=call.preferred_element_type,
    )

    def results(x: jax.Array, ws: Sequence[jax.Array], biases: Any) -> list[jax.Array]:
        x = exchange.before(x)
        x = checkpoint.saveable(x) if gathers and call.save_gathered else x
        return [add_bias(exchange.after(dot(x, w)), b) for w, b in zip(ws, biases, strict=True)]

    regathers = gathers and not call.save_gathered and call.ranks > 1
    return (jax.checkpoint(results) if regathers else results)(call.x, call.ws, call.biases)
