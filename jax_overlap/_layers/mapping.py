"""The `shard_map` that a layer opens for global arrays, alone or inside the caller's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jax_overlap._layers import layout
from jax_overlap._layers.options import entries_of
from jax_overlap._op import checkpoint


def over_free_axes(
    local: Callable[..., Any],
    in_specs: Any,
    out_specs: Any,
    check_vma: bool,
    mesh: AbstractMesh,
    *operands: Any,
) -> tuple[jax.Array, ...]:
    """Maps every axis that is not yet manual: over any other, XLA would repeat the matmul."""
    if not mesh.manual_axes:
        # The default axis_names leave out an Explicit axis that an enclosing vmap has taken.
        whole = jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
        return tuple(whole(*operands))
    ys = _nested(local, in_specs, out_specs, check_vma, mesh, *operands)
    return tuple(checkpoint.saveable(y) for y in ys)


def _nested(
    local: Callable[..., Any],
    in_specs: Any,
    out_specs: Any,
    check_vma: bool,
    mesh: AbstractMesh,
    *operands: Any,
) -> Any:
    """JAX cannot carry residuals out of a `shard_map` that lies inside another.

    So each backward pass gets a `shard_map` of its own, in which it repeats the gathers.
    """
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)

    def repeats(spec: PartitionSpec) -> tuple[str, ...]:
        named = {*sum(entries_of(spec), ()), *spec.reduced, *spec.unreduced}
        return tuple(axis for axis in free if axis not in named)

    def pull_back(operands: Any, dys: Any) -> Any:
        pullback = jax.vjp(local, *operands)[1]
        if check_vma:
            return pullback(dys)
        # Without check_vma, the devices that repeat a value each hold a share of its cotangent.
        shares = jax.tree.map(lambda dy, s: dy / layout.size(mesh, repeats(s)), dys, out_specs)
        return jax.tree.map(lambda d, s: lax.psum(d, repeats(s)), pullback(shares), in_specs)

    forward = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=frozenset(free),
        check_vma=check_vma,
    )
    dy_specs, gradient_specs = jax.tree.map(PartitionSpec.to_ct_spec, (out_specs, in_specs))
    backward = functools.partial(
        _nested, pull_back, (in_specs, dy_specs), gradient_specs, check_vma, mesh
    )
    nested = jax.custom_vjp(lambda operands: forward(*operands))
    nested.defvjp(lambda operands: (nested(operands), operands), lambda *a: (backward(*a),))
    return nested(jax.tree.map(lambda v: _reverse_only_p.bind(v, tangent=False), operands))


def _lower_reverse_only(ctx: Any, value: Any, *, tangent: bool) -> list[Any]:
    # Reverse mode transposes every tangent away, so only forward mode lowers one.
    if tangent:
        raise TypeError(
            "a layer has no forward-mode derivative under a shard_map that leaves its axis_name "
            "unmapped; add axis_name to that shard_map's axis_names, or use jax.grad or jax.vjp"
        )
    return [value]


_reverse_only_p = Primitive("reverse_mode_only")
_reverse_only_p.def_impl(lambda value, **_: value)
_reverse_only_p.def_abstract_eval(lambda value, **_: value)
ad.defjvp(_reverse_only_p, lambda dv, value, **_: _reverse_only_p.bind(dv, tangent=True))
ad.primitive_transposes[_reverse_only_p] = lambda dy, value, **_: [dy]
batching.defvectorized(_reverse_only_p)
mlir.register_lowering(_reverse_only_p, _lower_reverse_only)
