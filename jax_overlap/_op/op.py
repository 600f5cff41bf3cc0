"""`collective_matmul`: checks a call, chooses its engine and hands it over."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_overlap._base import compat, state, varying
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.state import GroupInfo, Refusal
from jax_overlap._engines import choice, xla
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.registry import FALLBACK
from jax_overlap._op import (
    arguments,
    checkpoint,
    explain,
    gradients,  # noqa: F401 (registers the primitive's derivatives)
    primitive,
)
from jax_overlap._op import precision as precisions
from jax_overlap._op.arguments import Call


def collective_matmul(
    x: ArrayLike,
    w: ArrayLike | Sequence[ArrayLike],
    *,
    axis_name: str | Sequence[str],
    collective: str | None,
    axis: int | None = None,
    contract: int = 1,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    engine: str = "auto",
    save_gathered: bool = True,
) -> Any:
    """A matmul and its collective in one step. Call it on local shards, inside `jax.shard_map`.

    With `dot(x, w) = jnp.tensordot(x, w, contract)`, each `collective` equals:

        "all_gather"      dot(lax.all_gather(x, axis_name, axis=axis, tiled=True), w) + bias
        "reduce_scatter"  lax.psum_scatter(dot(x, w), axis_name, scatter_dimension=axis,
                                           tiled=True) + bias
        "all_reduce"      lax.psum(dot(x, w), axis_name) + bias
        None              dot(x, w) + bias

    Args:
        x: `[*leading, *contracted]`.
        w: `[*contracted, *features]`. For `"all_gather"` and `None` it may be a tuple of weights,
            which share one gather.
        axis_name: The mesh axis, or a tuple of them, major first.
        collective: One of the four above.
        axis: The leading dimension of `x` to gather or scatter; by default the last of them.
            Its first contracted dimension splits the hidden dimension instead: a gather then takes
            a `w` with the whole of it, and a reduce-scatter splits the result's first feature.
        contract: How many dimensions are contracted.
        bias: `[*features]`, or anything that broadcasts against the result. With a tuple of
            weights, a tuple of the same length, whose entries may be `None`.
        dtype: Casts `x`, `w` and `bias`. Their gradients are summed over other mesh axes in
            their own dtypes.
        precision: As in `lax.dot_general`. In float32, all levels but `HIGHEST` allow TF32.
        preferred_element_type: As in `lax.dot_general`. Our engines serve float32 results of
            16-bit operands.
        engine: `"auto"` takes the fastest that can serve. `"fused"`, `"pipelined"` and `"xla"`
            name one, which raises where it cannot serve.
        save_gathered: If false, the backward pass of `"all_gather"` gathers `x` again rather than
            keeping the gathered copy.

    Returns:
        `[*leading, *features]` with `axis` gathered or scattered; a tuple of them if `w` is one.
    """
    choice.check_name(engine)
    call = arguments.check(
        x,
        w,
        bias,
        axis_name=axis_name,
        collective=collective,
        axis=axis,
        contract=contract,
        precision=precision,
        preferred_element_type=preferred_element_type,
        save_gathered=save_gathered,
    )
    with jax.named_scope(f"{collective or 'local'}_matmul"):
        if dtype is not None:
            call = _cast(call, dtype)
        ys = tuple(checkpoint.saveable(y) for y in _run(call, engine))
    return ys if isinstance(w, tuple | list) else ys[0]


def _cast(call: Call, dtype: DTypeLike) -> Call:
    """Operands are made to vary before the cast, so their gradients are summed after undoing it."""

    def cast(value: jax.Array, axes: frozenset[Any]) -> jax.Array:
        return varying.cast(value, axes).astype(dtype)

    return dataclasses.replace(
        call,
        x=cast(call.x, frozenset.intersection(*map(call.product_varying, call.ws))),
        ws=tuple(cast(w, call.product_varying(w)) for w in call.ws),
        biases=tuple(
            None if bias is None else cast(bias, call.result_varying(w))
            for w, bias in zip(call.ws, call.biases, strict=True)
        ),
    )


def _run(call: Call, engine: str) -> list[jax.Array]:
    if reason := _nothing_to_exchange(call):
        return _run_on_xla(call, reason)
    group = _find_group(call.axes)
    chosen = choice.choose(engine, _problem(call), group)
    if chosen.on_peers:
        assert isinstance(group, GroupInfo)
        return _run_on_peers(call, group, engine)
    if compat.traces_for_gpu():
        chosen.warn_if_mendable()
    return _run_on_xla(call, chosen.reason)


def _nothing_to_exchange(call: Call) -> str | None:
    """Such a call is a plain matmul under any engine."""
    if call.collective is None:
        return "there is no collective"
    if call.ranks == 1:
        return f"{describe_axes(call.axes)} has size 1, which leaves nothing to exchange"
    if call.x.size == 0 or all(w.size == 0 for w in call.ws):
        return "an empty operand leaves nothing to exchange"
    return None


def _find_group(axes: tuple[Any, ...]) -> GroupInfo | Refusal:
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
    narrow = call.x.dtype in (jnp.bfloat16, jnp.float16)
    return narrow and wanted is not None and jnp.dtype(wanted) == jnp.float32


def _problem(call: Call) -> Problem | Refusal:
    """The call in the kernels' form, or why it has none."""
    dtype = call.x.dtype
    if mixed := [w.dtype for w in call.ws if w.dtype != dtype]:
        return Refusal(f"x is {dtype} but w is {mixed[0]}; pass dtype= to cast them to one type")
    result = call.preferred_element_type
    if result is not None and jnp.dtype(result) != dtype and not _widens(call):
        return Refusal(
            f"our engines return their operands' dtype, {dtype}, or float32 from 16 bits, not "
            f"preferred_element_type={jnp.dtype(result)}; drop it, as they accumulate in float32"
        )
    precision = precisions.resolve(call.precision, dtype)
    if isinstance(precision, Refusal):
        return precision
    operands = (call.x, *call.ws)
    if not all(isinstance(size, int) for v in operands for size in v.shape):
        return Refusal("our engines need fixed shapes, not symbolic ones; export each shape")
    axes, *others = {call.product_varying(w) for w in call.ws}
    if others:
        return Refusal("the weights vary over different mesh axes; make one call for each kind")
    if not all(varying.is_plain(v, axes) for v in operands):
        return Refusal(
            "our engines take no operand that stays reduced or unreduced over a mesh axis; "
            "make it vary with lax.pcast"
        )
    assert call.collective is not None
    x, ws = _kernel_shapes(call)
    return Problem.of(
        call.collective,
        call.ranks,
        [jax.ShapeDtypeStruct(x, dtype)],
        [jax.ShapeDtypeStruct(w, dtype) for w in ws],
        tf32=precisions.allows_tf32(precision),
        hidden=call.hidden,
        result=result,
        drops_gathered=True,
    )


