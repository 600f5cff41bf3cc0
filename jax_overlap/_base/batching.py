"""A batching rule for primitives that take one problem at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base.compat import jax_collectives, jax_tracing


def loop_over_batch(
    call: Callable[..., list[jax.Array]], operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[list[jax.Array], list[int | None]]:
    """Makes one call for each entry."""

    def loop(whole: list[Any], stacks: list[Any]) -> list[jax.Array]:
        def one(slices: list[Any]) -> list[jax.Array]:
            return call(*(v if s is None else s for v, s in zip(whole, slices, strict=True)))

        return list(lax.map(one, stacks))

    pairs = list(zip(operands, dims, strict=True))
    whole = [v if d is None else None for v, d in pairs]
    stacks = [None if d is None else jnp.moveaxis(v, d, 0) for v, d in pairs]
    entries = (jax.typeof(stack).sharding.spec[0] for stack in stacks if stack is not None)
    if (entry := next(filter(None, entries), None)) is None:
        results = loop(whole, stacks)
    else:  # A loop cannot run over a dimension that Explicit axes shard, so each takes its share.
        jax_collectives.mend_partly_manual_collectives()
        results = jax.shard_map(
            loop,
            in_specs=(jax.P(), jax.P(entry)),
            out_specs=jax.P(entry),
            axis_names=set(jax.tree.leaves(entry)),
            check_vma=jax_tracing.checks_vma(),
        )(whole, stacks)
    return results, [0] * len(results)
