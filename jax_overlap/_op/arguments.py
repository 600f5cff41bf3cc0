"""Checks the arguments of `collective_matmul` and puts them in one form."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_overlap._base import varying
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.names import check_one_of
from jax_overlap._engines.kinds import COLLECTIVES, Kind
from jax_overlap._engines.scaling import Scaled

_NAMES = (*COLLECTIVES, None)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call whose arguments fit together. There is one entry of `biases` per weight."""

    x: jax.Array
    ws: tuple[jax.Array, ...]
    biases: tuple[jax.Array | None, ...]
    collective: str | None
    axes: tuple[Any, ...]
    ranks: int
    axis: int
    """The dimension of `x` that is gathered or scattered; 0 for the other collectives."""
    contract: int
    precision: Any
    preferred_element_type: Any
    save_gathered: bool
    scaled: tuple[Scaled, ...] = ()
    """In a call that multiplies in FP8: `x` and the weights again, with their scales."""

    def in_fp8(self, x: Scaled, ws: Sequence[Scaled], result: Any) -> Call:
        values = tuple(w.values for w in ws)
        return dataclasses.replace(
            self, x=x.values, ws=values, scaled=(x, *ws), preferred_element_type=result
        )

    @property
    def kind(self) -> Kind | None:
        return COLLECTIVES[self.collective] if self.collective else None

    @property
    def free(self) -> int:
        """How many dimensions of `x` are not contracted."""
        return self.x.ndim - self.contract

    @property
    def hidden(self) -> bool:
        """The ranks split the first contracted dimension of `x`, or the result's first feature."""
        return bool(self.kind and self.kind.moves_rows) and self.axis == self.free

    @property
    def whole_x_shape(self) -> tuple[int, ...]:
        """As the matmul takes it."""
        shape = list(self.x.shape)
        if self.kind and self.kind.gathers:
            shape[self.axis] *= self.ranks
        return tuple(shape)

    def product_shape(self, w: jax.Array) -> tuple[int, ...]:
        return self.whole_x_shape[: self.free] + w.shape[self.contract :]

    def result_shape(self, w: jax.Array) -> tuple[int, ...]:
        shape = list(self.product_shape(w))
        if self.kind and self.kind.scatters:
            shape[self.axis] //= self.ranks
        return tuple(shape)

    def feature_shape(self, w: jax.Array) -> tuple[int, ...]:
        """The dimensions of the result that come from `w`."""
        return self.result_shape(w)[self.free :]

    def product_varying(self, w: jax.Array) -> frozenset[Any]:
        """The mesh axes over which the local product with `w` varies when it meets the peers'."""
        own = varying.manual(self.axes) if self.collective else frozenset()
        scales = (array.scale for array in self.scaled if array.scale is not None)
        return varying.of(self.x, w, *scales) | own

    def result_varying(self, w: jax.Array) -> frozenset[Any]:
        """The mesh axes over which the result for `w` varies, before its bias is added."""
        summed = self.axes if self.kind and not self.kind.moves_rows else ()
        return self.product_varying(w).difference(summed)


def check(
    x: Any,
    w: Any,
    bias: Any,
    *,
    axis_name: Any,
    collective: str | None,
    axis: int | None,
    contract: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    save_gathered: bool = True,
) -> Call:
    check_one_of("collective", collective, _NAMES)
    axes, ranks = resolve_axes(axis_name)
    x = as_array("x", x)
    ws, biases = _weights_and_biases(w, bias, collective)
    contract = as_integer("contract", contract)
    names = [f"[{i}]" if isinstance(w, tuple | list) else "" for i in range(len(ws))]
    for name, weight in zip(names, ws, strict=True):
        _check_contract(x, weight, "w" + name, contract)
    call = Call(
        x,
        ws,
        biases,
        collective,
        axes,
        ranks,
        _resolve_axis(x, axis, contract, collective),
        contract,
        precision,
        preferred_element_type,
        bool(save_gathered),
    )
    for name, weight in zip(names, ws, strict=True):
        _check_contraction(call, weight, "w" + name)
    _check_sharding(call)
    for name, weight, addend in zip(names, ws, biases, strict=True):
        if addend is not None:
            _check_bias(call, weight, addend, "bias" + name)
    return call


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic | int | float | complex) or hasattr(
        value, "__jax_array__"
    ):
        return jnp.asarray(value)
    raise TypeError(f"{name} must be an array, not {type(value).__name__}; pass it to jnp.asarray")


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer; pass a Python int") from None


def resolve_axes(axis_name: Any, caller: str = "collective_matmul") -> tuple[tuple[Any, ...], int]:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not axes or len(set(axes)) != len(axes):
        raise ValueError(
            f"axis_name={axis_name!r} must name at least one mesh axis, and each only once"
        )
    return axes, math.prod(_axis_size(name, caller) for name in axes)


def _axis_size(name: Any, caller: str) -> int:
    try:
        return lax.axis_size(name)
    except NameError:
        mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        raise ValueError(
            f"{caller} over axis_name={name!r} was called outside jax.shard_map; call it "
            "on local shards inside one, or use the layers of jax_overlap.nnx or "
            "jax_overlap.linen, which take global arrays"
        )
    if name in mesh.axis_names:
        raise ValueError(
            f"axis_name={name!r} is not manual here: the enclosing shard_map maps only "
            f"{mesh.manual_axes}; add it to that shard_map's axis_names"
        )
    raise ValueError(
        f"axis_name={name!r} is not an axis of the mesh; pass one of {mesh.manual_axes}"
    )


