"""The two ops of a mixture of experts: their arguments, and each as the other's dx."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_overlap._base import varying
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice
from jax_overlap._engines.epilogue import Step, finish
from jax_overlap._engines.kinds import COMBINE, DISPATCH, ROWS_BY_TOKENS, TOKENS_BY_ROWS, Kind
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.routing import Routing, expression, gated
from jax_overlap._op import checkpoint, dispatch, explain, primitive
from jax_overlap._op.arguments import as_array, as_integer, resolve_axes

_Routing = tuple[jax.Array, jax.Array]
"""The rows and the group sizes, as the user gave them."""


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
    return dispatch_tokens(x, w, rows, group_sizes, axis_name=axis_name, engine=engine)


def dispatch_tokens(
    x: Any, w: Any, rows: Any, group_sizes: Any, *steps: Step, axis_name: Any, engine: str
) -> jax.Array:
    """`all_gather_ragged_dot`, and then `steps`, which must keep zeros."""
    name = "all_gather_ragged_dot"
    choice.check_name(engine)
    axes = resolve_axes(axis_name, name)
    x, w = _operands("x", x, w)
    form, routing = _Form(*axes, engine, len(x)), _routing(rows, group_sizes, len(w))
    if repeated := varying.repeated(x, form.axes):
        raise ValueError(
            f"{name} needs x to vary over {describe_axes(repeated)}, but it is the "
            "same on all those devices, so its tokens would be repeated; shard them in in_specs"
        )
    with jax.named_scope(name):
        operands = form.alike(x, w, routing)
        if steps:
            return _dispatch_then(form, steps, *operands)
        return checkpoint.saveable(_dispatch(form, *operands))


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
    form, routing = _Form(*axes, engine, tokens), _routing(rows, group_sizes, len(w))
    gates = jnp.ones(len(h)) if gates is None else as_array("gates", gates)
    for label, shape in ("h", h.shape[:1]), ("gates", gates.shape):
        if shape != routing[0].shape:
            raise ValueError(
                f"rows has the shape {routing[0].shape} on this device, and {label} has "
                f"{shape}; give {label} one entry for each row"
            )
    with jax.named_scope(name):
        operands = form.alike(h, w, gates.astype(_sum_dtype(h)), routing)
        return checkpoint.saveable(_combine(form, *operands))


@dataclasses.dataclass(frozen=True)
class _Form:
    axes: tuple[Any, ...]
    ranks: int
    engine: str
    tokens: int
    """Of each rank."""
    transposed: bool = False
    """The weight is stored `[experts, N, K]`."""

    @property
    def flipped(self) -> _Form:
        return dataclasses.replace(self, transposed=not self.transposed)

    def alike(self, *operands: Any) -> Any:
        """Makes them vary over the same axes, which is where their gradients are summed."""
        axes = varying.of(*jax.tree.leaves(operands)) | varying.manual(self.axes)
        return jax.tree.map(lambda operand: varying.cast(operand, axes), operands)

    def run(
        self,
        kind: Kind,
        x: jax.Array,
        w: jax.Array,
        routing: _Routing,
        *gates: jax.Array,
        steps: tuple[Step, ...] = (),
    ) -> list[jax.Array]:
        operands: dict[str, Sequence[jax.Array]]
        operands = {"x": [x], "w": [w], "rows": routing[:1], "sizes": routing[1:], "gates": gates}
        transposed = self.transposed and not kind.local
        problem = Problem.of(
            kind, self.ranks, operands, transposed=transposed, tokens=self.tokens, epilogue=steps
        )
        sizes = problem.tokens, problem.rows, problem.experts, *problem.n, *problem.k
        group = dispatch.find_group(self.axes)
        if self.ranks == 1 or 0 in sizes:
            chosen = choice.Choice.fallback("there is nothing to exchange")
        else:
            fixed = all(isinstance(size, int) for size in sizes)
            chosen = choice.choose(self.engine, problem if fixed else dispatch.SYMBOLIC, group)
        if chosen.on_peers:
            assert isinstance(group, GroupInfo)
            spec = primitive.Spec(
                problem, self.axes, group, self.engine, note=explain.current_note()
            )
            operands |= {name: [*map(_as_int32, operands[name])] for name in ("rows", "sizes")}
            return primitive.bind(spec, operands)
        if jax_tracing.traces_for_gpu():
            chosen.warn_if_mendable(grouped=True)
        first, *rest = expression(problem, self.axes, operands)
        found = explain.Explanation.of(problem, self.axes, chosen, explain.current_note())
        first = first if kind.local else explain.mark(first, found)
        return [*finish(steps, [first], operands), *rest]

    def weight_gradient(
        self, by_token: jax.Array, by_row: jax.Array, routing: _Routing, tokens_enter: bool
    ) -> jax.Array:
        """Of a matmul whose input is the tokens and whose result is the rows, or the reverse."""
        if tokens_enter != self.transposed:
            return self.run(TOKENS_BY_ROWS, by_token, by_row, routing)[0]
        return self.run(ROWS_BY_TOKENS, by_row, by_token, routing)[0]


def _operands(name: str, x: Any, w: Any) -> tuple[jax.Array, jax.Array]:
    x, w = as_array(name, x), as_array("w", w)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1] or not len(w):
        raise ValueError(
            f"{name} is {x.shape} and w is {w.shape} on this device; pass {name} as [rows, K] and "
            "w as [experts, K, N], with at least one expert, and shard their K alike"
        )
    if not jnp.issubdtype(dtype := jnp.result_type(x, w), jnp.floating):
        raise TypeError(f"{name} and w are {dtype}; cast them to a floating-point type")
    return x.astype(dtype), w.astype(dtype)


def _routing(rows: Any, group_sizes: Any, experts: int) -> _Routing:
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


def _as_int32(values: jax.Array) -> jax.Array:
    """No int64 wraps round into range."""
    return values if values.dtype == jnp.int32 else values.clip(-1, 2**31 - 1).astype(jnp.int32)


def _sum_dtype(x: jax.Array) -> Any:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(form: _Form, x: jax.Array, w: jax.Array, routing: _Routing) -> jax.Array:
    return _dispatch_forward(form, x, w, routing)[0]


def _dispatch_forward(
    form: _Form, x: jax.Array, w: jax.Array, routing: _Routing
) -> tuple[jax.Array, Any]:
    # Its rows are not kept, since they hold each token once for each of its experts.
    y, gathered = form.run(DISPATCH, x, w, routing)
    return y, (checkpoint.saveable(gathered), w, routing)


def _dispatch_backward(form: _Form, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    gathered, w, routing = saved
    gates = jnp.ones(len(dy), _sum_dtype(dy))
    with explain.note("a derivative"):
        dx = _combine(form.flipped, *form.alike(dy, w, gates, routing))
        return dx, form.weight_gradient(gathered, dy, routing, tokens_enter=True), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _dispatch_then(form: _Form, steps: tuple[Step, ...], *operands: Any) -> jax.Array:
    return form.run(DISPATCH, *operands, steps=steps)[0]


def _dispatch_then_forward(form: _Form, steps: tuple[Step, ...], *operands: Any) -> Any:
    # The steps run apart, since their derivatives need the product.
    y, saved = _dispatch_forward(form, *operands)
    y = checkpoint.saveable(y)
    return finish(steps, [y], {})[0], (y, saved)


def _dispatch_then_backward(form: _Form, steps: tuple[Step, ...], kept: Any, dh: jax.Array) -> Any:
    y, saved = kept
    (dy,) = jax.vjp(lambda y: finish(steps, [y], {})[0], y)[1](dh)
    return _dispatch_backward(form, saved, dy)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(
    form: _Form, h: jax.Array, w: jax.Array, gates: jax.Array, routing: _Routing
) -> jax.Array:
    return form.run(COMBINE, h, w, routing, gates)[0]


def _combine_forward(form: _Form, *operands: Any) -> tuple[jax.Array, Any]:
    return _combine(form, *operands), operands


def _combine_backward(form: _Form, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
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
_dispatch_then.defvjp(_dispatch_then_forward, _dispatch_then_backward)
_combine.defvjp(_combine_forward, _combine_backward)
