"""A few shared tokens that choose nearly every expert between them, as two dense matmuls.

A tile multiplies 128 rows however few it fills, so giving each expert a row for every token costs
nothing. The rows then need no index, and the second matmul sums over the experts and the ranks.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base.limits import TILE_ROWS
from jax_overlap._engines.epilogue import Activation
from jax_overlap._engines.kinds import RAGGED
from jax_overlap._op.op import collective_matmul
from jax_overlap._op.rounds import Rounds

_FEWEST_CHOICES = 4
"""For each expert, on average. Even routing then leaves out one expert in fifty."""


def pays(rounds: Rounds) -> bool:
    tokens = rounds.form.tokens
    few = isinstance(tokens, int) and tokens <= TILE_ROWS
    return few and tokens * rounds.top_k >= _FEWEST_CHOICES * rounds.experts


def mixture(
    rounds: Rounds,
    step: Activation,
    x: jax.Array,
    chosen: jax.Array,
    gates: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
) -> jax.Array:
    """`gate_up` is `[experts, K, 2 * F]`. The row of a token that did not choose an expert is 0."""
    picks = rounds.own(chosen)[None] == jnp.arange(rounds.here, dtype=jnp.int32)[:, None, None]
    weights = jnp.where(picks, gates, 0).sum(2, keepdims=True)
    # XLA would otherwise go through a token's choices again for every hidden value.
    used, weights = lax.optimization_barrier((picks.any(2, keepdims=True), weights))
    (h,) = step.apply([_products(used, x, gate_up).astype(gates.dtype)], ())
    h *= weights + _zero_or_fault(rounds, chosen, x).astype(gates.dtype)
    return collective_matmul(
        h.astype(x.dtype).swapaxes(0, 1).reshape(len(x), -1),
        down.reshape(-1, down.shape[2]),
        axis_name=rounds.form.axes,
        collective="all_reduce",
        engine=rounds.form.engine,
    )


@jax.custom_jvp
def _products(used: jax.Array, x: jax.Array, gate_up: jax.Array) -> jax.Array:
    """XLA reads a broadcast of x in place, whereas it would write out a select for each expert."""
    return jnp.where(used, jnp.broadcast_to(x, (len(gate_up), *x.shape)) @ gate_up, 0)


@_products.defjvp
def _products_jvp(primals: Any, tangents: Any) -> Any:
    """Here the select comes first, or a token's NaN would reach every expert's gradient."""
    used, *factors = primals
    return jax.jvp(lambda x, w: jnp.where(used, x, 0) @ w, tuple(factors), tuple(tangents[1:]))


def _zero_or_fault(rounds: Rounds, chosen: jax.Array, like: jax.Array) -> jax.Array:
    """Only a grouped call can report an expert that does not exist. This one has no rows."""
    sizes = rounds.faults(chosen).reshape(1)
    w = jnp.zeros_like(like, shape=(1, 8, 8))
    return rounds.form.run(RAGGED, w[0], w, (sizes, sizes))[0][0, 0]