def _weights_and_biases(
    w: Any, bias: Any, collective: str | None
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array | None, ...]]:
    if not isinstance(w, tuple | list):
        if isinstance(bias, tuple | list):
            raise ValueError("bias is a tuple but w is one array; pass one array as bias")
        return (as_array("w", w),), (None if bias is None else as_array("bias", bias),)
    if collective and not COLLECTIVES[collective].gathers:
        raise ValueError(
            f"w is a tuple, which only 'all_gather' and None take, not {collective!r}; "
            "make one call for each weight"
        )
    if not w:
        raise ValueError("w is an empty tuple; pass at least one weight")
    if bias is None:
        bias = (None,) * len(w)
    if not isinstance(bias, tuple | list) or len(bias) != len(w):
        found = f"holds {len(bias)}" if isinstance(bias, tuple | list) else "is not a tuple"
        raise ValueError(
            f"w holds {len(w)} weights but bias {found}; "
            "pass one entry for each weight, with None where it has no bias"
        )
    return (
        tuple(as_array(f"w[{i}]", weight) for i, weight in enumerate(w)),
        tuple(None if b is None else as_array(f"bias[{i}]", b) for i, b in enumerate(bias)),
    )


def _check_contract(x: jax.Array, w: jax.Array, name: str, contract: int) -> None:
    most = min(x.ndim, w.ndim)
    if not 0 <= contract <= most:
        raise ValueError(
            f"contract={contract} does not fit x of shape {x.shape} and {name} of shape "
            f"{w.shape}; pass the number of dimensions to contract, from 0 to {most}"
        )


def _check_contraction(call: Call, w: jax.Array, name: str) -> None:
    ours, theirs = call.whole_x_shape[call.free :], w.shape[: call.contract]
    if ours == theirs:
        return
    x, remedy = "x", "shard those dimensions alike"
    if ours != call.x.shape[call.free :]:
        x, remedy = "the gathered x", f"shard axis {call.axis} of x, and leave {name} whole there"
    raise ValueError(
        f"contract={call.contract} needs the last dimensions of {x}, {ours}, to equal the first of "
        f"{name}, {theirs}; x is {call.x.shape} and {name} is {w.shape} on this device, so check "
        f"that in_specs {remedy}"
    )


def _resolve_axis(x: jax.Array, axis: int | None, contract: int, collective: str | None) -> int:
    free = x.ndim - contract
    moves_rows = collective is not None and COLLECTIVES[collective].moves_rows
    if axis is None:
        if moves_rows and free == 0:
            raise ValueError(
                f"{collective} needs an uncontracted dimension of x, but contract={contract} takes "
                f"all of its shape {x.shape}; add a leading dimension to x, or pass axis=0 to "
                "split the hidden dimension"
            )
        return free - 1 if moves_rows else 0
    axis = as_integer("axis", axis)
    if not -x.ndim <= axis < x.ndim or axis % x.ndim > free:
        raise ValueError(
            f"axis={axis} is neither an uncontracted dimension of x nor its first contracted one; "
            f"x has shape {x.shape} with contract={contract}, so pass one of "
            f"{[None, *range(x.ndim)[: free + 1]]}"
        )
    return axis % x.ndim if moves_rows else 0


def _check_sharding(call: Call) -> None:
    if call.kind and call.kind.scatters:
        _check_scatter(call, call.ws[0])
    if call.kind and call.kind.gathers and (repeated := varying.repeated(call.x, call.axes)):
        raise ValueError(
            f"all_gather needs x to vary over {describe_axes(repeated)}, but it is the same "
            f"on all those devices, so its {'features' if call.hidden else 'rows'} would be "
            f"repeated; shard axis {call.axis} of x in in_specs, or pass collective=None"
        )


def _check_scatter(call: Call, w: jax.Array) -> None:
    shape = call.product_shape(w)
    if call.axis == len(shape):
        raise ValueError(
            f"reduce_scatter along axis {call.axis} splits the result's features, and w of shape "
            f"{w.shape} gives it none; add a dimension to w or use all_reduce"
        )
    if shape[call.axis] % call.ranks != 0:
        where = f"axis {call.contract} of w" if call.hidden else f"axis {call.axis} of x"
        raise ValueError(
            f"reduce_scatter needs {where} (size {shape[call.axis]}) to divide by "
            f"{describe_axes(call.axes)} (size {call.ranks}); pad it or use all_reduce"
        )


def _check_bias(call: Call, w: jax.Array, bias: jax.Array, name: str) -> None:
    try:
        jnp.broadcast_shapes(call.result_shape(w), bias.shape)
    except (ValueError, TypeError):
        raise ValueError(
            f"{name} of shape {bias.shape} does not broadcast against this device's result, of "
            f"shape {call.result_shape(w)}; pass shape {call.feature_shape(w)}, sharded like "
            "the result's features"
        ) from None
