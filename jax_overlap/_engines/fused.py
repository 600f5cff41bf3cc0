"""The `fused` engine as an XLA custom call, on arrays in the form that `_problem` describes."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo, Refusal
from jax_overlap._engines.problem import (
    Problem,
    Tuning,
    custom_call,
    default_tuning,
    workspace_refusal,
)

_TRACE_FIELDS = 5


def refusal(problem: Problem, workspace_bytes: int) -> Refusal | None:
    """Why the kernel cannot take `problem`, or None when it can."""
    native = extension.load()
    if reason := native.check_limits(problem.encode()):
        return Refusal(reason)
    return workspace_refusal(native.workspace_needed(problem.encode()), workspace_bytes)


def call(
    info: GroupInfo,
    problem: Problem,
    position: jax.Array,
    xs: Sequence[jax.Array],
    ws: Sequence[jax.Array],
    biases: Sequence[jax.Array] = (),
    *,
    tuning: Tuning | None = None,
    trace: bool = False,
) -> list[jax.Array]:
    """Emits the custom call.

    With `trace`, a last uint32 result holds the `TraceEvent`s of `kernels/problem.h`: view it as
    uint64 on the host.
    """
    tuning = tuning or default_tuning(info.link)
    traces = []
    if trace:
        events = extension.load().trace_events(problem.encode(), tuning.encode(), info.clusters)
        traces.append(jax.ShapeDtypeStruct((events, 2 * _TRACE_FIELDS), jnp.uint32))
    target = "jax_overlap_fused" if info.graphs else "jax_overlap_fused_no_graph"
    return custom_call(target, info, problem, tuning, [position, *xs, *ws, *biases], traces)
