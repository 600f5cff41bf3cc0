"""`collective_mlp`: two collective matmuls, with the activation in the first one's epilogue.

In the backward pass, the second one's gather applies the activation's derivative.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_overlap._base.names import check_one_of
from jax_overlap._engines import choice
from jax_overlap._engines.epilogue import ACTIVATIONS, Activation
from jax_overlap._engines.scaling import FP8
from jax_overlap._op import arguments, checkpoint, dispatch, quantized
from jax_overlap._op.primitive import Behind

_BEFORE = {"reduce_scatter": "all_gather", "all_reduce": None}
"""The collective of the first matmul, by that of the second."""


def collective_mlp(
    x: ArrayLike,
    w_up: ArrayLike | Sequence[ArrayLike],
    w_down: ArrayLike,
    *,
    axis_name: str | Sequence[str],
    activation: str,
    collective: str = "reduce_scatter",
    axis: int | None = None,
    bias_up: ArrayLike | Sequence[ArrayLike | None] | None = None,
    bias_down: ArrayLike | None = None,
    quantize: str | None = None,
    engine: str = "auto",
) -> jax.Array:
    """A tensor-parallel MLP. Call it on local shards, inside `jax.shard_map`.

    With `h = activation(x @ w_up + bias_up)`, it equals the sum of `h @ w_down` over the ranks,
    plus `bias_down`. With `w_up=(gate, up)`, `h` is `activation(x @ gate) * (x @ up)`.

    Args:
        x: `[*leading, K]`.
        w_up: `[K, F]`, where `F` is this rank's share of the hidden features, or a pair of them.
        w_down: `[F, N]`.
        activation: `"silu"`, `"gelu"` (the tanh form), `"gelu_exact"`, `"relu"` or `"relu2"`.
        collective: With `"reduce_scatter"`, `x` and the result are this rank's share along `axis`.
            With `"all_reduce"`, every rank passes and gets all of them.
        bias_up: `[F]`, or a pair if `w_up` is one.
        bias_down: `[N]`.
        axis_name, axis, quantize, engine: As in `collective_matmul`.
    """
    choice.check_name(engine)
    quantized.check_recipe(quantize)
    check_one_of("activation", activation, ACTIVATIONS)
    check_one_of("collective", collective, _BEFORE)
    arguments.resolve_axes(axis_name, "collective_mlp")
    step = Activation(activation, gated=isinstance(w_up, tuple | list))
    _check_weights(w_up, w_down, step.gated)
    options: dict[str, Any] = {"axis_name": axis_name, "axis": axis}
    call = arguments.check(x, w_up, bias_up, collective=_BEFORE[collective], **options)
    with jax.named_scope("collective_mlp"):
        if quantize:
            (h,) = dispatch.finish([step], quantized.run(call, engine, quantize))
        else:
            # A program that takes no gradient drops the activation's inputs.
            h, *inputs = dispatch.run(call, engine, [dataclasses.replace(step, keeps=True)]).ys
        second = arguments.check(h, w_down, bias_down, collective=collective, **options)
        if quantize:
            (y,) = quantized.run(second, engine, quantize)
        else:
            behind = Behind(step, [*map(checkpoint.saveable, inputs)])
            (y,) = dispatch.run(second, engine, behind=behind).ys
    return checkpoint.saveable(y)


def _check_weights(w_up: Any, w_down: Any, gated: bool) -> None:
    ups = [arguments.as_array("w_up", w) for w in (w_up if gated else [w_up])]
    shapes, down = [w.shape for w in ups], arguments.as_array("w_down", w_down)
    if gated and (len(ups) != 2 or shapes[0] != shapes[1]):
        raise ValueError(
            f"w_up holds the shapes {shapes} on this device; pass one array, or (gate, up) with "
            "equal shapes"
        )
    if len(shapes[0]) != 2 or down.ndim != 2 or shapes[0][1] != len(down):
        raise ValueError(
            f"w_up is {shapes[0]} and w_down is {down.shape} on this device; pass them as [K, F] "
            "and [F, N], and shard their F alike"
        )
    if any(jnp.dtype(w.dtype).name in FP8 for w in (*ups, down)):
        raise ValueError(
            "collective_mlp takes no weights in FP8, since it has no scales; pass wider ones with "
            "quantize=, or use collective_matmul"
        )
