"""The `xla` engine: the `lax` expression that defines each collective matmul."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._op import checkpoint, varying
from jax_overlap._op.arguments import Call


def run(call: Call) -> list[jax.Array]:
    """One result for each weight."""

    def products(x: jax.Array, ws: tuple[jax.Array, ...]) -> list[jax.Array]:
        if call.collective == "all_gather":
            x = _gather(call, x)
            x = checkpoint.saveable(x) if call.save_gathered else x
        return [_reduce(call, _dot(call, x, w)) for w in ws]

    if call.collective == "all_gather" and not call.save_gathered and call.ranks > 1:
        ys = jax.checkpoint(products)(call.x, call.ws)
    else:
        ys = products(call.x, call.ws)
    return [add_bias(y, bias) for y, bias in zip(ys, call.biases, strict=True)]


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    with jax.numpy_rank_promotion("allow"):
        return y + bias


def _dot(call: Call, x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.tensordot(
        x,
        w,
        call.contract,
        precision=call.precision,
        preferred_element_type=call.preferred_element_type,
    )


def _gather(call: Call, x: jax.Array) -> jax.Array:
    if call.ranks == 1 or x.size == 0:  # XLA rejects a gather along an empty dimension.
        x = varying.cast(x, varying.manual(call.axes))
        return lax.concatenate([x] * call.ranks, call.axis)
    return lax.all_gather(x, call.axes, axis=call.axis, tiled=True)


def _reduce(call: Call, y: jax.Array) -> jax.Array:
    if call.collective == "all_reduce":
        return lax.psum(y, call.axes)
    if call.collective != "reduce_scatter":
        return y
    if call.ranks == 1 or y.size == 0:
        y = varying.cast(y, varying.manual(call.axes))
        return lax.slice_in_dim(y, 0, y.shape[call.axis] // call.ranks, axis=call.axis)
    return lax.psum_scatter(y, call.axes, scatter_dimension=call.axis, tiled=True)
