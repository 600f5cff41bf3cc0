"""The two grouped matmuls as ops: their arguments, and each as the other's dx."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_overlap._engines import choice
from jax_overlap._engines.kinds import COMBINE, DISPATCH
from jax_overlap._engines.routing import Routing, gated
from jax_overlap._op import checkpoint, explain
from jax_overlap._op.arguments import as_array, as_integer, resolve_axes
from jax_overlap._op.grouped import Form, Rows, in_one_float_type, require_own_tokens, sum_dtype


def all_gather_ragged_dot(
    x: ArrayLike,
    w: ArrayLike,
    rows: ArrayLike,
    group_sizes: ArrayLike,
    *,
    axis_name: str | Sequence[str],
    engine: str = "auto",
) -> jax.Array:
    """Sends tokens to their experts, and multiplies. Call it inside `jax.shard_map`.

    It equals `lax.ragged_dot(lax.all_gather(x, axis_name, tiled=True)[rows], w, group_sizes)`.
    Rows past `group_sizes.sum()` are padding, and give zeros. A token out of range, a negative
    size or sizes that sum past `rows` are a fault of the group on our kernel, and give NaN on XLA.

    Args:
        x: `[tokens, K]`, this rank's tokens.
        w: `[experts, K, N]`, this rank's experts, or its slice of each.
        rows: int32. For each row of the result, sorted by expert, its token in the gathered `x`.
        group_sizes: int32. The rows of each expert.
        axis_name: The mesh axis, or a tuple of them, major first.
        engine: `"fused"` takes our kernel, and `"xla"` that expression. `"auto"` takes the kernel
            where it can serve. There, bad routing also fails the peer group.

    Returns:
        `[len(rows), N]`.
    """
    name = "all_gather_ragged_dot"
    choice.check_name(engine)
    axes = resolve_axes(axis_name, name)
    x, w = _operands("x", x, w)
    form, routing = Form(*axes, engine, len(x)), _routing(rows, group_sizes, len(w))
    require_own_tokens(name, x, form.axes)
    with jax.named_scope(name):
        return checkpoint.saveable(_dispatch(form, *form.alike(x, w, routing)))


def ragged_dot_reduce_scatter(
    h: ArrayLike,
    w: ArrayLike,
    rows: ArrayLike,
    group_sizes: ArrayLike,
    *,
    tokens: int,
    gates: ArrayLike | None = None,
    axis_name: str | Sequence[str],
    engine: str = "auto",
) -> jax.Array:
    """Multiplies, and sums each token's rows on the rank that owns it. Call it in `jax.shard_map`.

    With `y = gates[:, None] * lax.ragged_dot(h, w, group_sizes)`, it equals
    `lax.psum_scatter(zeros((ranks * tokens, N)).at[rows].add(y), axis_name, tiled=True)`.
    Padding adds nothing, whatever it holds. Bad routing is a fault of the group on our kernel, and
    gives NaN on every rank on XLA.

    Args:
        h: `[len(rows), K]`, sorted by expert.
        w, rows, group_sizes, axis_name, engine: As in `all_gather_ragged_dot`.
        tokens: How many each rank owns.
        gates: `[len(rows)]`, each row's weight in its token's sum.

    Returns:
        `[tokens, N]`, in the dtype of the product.
    """
    name = "ragged_dot_reduce_scatter"
    choice.check_name(engine)
    axes = resolve_axes(axis_name, name)
    h, w = _operands("h", h, w)
    if (tokens := as_integer("tokens", tokens)) < 0:
        raise ValueError(f"tokens={tokens} is negative; pass how many tokens each rank owns")
    form, routing = Form(*axes, engine, tokens), _routing(rows, group_sizes, len(w))
    gates = jnp.ones(len(h)) if gates is None else as_array("gates", gates)
    for label, shape in ("h", h.shape[:1]), ("gates", gates.shape):
        if shape != routing[0].shape:
            raise ValueError(
                f"rows has the shape {routing[0].shape} on this device, and {label} has "
                f"{shape}; give {label} one entry for each row"
            )
    with jax.named_scope(name):
        operands = form.alike(h, w, gates.astype(sum_dtype(h)), routing)
        return checkpoint.saveable(_combine(form, *operands))


def _operands(name: str, x: Any, w: Any) -> list[jax.Array]:
    x, w = as_array(name, x), as_array("w", w)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1] or not len(w):
        raise ValueError(
            f"{name} is {x.shape} and w is {w.shape} on this device; pass {name} as [rows, K] and "
            "w as [experts, K, N], with at least one expert, and shard their K alike"
        )
    return in_one_float_type(f"{name} and w", x, w)


def _routing(rows: Any, group_sizes: Any, experts: int) -> Rows:
    found = {"rows": as_array("rows", rows), "group_sizes": as_array("group_sizes", group_sizes)}
    for name, value in found.items():
        if value.dtype not in (jnp.int32, jnp.int64) or value.ndim != 1:
            raise ValueError(
                f"{name} is {value.dtype} of shape {value.shape} on this device; pass a vector "
                "of int32"
            )
    if len(found["group_sizes"]) != experts:
        raise ValueError(
            f"group_sizes has {len(found['group_sizes'])} entries on this device, and w has "
            f"{experts} experts; count the rows of this rank's experts alone"
        )
    return found["rows"], found["group_sizes"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(form: Form, x: jax.Array, w: jax.Array, routing: Rows) -> jax.Array:
    return _dispatch_forward(form, x, w, routing)[0]


def _dispatch_forward(
    form: Form, x: jax.Array, w: jax.Array, routing: Rows
) -> tuple[jax.Array, Any]:
    # Its rows are not kept, since they hold each token once for each of its experts.
    y, gathered = form.run(DISPATCH, x, w, routing)
    return y, (checkpoint.saveable(gathered), w, routing)


def _dispatch_backward(form: Form, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    gathered, w, routing = saved
    gates = jnp.ones(len(dy), sum_dtype(dy))
    with explain.note("a derivative"):
        dx = _combine(form.flipped, *form.alike(dy, w, gates, routing))
        return dx, form.weight_gradient(gathered, dy, routing, tokens_enter=True), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(form: Form, h: jax.Array, w: jax.Array, gates: jax.Array, routing: Rows) -> jax.Array:
    return form.run(COMBINE, h, w, routing, gates)[0]


def _combine_forward(form: Form, *operands: Any) -> tuple[jax.Array, Any]:
    return _combine(form, *operands), operands


def _combine_backward(form: Form, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    h, w, gates, routing = saved
    checked = Routing.checked(routing[0], routing[1], form.ranks * form.tokens)
    h, gates = map(checked.without_padding, (h, gates))
    with explain.note("a derivative"):
        ungated, gathered = form.flipped.run(DISPATCH, dy, w, routing)
        by_row = gated(gates, h).astype(h.dtype)
        dw = form.weight_gradient(gathered, by_row, routing, tokens_enter=False)
    dgates = (h.astype(gates.dtype) * ungated.astype(gates.dtype)).sum(1)
    return gated(gates, ungated).astype(h.dtype), dw, dgates, None


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)
_combine.defvjp(_combine_forward, _combine_backward)
