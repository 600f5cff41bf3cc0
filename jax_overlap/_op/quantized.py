"""`quantize=`: a call on wider operands that multiplies in FP8, forward and backward.

The forward pass takes x and w in E4M3, at the call's precision. The backward pass takes dy in E5M2
and promotes its sums, as Flax's FP8 layers do. Scales come from the arrays as they are now.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base import varying
from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.limits import SCALE_BLOCK
from jax_overlap._engines import scaling, xla
from jax_overlap._engines.epilogue import add_bias
from jax_overlap._engines.scaling import E4M3, E5M2, Scaled
from jax_overlap._op import checkpoint, dispatch, explain, precision
from jax_overlap._op.arguments import Call

RECIPES = scaling.SCALINGS[1:]
# That of zeros. It is tiny, so that their rows weigh nothing where scales are folded into dw.
_SMALLEST_SCALE = 2.0**-120
_PROMOTED = lax.Precision.HIGHEST


def check_recipe(recipe: Any) -> None:
    if recipe is not None and (not isinstance(recipe, str) or recipe not in RECIPES):
        raise ValueError(f"quantize={recipe!r} is unknown; pass one of {(*RECIPES, None)}")


def run(call: Call, engine: str, recipe: str) -> list[jax.Array]:
    for operand in (call.x, *call.ws):
        if operand.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            raise ValueError(
                f"quantize= takes operands in bfloat16, float16 or float32, not {operand.dtype}; "
                "pass dtype=, or for FP8 operands x_scale and w_scale in its place"
            )
    if any(operand.size == 0 for operand in (call.x, *call.ws)):
        return dispatch.run(call, engine).ys
    axes = frozenset().union(*map(call.product_varying, call.ws))
    x = varying.cast(call.x, axes).reshape(*call.x.shape[: call.free], -1)
    depth = math.prod(call.whole_x_shape[call.free :])
    ws = [varying.cast(w, axes).reshape(depth, -1) for w in call.ws]
    result = call.preferred_element_type or jnp.result_type(x, *ws)
    form = _Form(
        call.collective,
        call.axes,
        call.ranks,
        call.axis,
        call.precision,
        result,
        call.save_gathered,
        engine,
        recipe,
    )
    found = zip(_matmul(form, x, ws), call.ws, call.biases, strict=True)
    return [add_bias(y.reshape(call.result_shape(w)), bias) for y, w, bias in found]


def quantize(array: jax.Array, dtype: str, block: Sequence[int]) -> Scaled:
    """An infinity becomes NaN, which every kind of FP8 has, and leaves the rest of its block."""
    block = tuple(map(min, block, array.shape))
    pairs = list(zip(array.shape, block, strict=True))
    finite = jnp.isfinite(array)
    sizes = jnp.where(finite, jnp.abs(array), 0)
    sizes = jnp.pad(sizes, [(0, -size % length) for size, length in pairs])
    cut = [part for size, length in pairs for part in (-(-size // length), length)]
    largest = sizes.reshape(cut).max(tuple(range(1, len(cut), 2))).astype(jnp.float32)
    limit = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(largest / limit, _SMALLEST_SCALE)
    values = array.astype(jnp.float32) / Scaled(array, scale, block).factors()
    values = jnp.where(finite, jnp.clip(values, -limit, limit), jnp.nan)
    return Scaled(values.astype(dtype), scale, block)


@dataclasses.dataclass(frozen=True)
class _Form:
    """A call on `[*leading, K]` and weights of `[K, N]`, without its arrays."""

    collective: str | None
    axes: tuple[Any, ...]
    ranks: int
    axis: int
    precision: Any
    result: Any
    save_gathered: bool
    engine: str
    recipe: str

    def call(self, x: jax.Array, ws: Sequence[jax.Array]) -> Call:
        exchange = self.collective, self.axes, self.ranks, self.axis
        return Call(x, tuple(ws), (None,) * len(ws), *exchange, 1, self.precision, None, True)

    def multiply(self, x: Scaled, ws: Sequence[Scaled]) -> dispatch.Results:
        call = self.call(x.values, [w.values for w in ws])
        return dispatch.run(call.in_fp8(x, ws, self.result), self.engine)

    def quantize_x(self, x: jax.Array, dtype: str) -> Scaled:
        if self.recipe == "tensor":
            return quantize(x, dtype, x.shape)
        depth = x.shape[-1]
        if self.recipe == "block":
            shared = self.collective == "all_gather" and self.axis == x.ndim - 1
            depth = math.gcd(depth, SCALE_BLOCK) if shared else SCALE_BLOCK
        return quantize(x, dtype, (*[1] * (x.ndim - 1), depth))

    def quantize_w(self, w: jax.Array, dtype: str, contracted: int = 0) -> Scaled:
        block = [SCALE_BLOCK] * 2 if self.recipe == "block" else list(w.shape)
        if self.recipe == "row":
            block[1 - contracted] = 1
        return quantize(w, dtype, block)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(form: _Form, x: jax.Array, ws: list[jax.Array]) -> list[jax.Array]:
    return _forward(form, x, ws)[0]


def _forward(form: _Form, x: jax.Array, ws: list[jax.Array]) -> tuple[list[jax.Array], Any]:
    kept = form.quantize_x(x, E4M3)
    ys, taken = form.multiply(kept, [form.quantize_w(w, E4M3) for w in ws])
    if form.collective == "all_gather" and form.save_gathered:
        kept = jax.tree.map(checkpoint.saveable, taken)
    # An empty array carries the dtype of dx.
    return ys, (x if form.collective == "reduce_scatter" else kept, jnp.zeros(0, x.dtype), ws)


def _backward(form: _Form, saved: Any, dys: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
    x, like_x, ws = saved
    kind = form.call(like_x, ws).kind
    dy, w = jnp.concatenate(dys, -1), jnp.concatenate(ws, 1)
    if form.collective == "all_reduce":
        # Without check_vma each rank holds its own share of dy, as in the transpose of psum.
        dy = (
            varying.cast(dy, frozenset(form.axes))
            if jax_tracing.checks_vma()
            else lax.psum(dy, form.axes)
        )
    back = dataclasses.replace(
        form, collective=kind.transpose if kind else None, precision=_PROMOTED, result=like_x.dtype
    )
    with explain.note("a derivative"):
        (dx,), whole_dy = back.multiply(
            back.quantize_x(dy, E5M2), [back.quantize_w(w, E4M3, contracted=1).transposed()]
        )
    if form.collective == "reduce_scatter":
        assert whole_dy is not None
        if precision.loses_range(dy.dtype, x.dtype):
            x = x.astype(dy.dtype)
        return dx, [_outer_product(form, whole_dy, x, E4M3, w.dtype).T]
    if form.collective == "all_gather" and not form.save_gathered:
        # The barrier keeps XLA from gathering during the forward pass and holding the result.
        x, dys = lax.optimization_barrier((x, dys))
        x = xla.Exchange(kind, form.axes, form.ranks, form.axis).scaled_before(x)
    parts = zip(dys if len(ws) > 1 else [dy], ws, strict=True)
    return dx, [_outer_product(form, x, part, E5M2, w.dtype) for part, w in parts]


def _outer_product(
    form: _Form, left: Scaled, right: jax.Array, dtype: str, result: Any
) -> jax.Array:
    """Sums over the rows. Those of `left` have scales of their own, which go into `right`."""
    last = left.values.ndim - 1
    right = right.reshape(-1, right.shape[-1])
    if left.varies_along([last]):
        values = left.dequantized(right.dtype).reshape(len(right), -1)
        return jnp.dot(values.T, right, preferred_element_type=jnp.float32).astype(result)
    factors = left.factors([last]).reshape(-1, 1)
    largest = factors.max(keepdims=True)  # It stays outside, so that `folded` does not vanish.
    folded = right.astype(jnp.float32) * (factors / largest)
    block = len(folded), folded.shape[1] if form.recipe == "tensor" else 1
    values = left.values.reshape(len(right), -1).T
    columns = Scaled(values, largest, values.shape)
    return scaling.product(columns, quantize(folded, dtype, block), 1, _PROMOTED, result)


_matmul.defvjp(_forward, _backward)
