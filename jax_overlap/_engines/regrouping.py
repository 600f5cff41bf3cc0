"""Grouped calls over several hosts, and in pieces. Both give the tokens other numbers."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import pieces
from jax_overlap._engines.arrays import MakeCall, Operands
from jax_overlap._engines.epilogue import Derivative
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.routing import Routing


def over_hosts(
    group: GroupInfo,
    whole: Problem,
    own: Problem,
    operands: Operands[jax.Array],
    call: MakeCall[jax.Array],
) -> list[jax.Array]:
    """Within its host, a rank stands for the tokens of all its counterparts."""
    if whole == own or whole.kind.local:
        return call(own, operands)
    (x,), (rows,) = operands["x"], operands["rows"]
    rank, token = jnp.divmod(rows, whole.tokens)
    host, place = jnp.divmod(rank, own.ranks)
    exists = (rows >= 0) & (rows < whole.exchanged_rows)
    rows = jnp.where(exists, place * own.tokens + host * whole.tokens + token, rows)
    across = group.counterparts
    if whole.kind.scatters:
        (y,) = call(own, {**operands, "rows": [rows]})
        return [lax.psum_scatter(y, group.axes, axis_index_groups=across, tiled=True)]
    x = lax.all_gather(x, group.axes, axis_index_groups=across, tiled=True)
    *ys, gathered = call(own, {**operands, "x": [x], "rows": [rows]})
    by_place = gathered.reshape(own.ranks, group.hosts, whole.tokens, -1)
    return [*ys, by_place.swapaxes(0, 1).reshape(gathered.shape)]


def in_pieces(
    whole: Problem, piece: Problem, operands: Operands[jax.Array], call: MakeCall[jax.Array]
) -> list[jax.Array]:
    """A piece takes a run of each rank's tokens, and has their rows first, in their order."""
    if whole == piece:
        return call(whole, operands)
    routing = Routing.checked(operands["rows"][0], operands["sizes"][0], whole.exchanged_rows)
    rank, token = jnp.divmod(routing.rows, whole.tokens)
    by_row, by_token = [jnp.zeros(y.shape, y.dtype) for y in whole.results()[:-1]], []
    for start, size in pieces.spans(whole.tokens, piece.tokens):
        inside = (rank < whole.ranks) & (token >= start) & (token < start + size)
        order = jnp.argsort(~inside, stable=True)
        before = jnp.cumulative_sum(inside, dtype=jnp.int32, include_initial=True)
        sizes = jnp.diff(before[jnp.cumulative_sum(routing.sizes, include_initial=True)])
        cut = {
            "rows": [(rank * size + token - start)[order]],
            "sizes": [jnp.where(routing.bad, -1, sizes)],  # So that the kernel still faults.
        }
        if whole.kind.scatters:
            cut |= {name: [operands[name][0][order]] for name in ("x", "gates")}
        else:
            cut["x"] = [operands["x"][0][start : start + size]]
            cut[Derivative.operand] = [v[order] for v in operands.get(Derivative.operand, ())]
        *ys, tokens = call(dataclasses.replace(whole, tokens=size), {**operands, **cut})
        taken = (inside | routing.bad)[:, None]
        by_row = [jnp.where(taken, y[before[:-1]], old) for y, old in zip(ys, by_row, strict=True)]
        by_token.append(tokens.reshape(-1, size, tokens.shape[-1]))
    return [*by_row, jnp.concatenate(by_token, 1).reshape(whole.results()[-1].shape)]
