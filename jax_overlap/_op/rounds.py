"""From the experts that the tokens chose to the rows of a rank's grouped calls.

A rank has room for a little more than its even share of the rows. Routing that needs more takes
several rounds. Each has a run of every rank's tokens with all their choices, so a token's sum does
not depend on the number of rounds.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_overlap._op.grouped import Form, Rows
from jax_overlap._rewrite import report

T = TypeVar("T")
U = TypeVar("U")

NONE = -1
"""In `chosen`: no expert."""
CHEAP_PADDING_BYTES = 32 << 20
"""A pass over so much takes about as long as the host's wait to learn that no round remains."""


class Round(NamedTuple):
    places: jax.Array
    """For each row: its place among all ranks' choices. No two are equal, even in padding."""
    rows: Rows
    end: jax.Array
    """Each owner's first token that it leaves to later rounds."""

    @property
    def is_used(self) -> jax.Array:
        return jnp.arange(len(self.places), dtype=jnp.int32) < self.rows[1].sum()


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Its methods take all ranks' `chosen`, and give every rank the same rounds."""

    form: Form
    owners: int
    """How many have `form.tokens` of their own: the ranks, or one where they share all."""
    top_k: int
    here: int
    """The experts of one rank."""
    by_experts: bool
    row_bytes: int
    """Of the widest array that is written for every row."""

    @property
    def experts(self) -> int:
        return self.here * (self.form.ranks if self.by_experts else 1)

    @property
    def most_rows(self) -> int:
        """A token may choose one expert many times."""
        return self.owners * self.form.tokens * self.top_k

    @property
    def room(self) -> int:
        """The rows of a call."""
        if not (self.by_experts and isinstance(self.most_rows, int)):
            return self.most_rows
        even = self.owners * self.form.tokens // self.form.ranks
        room = max(3 * even // 2, self.owners) * self.top_k
        spared = (self.most_rows - room) * self.row_bytes
        is_cheap = isinstance(spared, int) and spared <= CHEAP_PADDING_BYTES  # It may be symbolic.
        return self.most_rows if is_cheap else room

    @property
    def may_repeat(self) -> bool:
        return self.room != self.most_rows

    def first(self, chosen: jax.Array) -> Round:
        return self._from(chosen, jnp.int32(0))

    def later(
        self, first: Round, chosen: jax.Array, add: Callable[[Round, T], T], sums: T, ready: U
    ) -> tuple[T, U]:
        """Adds the other rounds to `sums`, with `add`.

        The host waits for the GPU at that loop, and only a long call right after it lets the host
        get ahead again. So that call's operands, `ready`, are made before and handed back after.
        """
        if not self.may_repeat:
            return sums, ready

        def turn(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            own = self._from(chosen, state[0])
            return own.end, add(own, state[1])

        start, ready = lax.optimization_barrier((first.end, ready))
        with jax.named_scope(report.SELDOM):
            end, sums = lax.while_loop(lambda s: s[0] < self.form.tokens, turn, (start, sums))
        return sums, lax.optimization_barrier((end, ready))[1]

    def own(self, chosen: jax.Array) -> jax.Array:
        """Counted from this rank's first expert."""
        return chosen - (lax.axis_index(self.form.axes) * self.here if self.by_experts else 0)

    def faults(self, chosen: jax.Array) -> jax.Array:
        """-1 if an expert does not exist, and otherwise 0.

        As a group's size, -1 is a fault on our kernel, and gives NaN on XLA.
        """
        return (-((chosen < NONE) | (chosen >= self.experts)).astype(jnp.int32)).min()

    def _from(self, chosen: jax.Array, start: jax.Array) -> Round:
        form, here = self.form, self.here
        chosen = chosen.reshape(self.owners, form.tokens, self.top_k)
        own = self.own(chosen)
        wanted, end = (own >= 0) & (own < here), start
        if self.may_repeat:
            end = self._end(chosen, start)
            token = lax.broadcasted_iota(jnp.int32, chosen.shape, 1)
            wanted &= (token >= start) & (token < end)
        # A radix sort takes a pass for each byte.
        keys = jnp.where(wanted, own, here).ravel().astype(np.min_scalar_type(here))
        # Under a vmap with spmd_axis_name, JAX cannot sort by `keys` what does not depend on them.
        numbers = jnp.arange(len(keys), dtype=jnp.int32) + 0 * keys.astype(jnp.int32)
        places = lax.sort_key_val(keys, numbers)[1]
        places = places[: self.room]
        sizes = _count(keys, here, 0) | self.faults(chosen)
        return Round(places, (places // self.top_k, sizes), end)

    def _end(self, chosen: jax.Array, start: jax.Array) -> jax.Array:
        """One token of each owner always fits, so every round gets further."""
        loads = _count(chosen // self.here, self.form.ranks, (0, 2))
        begun = lax.broadcasted_iota(jnp.int32, loads.shape, 0) >= start
        fits = jnp.cumsum(jnp.where(begun, loads, 0), 0) <= self.room
        return fits.all(1).sum(dtype=jnp.int32)


def _count(values: jax.Array, bins: int, axes: Any) -> jax.Array:
    """A histogram. A scatter would queue at the few addresses."""
    each = lax.broadcasted_iota(values.dtype, (*values.shape, bins), values.ndim)
    return (values[..., None] == each).sum(axes, dtype=jnp.int32)
