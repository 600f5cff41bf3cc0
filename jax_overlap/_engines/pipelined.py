"""The `pipelined` engine as an XLA custom call, on arrays in the form that `_problem` describes."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo, Link, Refusal
from jax_overlap._engines.problem import (
    Problem,
    Tuning,
    custom_call,
    default_tuning,
    workspace_refusal,
)


def refusal(problem: Problem, workspace_bytes: int) -> Refusal | None:
    """Why the engine cannot take `problem`, or None when it can."""
    native = extension.load()
    if reason := native.check_pipelined_limits(problem.encode()):
        return Refusal(reason)
    return workspace_refusal(
        native.ShardLayout(problem.encode(), []).workspace_bytes, workspace_bytes
    )


def overlaps(problem: Problem, link: Link) -> bool:
    """Whether the engine, untuned, multiplies shard by shard with the copies beside."""
    layout = extension.load().ShardLayout(problem.encode(), default_tuning(link).encode())
    return bool(layout.by_shard)


def call(
    info: GroupInfo,
    problem: Problem,
    position: jax.Array,
    xs: Sequence[jax.Array],
    ws: Sequence[jax.Array],
    biases: Sequence[jax.Array] = (),
    *,
    tuning: Tuning | None = None,
) -> list[jax.Array]:
    """Emits the custom call. XLA allocates its scratch memory, as a last result that is dropped."""
    tuning = tuning or default_tuning(info.link)
    layout = extension.load().ShardLayout(problem.encode(), tuning.encode())
    scratch = jax.ShapeDtypeStruct((layout.scratch_bytes,), jnp.uint8)
    operands = [position, *xs, *ws, *biases]
    return custom_call("jax_overlap_pipelined", info, problem, tuning, operands, [scratch])[:-1]
