"""What a trace can find out about its surroundings, and rules for our primitives."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import (
    config,
    core,
    mesh,
    shard_map,
    source_info_util,
    traceback_util,
)
from jax._src.interpreters import batching
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from jax_overlap._base.compat.jax_version import require

# The wrappers below stand among JAX's own frames, so JAX must not take them for the user's code.
source_info_util.register_exclusion(__file__)
traceback_util.register_exclusion(__file__)

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def checks_vma() -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    return bool(config._check_vma.value)


def unchecked_vma() -> AbstractContextManager[Any]:
    return config._check_vma(False)


def traces_for_gpu() -> bool:
    """Whether the mesh being traced holds GPUs. A mesh built with no devices does not say."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def concrete_mesh() -> Any:
    """What `jax.set_mesh` was given. Unlike `jax.sharding.get_mesh`, it works while tracing."""
    return mesh.get_concrete_mesh()


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    """JAX 0.12 passes the live inputs between the used outputs and the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def register_vmap_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule` takes the axes of the `vmap`'s `spmd_axis_name`, then what any batching rule takes."""
    batching.fancy_primitive_batchers[primitive] = lambda axis, *rest, **params: rule(
        axis.spmd_name or (), *rest, **params
    )


def around_shard_map(context: Callable[[list[PartitionSpec]], AbstractContextManager[Any]]) -> None:
    """From now on, each `shard_map` is entered within `context(in_specs)`."""
    original = shard_map.shard_map_p.bind

    def bind(*operands: Any, **params: Any) -> Any:
        specs = [spec for spec in params.get("in_specs", ()) if isinstance(spec, PartitionSpec)]
        with context(specs):
            return original(*operands, **params)

    shard_map.shard_map_p.bind = bind  # type: ignore[method-assign]


def has_own_stream(eqn: JaxprEqn) -> bool:
    """Whether `compute_on` put `eqn` on a stream. Before JAX 0.11 it was a context manager."""
    place = eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)
    return isinstance(place, str) and place.startswith("gpu_stream:")


def results_are_stacked() -> bool:
    """Whether the innermost transformation is a `vmap` or a `scan`."""
    _prove_stacks_are_seen()
    return _results_are_stacked()


@functools.cache
def _prove_stacks_are_seen() -> None:
    seen = []

    def look(*_: Any) -> tuple[None, None]:
        seen.append(_results_are_stacked())
        return None, None

    def transformed() -> None:
        look()
        jax.vmap(look, axis_size=1)(None)
        jax.lax.scan(look, None, length=1)

    with jax.disable_jit(False):
        jax.eval_shape(transformed)
    require(seen == [False, True, True], "see whether a layer is made in a vmap or a scan")


def _results_are_stacked() -> bool:
    trace = core.trace_ctx.trace
    if isinstance(trace, DynamicJaxprTrace):
        info = trace.frame.debug_info
        return info is not None and info.traced_for == "scan"
    return isinstance(trace, batching.BatchTrace)


def is_second_einsum_operand(array: jax.Array) -> bool:
    """Whether a running `jnp.einsum` got `array` second. It may hand its `_dot_general` either."""
    _prove_einsum_is_read()
    return _is_second_einsum_operand(array)


@functools.cache
def _prove_einsum_is_read() -> None:
    seen = []

    def dot(lhs: jax.Array, rhs: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
        seen.append({v.shape: _is_second_einsum_operand(v) for v in (lhs, rhs)})
        return jax.lax.dot_general(lhs, rhs, *arguments, **options)

    def product() -> jax.Array:
        return jnp.einsum("ik,kj->ji", jnp.ones((1, 2)), jnp.ones((2, 3)), _dot_general=dot)

    jax.eval_shape(product)
    require(seen == [{(1, 2): False, (2, 3): True}], "tell the operands of jnp.einsum apart")


def _is_second_einsum_operand(array: jax.Array) -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "jax._src.numpy.einsum":
            # It takes its operands from the right, so it calls the second one `lhs`.
            return frame.f_locals.get("lhs") is array
    return False