def _kernel_adds(call: Call, w: jax.Array, bias: jax.Array | None) -> bool:
    """Whether the kernel's epilogue gives the same answer as adding `bias` afterwards."""
    if bias is None or bias.dtype != call.x.dtype or bias.shape != call.feature_shape(w):
        return False
    if _widens(call):
        return False
    # An all-reduce gives every rank the same bits, so its bias must be known to be the same too.
    if call.kind and not call.kind.moves_rows and not compat.checks_vma():
        return False
    return varying.is_plain(bias, call.result_varying(w))


def _run_on_peers(call: Call, group: GroupInfo, engine: str) -> list[jax.Array]:
    precision = precisions.resolve(call.precision, call.x.dtype)
    assert call.collective is not None and not isinstance(precision, Refusal)
    spec = primitive.Spec(
        call.collective,
        call.axes,
        group,
        engine,
        call.save_gathered,
        precision=precision,
        note=explain.current_note(),
        hidden=call.hidden,
        widens=_widens(call),
        drops_gathered=True,
    )
    x_shape, w_shapes = _kernel_shapes(call)
    inside = all(_kernel_adds(call, w, b) for w, b in zip(call.ws, call.biases, strict=True))
    ys = primitive.bind(
        spec,
        [call.x.reshape(x_shape)],
        [w.reshape(shape) for w, shape in zip(call.ws, w_shapes, strict=True)],
        [bias.ravel() for bias in call.biases if inside and bias is not None],
    )
    return [
        xla.add_bias(y.reshape(call.result_shape(w)), None if inside else bias)
        for y, w, bias in zip(ys, call.ws, call.biases, strict=False)
    ]


def _run_on_xla(call: Call, reason: str) -> list[jax.Array]:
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
    first, *rest = _with_lax(call)
    return [explain.mark(first, explanation), *rest]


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
        def multiply(x: jax.Array) -> list[jax.Array]:
            x = checkpoint.saveable(x) if gathers and call.save_gathered else x
            return [dot(x, w) for w in ws]

        return xla.expression(exchange, [x], multiply, biases)[0]

    regathers = gathers and not call.save_gathered and call.ranks > 1
    return (jax.checkpoint(results) if regathers else results)(call.x, call.ws, call.biases)
