"""Random FP8 operands for the rigs, and XLA's matmuls of them.

Scales are powers of two, so that a reference can apply them to 16-bit values exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._engines import scaling
from jax_overlap._measure.shapes import Shape

ON_CUBLAS = {"xla_gpu_enable_triton_gemm": False}
"""Trying Triton's FP8 kernels too takes XLA tens of seconds for each shape."""


def precision(shape: Shape) -> lax.Precision:
    return lax.Precision.HIGHEST if shape.problem().promotes else lax.Precision.DEFAULT


def dot(shape: Shape, x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA's fastest FP8 matmul with this accumulation: it has no scales, and w is `[n, k]`."""
    return lax.dot_general(x, w, (((1,), (1,)), ((), ())), precision(shape), shape.result_dtype)


def draw_scales(shape: Shape, key: jax.Array, rows: int) -> list[jax.Array]:
    """Those of an x of `rows` and of each weight, which give products of about unit variance."""
    of_w = 2.0 ** math.floor(math.log2(shape.k) / -2)
    sides = [(rows, True, 0.5), *((n, False, of_w) for n in shape.problem().n)]
    return [
        jnp.where(
            jax.random.bernoulli(
                own, shape=scaling.scale_shape(shape.scales, shape.k, lines, of_x)
            ),
            jnp.float32(least),
            2 * least,
        )
        for own, (lines, of_x, least) in zip(jax.random.split(key, len(sides)), sides, strict=True)
    ]


def gather(
    shape: Shape, key: jax.Array, own_scale: jax.Array, shards: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gathered x's scale, and the peers' workspaces. `shards` are theirs, one in each row."""
    rows = shape.m // shape.ranks
    drawn = jax.vmap(lambda k: draw_scales(shape, k, rows)[0])(jax.random.split(key, len(shards)))
    each = jnp.broadcast_to(
        jnp.vstack([own_scale[None], drawn]), (shape.ranks, len(own_scale), rows)
    )
    parts = (lax.bitcast_convert_type(part, jnp.uint8) for part in (shards, each[1:]))
    return jnp.hstack(list(each)), jnp.hstack([part.reshape(len(shards), -1) for part in parts])


def product(
    shape: Shape, whole_x: jax.Array, ws: Sequence[jax.Array], scales: Sequence[jax.Array]
) -> jax.Array:
    """`scales` are those of the whole x and of the weights, which are `[n, k]`."""
    x = scaling.scaled_x(whole_x, scales[0])
    weights = (scaling.scaled_w(w.T, s, shape.scales) for w, s in zip(ws, scales[1:], strict=True))
    return jnp.hstack(
        [scaling.product(x, w, 1, precision(shape), shape.result_dtype) for w in weights]
    )
