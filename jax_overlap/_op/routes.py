"""The two ways between a mixture's tokens and a round's rows: through the peers, or locally."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jax_overlap._engines.epilogue import Step
from jax_overlap._engines.kinds import COMBINE, DISPATCH, RAGGED, ROWS_BY_ROWS
from jax_overlap._op.grouped import Form
from jax_overlap._op.rounds import Round


@dataclasses.dataclass(frozen=True)
class Exchanged:
    """Each rank has tokens of its own."""

    form: Form
    own: Round
    top_k: int

    @property
    def flipped(self) -> Self:
        """For transposed weights."""
        return dataclasses.replace(self, form=self.form.flipped)

    def spread(self, x: jax.Array, w: jax.Array, step: Step, *read: jax.Array) -> list[jax.Array]:
        """The outputs of `step` on each row's product, and x as `weight_gradient` takes it."""
        return self.form.run(DISPATCH, x, w, self.own.rows, *read, steps=(step,))

    def collect(self, h: jax.Array, w: jax.Array, gates: jax.Array) -> jax.Array:
        """Each token's sum of its rows' gated products."""
        return self.form.run(COMBINE, h, w, self.own.rows, gates)[0]

    def weight_gradient(self, spread: jax.Array, by_row: jax.Array, enters: bool) -> jax.Array:
        """`enters` says that `spread` is the matmul's input, and not its result's gradient."""
        return self.form.weight_gradient(spread, by_row, self.own.rows, tokens_enter=enters)


class Shared(Exchanged):
    """Every rank has all tokens. Its sums are those of its own rows alone."""

    def spread(self, x: jax.Array, w: jax.Array, step: Step, *read: jax.Array) -> list[jax.Array]:
        taken = x[self.own.rows[0]]
        return [*self.form.run(RAGGED, taken, w, self.own.rows, *read, steps=(step,)), taken]

    def collect(self, h: jax.Array, w: jax.Array, gates: jax.Array) -> jax.Array:
        """It gathers each token's rows, since a scatter would add them in any order."""
        own, (products,) = self.own, self.form.run(RAGGED, h, w, self.own.rows)
        numbers = jnp.where(own.is_used, jnp.arange(len(h), dtype=jnp.int32), -1)
        rows = jnp.full_like(numbers, -1, shape=self.form.tokens * self.top_k)
        rows = rows.at[own.places].set(numbers, unique_indices=True).reshape(-1, self.top_k)
        terms = gates[rows][..., None] * products[rows].astype(gates.dtype)
        sums = jnp.where(rows[..., None] >= 0, terms, 0).sum(1).astype(h.dtype)
        return jnp.where(own.rows[1][0] < 0, jnp.nan, sums)

    def weight_gradient(self, spread: jax.Array, by_row: jax.Array, enters: bool) -> jax.Array:
        left, right = (spread, by_row) if enters else (by_row, spread)
        return self.form.run(ROWS_BY_ROWS, left, right, self.own.rows)[0]
