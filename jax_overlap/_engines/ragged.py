"""`lax.ragged_dot` and its weight's gradient, as a primitive that any transformation takes.

JAX's own batches only when every operand has the batch first, and infers no Explicit sharding.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_overlap._base import varying
from jax_overlap._base.batching import loop_over_batch

_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())

_ragged_p = Primitive("ragged_product")


def multiply(rows: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """Each of `rows` times its expert's matrix."""
    return _bind(rows, w, sizes, outer=False)


def outer_products(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    """For each expert, `left.T @ right` over its rows."""
    return _bind(left, right, sizes, outer=True)


def _bind(*operands: jax.Array, outer: bool) -> jax.Array:
    axes = varying.of(*operands)
    product: jax.Array = _ragged_p.bind(*(varying.cast(v, axes) for v in operands), outer=outer)
    return product


def _with_lax(a: jax.Array, b: jax.Array, sizes: jax.Array, *, outer: bool) -> jax.Array:
    dot = lax.ragged_dot
    if outer:
        dot = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=_OVER_ROWS)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return dot(a, b, sizes, out_sharding=jax.P())
    return dot(a, b, sizes)


@_ragged_p.def_abstract_eval
def _abstract_eval(a: Any, b: Any, sizes: Any, *, outer: bool) -> Any:
    shape = (*sizes.shape, a.shape[1], b.shape[1]) if outer else (a.shape[0], b.shape[2])
    return a.update(shape=shape, sharding=a.sharding.update(spec=jax.P()), weak_type=False)


def _transpose(dy: Any, a: Any, b: Any, sizes: jax.Array, *, outer: bool) -> list[Any]:
    if type(dy) is ad.Zero:
        return [None] * 3
    if ad.is_undefined_primal(a):
        return [multiply(b, dy.mT, sizes) if outer else multiply(dy, b.mT, sizes), None, None]
    return [None, (multiply if outer else outer_products)(a, dy, sizes), None]


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, outer: bool
) -> tuple[jax.Array, int | None]:
    (product,), (dim,) = loop_over_batch(lambda *one: [_bind(*one, outer=outer)], operands, dims)
    return product, dim


_ragged_p.def_impl(_with_lax)
mlir.register_lowering(_ragged_p, mlir.lower_fun(_with_lax, multiple_results=False))
ad.defjvp(
    _ragged_p,
    lambda da, a, b, sizes, outer: _bind(da, b, sizes, outer=outer),
    lambda db, a, b, sizes, outer: _bind(a, db, sizes, outer=outer),
    None,
)
ad.primitive_transposes[_ragged_p] = _transpose
batching.primitive_batchers[_ragged_p] = _batch
