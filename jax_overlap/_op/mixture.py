"""`mixture_of_experts`: from the chosen experts and their gates to a layer's result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_overlap._base import varying
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.names import check_one_of
from jax_overlap._engines import choice
from jax_overlap._engines.epilogue import ACTIVATIONS, Activation
from jax_overlap._engines.kinds import COMBINE, DISPATCH
from jax_overlap._engines.routing import gated
from jax_overlap._op import checkpoint, explain
from jax_overlap._op.arguments import as_array, resolve_axes
from jax_overlap._op.grouped import Form, in_one_float_type, require_own_tokens, sum_dtype
from jax_overlap._op.rounds import NONE, Round, Rounds

SPLITS = "features", "experts"
_NAME = "mixture_of_experts"


def mixture_of_experts(
    x: ArrayLike,
    chosen: ArrayLike,
    gates: ArrayLike,
    gate_up: ArrayLike,
    down: ArrayLike,
    *,
    axis_name: str | Sequence[str],
    split: str = "experts",
    activation: str = "silu",
    shared_tokens: bool = False,
    engine: str = "auto",
) -> jax.Array:
    """A layer of gated experts, after any router. Call it inside `jax.shard_map`.

    A token's result is the sum over its choices of `gate * expert(x)`, where an expert computes
    `(activation(x @ gate_up[:, 0]) * (x @ gate_up[:, 1])) @ down`. No token is dropped.

    Args:
        x: `[tokens, K]`, this rank's tokens.
        chosen: `[tokens, top_k]`, int32. It counts all ranks' experts, and -1 means none. Any other
            expert that does not exist is a fault of the group on our kernel, and gives NaN on XLA.
        gates: `[tokens, top_k]`.
        gate_up: `[experts, K, 2, F]`, this rank's shard.
        down: `[experts, F, N]`, this rank's shard.
        axis_name: The mesh axis, or a tuple of them, major first.
        split: With `"experts"` each rank has whole experts, and with `"features"` its share of F.
        activation: As in `collective_mlp`.
        shared_tokens: Every rank passes and gets all tokens, as in decoding.
        engine: As in `all_gather_ragged_dot`.

    Returns:
        `[tokens, N]`.
    """
    choice.check_name(engine)
    check_one_of("split", split, SPLITS)
    check_one_of("activation", activation, ACTIVATIONS)
    axes, ranks = resolve_axes(axis_name, _NAME)
    x, gate_up, down = _operands(x, gate_up, down)
    chosen, gates = _choices(chosen, gates, x)
    if shared_tokens:
        _require_shared(axes, x=x, chosen=chosen, gates=gates)
    else:
        require_own_tokens(_NAME, x, axes, ", or pass shared_tokens=True")
    here, hidden, _ = down.shape
    tokens = len(x)
    if not chosen.size:  # XLA gathers no empty array.
        return jnp.zeros_like(x, shape=(tokens, down.shape[2]))
    form = Form(axes, ranks, engine, -(-tokens // ranks) if shared_tokens else tokens)
    rounds = Rounds(form, chosen.shape[1], here, split == "experts", 2 * hidden * x.dtype.itemsize)
    gate_up = gate_up.reshape(here, x.shape[1], 2 * hidden)
    with jax.named_scope(_NAME):
        x, chosen, gates, *weights = form.alike(x, chosen, gates, gate_up, down)
        if shared_tokens:
            x, chosen, gates = _own_share(rounds, x, chosen, gates)
        else:
            chosen, gates = (lax.all_gather(each, axes, tiled=True) for each in (chosen, gates))
        arrays = _Arrays(x, jnp.ravel(gates), *weights)
        y = _mixture(rounds, Activation(activation, gated=True), arrays, chosen)
        return checkpoint.saveable(_all_shares(form, y)[:tokens] if shared_tokens else y)


def _operands(x: Any, gate_up: Any, down: Any) -> list[jax.Array]:
    x, gate_up, down = as_array("x", x), as_array("gate_up", gate_up), as_array("down", down)
    fits = x.ndim == 2 and down.ndim == 3 and len(down) > 0
    if not fits or gate_up.shape != (len(down), x.shape[1], 2, down.shape[1]):
        raise ValueError(
            f"x is {x.shape}, gate_up is {gate_up.shape} and down is {down.shape} on this device; "
            "pass them as [tokens, K], [experts, K, 2, F] and [experts, F, N], with at least one "
            "expert, and shard both weights alike"
        )
    return in_one_float_type("x, gate_up and down", x, gate_up, down)


def _choices(chosen: Any, gates: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    chosen, gates = as_array("chosen", chosen), as_array("gates", gates)
    if chosen.dtype not in (jnp.int32, jnp.int64):
        raise TypeError(f"chosen is {chosen.dtype}; pass the experts' numbers as int32")
    if chosen.ndim != 2 or chosen.shape != gates.shape or len(chosen) != len(x):
        raise ValueError(
            f"chosen is {chosen.shape}, gates is {gates.shape} and x is {x.shape} on this device; "
            "pass chosen and gates as [tokens, top_k], and shard all three alike"
        )
    # No int64 wraps round into range.
    return chosen.clip(NONE - 1, 2**31 - 1).astype(jnp.int32), gates.astype(sum_dtype(x))


def _require_shared(axes: tuple[Any, ...], **arrays: jax.Array) -> None:
    for name, array in arrays.items():
        if split := tuple(a for a in axes if a in varying.of(array) and lax.axis_size(a) > 1):
            raise ValueError(
                f"shared_tokens=True needs the same {name} on every rank, but it varies over "
                f"{describe_axes(split)}; leave that out of its in_specs, or drop shared_tokens"
            )


def _own_share(rounds: Rounds, x: jax.Array, chosen: jax.Array, gates: jax.Array) -> Any:
    """Of x alone. Each rank routes all the tokens by itself."""
    form = rounds.form

    def padded(array: jax.Array, value: int = 0) -> jax.Array:
        missing = form.ranks * form.tokens - len(array)
        return jnp.pad(array, ((0, missing), (0, 0)), constant_values=value)

    def own(array: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, lax.axis_index(form.axes) * form.tokens, form.tokens)

    chosen = padded(chosen, NONE)
    if rounds.may_repeat:  # Routers that differ in a last bit must not differ in their rounds.
        chosen = lax.all_gather(own(chosen), form.axes, tiled=True)
    return own(padded(x)), chosen, padded(gates)


def _all_shares(form: Form, y: jax.Array) -> jax.Array:
    start = lax.axis_index(form.axes) * form.tokens
    zeros = jnp.tile(jnp.zeros_like(y), (form.ranks, 1))
    return lax.psum(lax.dynamic_update_slice_in_dim(zeros, y, start, 0), form.axes)


class _Arrays(NamedTuple):
    """Those that have a gradient."""

    x: jax.Array
    gates: jax.Array
    """Of all ranks' choices."""
    gate_up: jax.Array
    down: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixture(rounds: Rounds, step: Activation, arrays: _Arrays, chosen: jax.Array) -> jax.Array:
    def result(own: Round) -> jax.Array:
        h, _ = rounds.form.run(DISPATCH, arrays.x, arrays.gate_up, own.rows, steps=(step,))
        return _combined(rounds.form, arrays, own, h)

    first = rounds.first(chosen)
    return rounds.after(first, chosen, lambda own, y: y + result(own), result(first))


