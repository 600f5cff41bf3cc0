"""`residual=` and `norm_scale=`: what follows a reduction in a transformer block."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jax_overlap._base import varying
from jax_overlap._engines.epilogue import Norm, Residual, Step, rms_norm
from jax_overlap._op import dispatch
from jax_overlap._op.arguments import Call, as_array


@dataclasses.dataclass(frozen=True)
class Tail:
    """Either array may be None."""

    residual: jax.Array | None
    scale: jax.Array | None
    epsilon: float

    def apply(self, y: jax.Array) -> list[jax.Array]:
        """Its plain expression."""
        y = y if self.residual is None else y + self.residual
        return [y] if self.scale is None else [y, rms_norm(y, self.scale, self.epsilon)]

    def run(self, call: Call, engine: str) -> list[jax.Array]:
        """Inside the call, where its arrays have the kernel's types."""
        (w,), dtype = call.ws, call.x.dtype
        given = {Residual.operand: self.residual, Norm.operand: self.scale}
        arrays = {name: array for name, array in given.items() if array is not None}
        dtypes: dict[str, list[Any]] = {
            Residual.operand: [dtype],
            Norm.operand: [dtype, jnp.float32],
        }
        biases = [bias for bias in call.biases if bias is not None]
        inside = (
            call.preferred_element_type is None
            and not call.scaled
            and all(array.dtype in dtypes[name] for name, array in arrays.items())
            and all(varying.is_plain(array, call.result_varying(w)) for array in arrays.values())
            and all(dispatch.kernel_adds(call, w, bias) for bias in biases)
        )
        steps: list[Step] = [Residual()] * (self.residual is not None)
        if self.scale is not None:
            steps.append(Norm.of(self.scale.dtype, self.epsilon))
        if not inside:
            return self.apply(*dispatch.run(call, engine).ys)
        return dispatch.run(call, engine, steps, {name: [v] for name, v in arrays.items()}).ys


def check(call: Call, residual: Any, scale: Any, epsilon: Any) -> Tail | None:
    if residual is None and scale is None:
        return None
    if call.kind is None or call.kind.gathers:
        raise ValueError(
            f"residual and norm_scale follow a reduction, and collective={call.collective!r} is "
            "none; apply them to the result yourself"
        )
    (w,) = call.ws
    if residual is not None:
        residual = _shaped("residual", residual, call.result_shape(w), "the result's")
    if scale is None:
        return Tail(residual, None, 0.0)
    if call.hidden and call.ranks > 1:
        raise ValueError(
            f"norm_scale needs whole rows, and axis={call.axis} splits them among the ranks; "
            "scatter the tokens instead"
        )
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"norm_eps={epsilon!r} must be a Python number of 0 or more, such as 1e-6")
    scale = _shaped("norm_scale", scale, call.feature_shape(w), "the features'")
    return Tail(residual, scale, float(epsilon))


def _shaped(name: str, value: Any, shape: tuple[int, ...], whose: str) -> jax.Array:
    array = as_array(name, value)
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape} on each rank, and needs {whose} shape {shape}; "
            "reshape it, or shard it as the result is"
        )
    return array
