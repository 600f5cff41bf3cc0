"""`collective_matmul`: the public op."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_overlap._base import varying
from jax_overlap._engines import choice
from jax_overlap._op import (
    arguments,
    checkpoint,
    dispatch,
    gradients,  # noqa: F401 (registers the primitive's derivatives)
    norm,
    quantized,
    scales,
)
from jax_overlap._op.arguments import Call


def collective_matmul(
    x: ArrayLike,
    w: ArrayLike | Sequence[ArrayLike],
    *,
    axis_name: str | Sequence[str],
    collective: str | None,
    axis: int | None = None,
    contract: int = 1,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    engine: str = "auto",
    save_gathered: bool = True,
    x_scale: ArrayLike | None = None,
    w_scale: ArrayLike | Sequence[ArrayLike | None] | None = None,
    scale_block: int | str | None = None,
    quantize: str | None = None,
    residual: ArrayLike | None = None,
    norm_scale: ArrayLike | None = None,
    norm_eps: float = 1e-6,
) -> Any:
    """A matmul and its collective in one step. Call it on local shards, inside `jax.shard_map`.

    With `dot(x, w) = jnp.tensordot(x, w, contract)`, each `collective` equals:

        "all_gather"      dot(lax.all_gather(x, axis_name, axis=axis, tiled=True), w) + bias
        "reduce_scatter"  lax.psum_scatter(dot(x, w), axis_name, scatter_dimension=axis,
                                           tiled=True) + bias
        "all_reduce"      lax.psum(dot(x, w), axis_name) + bias
        None              dot(x, w) + bias

    Args:
        x: `[*leading, *contracted]`.
        w: `[*contracted, *features]`. For `"all_gather"` and `None` it may be a tuple of weights,
            which share one gather.
        axis_name: The mesh axis, or a tuple of them, major first.
        collective: One of the four above.
        axis: The leading dimension of `x` to gather or scatter; by default the last of them.
            Its first contracted dimension splits the hidden dimension instead: a gather then takes
            a `w` with the whole of it, and a reduce-scatter splits the result's first feature.
        contract: How many dimensions are contracted.
        bias: `[*features]`, or anything that broadcasts against the result. With a tuple of
            weights, a tuple of the same length, whose entries may be `None`.
        dtype: Casts `x`, `w` and `bias`. Their gradients are summed over other mesh axes in
            their own dtypes.
        precision: As in `lax.dot_general`. In float32, all levels but `HIGHEST` allow TF32. In
            FP8, the default accumulates fast, and the other levels promote to float32 as they go.
        preferred_element_type: As in `lax.dot_general`. Our engines serve float32 results of
            16-bit operands, and 16 or 32 bits from FP8. With a scale it defaults to bfloat16.
        engine: `"auto"` takes the fastest that can serve. `"fused"`, `"pipelined"` and `"xla"`
            name one, which raises where it cannot serve.
        save_gathered: If false, the backward pass of `"all_gather"` gathers `x` again rather than
            keeping the gathered copy.
        x_scale: An FP8 `x` stands for `x * x_scale`. A scalar, or an array of the rank of `x`
            whose entries each cover a block of it. It may differ between ranks.
        w_scale: The same for `w`. With a tuple of weights, a tuple of the same length.
        scale_block: `128` says that a dimension with several scales has one for every 128 elements
            of the local shard, or one for each element, and that the last block may be short.
            `"equal"` says that the blocks are equal. Without it, scales whose shape allows two
            readings are refused.
        quantize: `"tensor"`, `"row"` or `"block"`: scales wider operands by their largest values
            and multiplies in FP8, in the backward pass too. Infinities become NaN.
        residual: On a reduction, an array of the result's shape that is added to it.
        norm_scale: `[*features]`. A reduction then returns `(y, rms_norm(y) * norm_scale)`, where
            y includes the residual. The norm is over the features, in float32.
        norm_eps: Is added to the mean of the squares.

    Returns:
        `[*leading, *features]` with `axis` gathered or scattered; a tuple of them if `w` is one.
    """
    choice.check_name(engine)
    quantized.check_recipe(quantize)
    scales.check_block(scale_block, quantize)
    several = isinstance(w, tuple | list)
    call = arguments.check(
        x,
        w,
        bias,
        axis_name=axis_name,
        collective=collective,
        axis=axis,
        contract=contract,
        precision=precision,
        preferred_element_type=preferred_element_type,
        save_gathered=save_gathered,
    )
    tail = norm.check(call, residual, norm_scale, norm_eps)
    with jax.named_scope(f"{collective or 'local'}_matmul"):
        if dtype is not None:
            call = _cast(call, dtype)
        call = scales.attach(call, x_scale, w_scale, scale_block, several)
        if quantize:
            found = quantized.run(call, engine, quantize)
            found = tail.apply(*found) if tail else found
        else:
            found = tail.run(call, engine) if tail else dispatch.run(call, engine).ys
        ys = tuple(map(checkpoint.saveable, found))
    return ys if several or norm_scale is not None else ys[0]


def _cast(call: Call, dtype: DTypeLike) -> Call:
    """Operands are made to vary before the cast, so their gradients are summed after undoing it."""

    def cast(value: jax.Array, axes: frozenset[Any]) -> jax.Array:
        return varying.cast(value, axes).astype(dtype)

    return dataclasses.replace(
        call,
        x=cast(call.x, frozenset.intersection(*map(call.product_varying, call.ws))),
        ws=tuple(cast(w, call.product_varying(w)) for w in call.ws),
        biases=tuple(
            None if bias is None else cast(bias, call.result_varying(w))
            for w, bias in zip(call.ws, call.biases, strict=True)
        ),
    )