def _forward(rounds: Rounds, step: Activation, arrays: _Arrays, chosen: jax.Array) -> Any:
    """It keeps the first round's products. The backward pass computes those of the others again."""

    def add(own: Round, y: jax.Array) -> jax.Array:
        products, _ = _dispatched(rounds.form, arrays, own)
        return y + _combined(rounds.form, arrays, own, _hidden(step, products))

    first = rounds.first(chosen)
    kept = [*map(checkpoint.saveable, _dispatched(rounds.form, arrays, first))]
    y = _combined(rounds.form, arrays, first, _hidden(step, kept[0]))
    return rounds.after(first, chosen, add, y), (arrays, chosen, first, kept)


def _backward(rounds: Rounds, step: Activation, saved: Any, dy: jax.Array) -> Any:
    form, (arrays, chosen, first, kept) = rounds.form, saved

    def add(own: Round, sums: _Arrays) -> _Arrays:
        terms = _gradients(form, step, arrays, own, dy, *_dispatched(form, arrays, own))
        return _Arrays(*map(jnp.add, sums, terms))

    with explain.note("a derivative"):
        sums = _gradients(form, step, arrays, first, dy, *kept)
        return rounds.after(first, chosen, add, sums), None


_mixture.defvjp(_forward, _backward)


def _dispatched(form: Form, arrays: _Arrays, own: Round) -> list[jax.Array]:
    """The activation's inputs, and the gathered x."""
    return form.run(DISPATCH, arrays.x, arrays.gate_up, own.rows)


def _hidden(step: Activation, products: jax.Array) -> jax.Array:
    return step.apply([products.astype(sum_dtype(products))], ())[0]


def _combined(form: Form, arrays: _Arrays, own: Round, h: jax.Array) -> jax.Array:
    h = h.astype(arrays.x.dtype)
    return form.run(COMBINE, h, arrays.down, own.rows, arrays.gates[own.places])[0]


def _gradients(
    form: Form,
    step: Activation,
    arrays: _Arrays,
    own: Round,
    dy: jax.Array,
    products: jax.Array,
    gathered: jax.Array,
) -> _Arrays:
    """The gates join the hidden values, so that one pass over those serves all four."""
    gates = arrays.gates[own.places]
    ungated, gathered_dy = form.flipped.run(DISPATCH, dy, arrays.down, own.rows)
    h, pullback = jax.vjp(functools.partial(_hidden, step), products)
    (dproducts,) = pullback(gated(gates, ungated))
    dgates = jnp.where(own.is_used, (h * ungated.astype(h.dtype)).sum(1), 0)
    by_row = gated(gates, h).astype(dy.dtype)
    return _Arrays(
        form.flipped.run(COMBINE, dproducts, arrays.gate_up, own.rows, jnp.ones_like(gates))[0],
        jnp.zeros_like(arrays.gates).at[own.places].set(dgates, unique_indices=True),
        form.weight_gradient(gathered, dproducts, own.rows, tokens_enter=True),
        form.weight_gradient(gathered_dy, by_row, own.rows, tokens_enter=False),
    )
