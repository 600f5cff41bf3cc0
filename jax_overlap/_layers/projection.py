"""What every layer computes: `collective_matmul` on global arrays or on local shards."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_overlap._base import varying
from jax_overlap._layers import layout
from jax_overlap._layers.options import Entries, LayerOptions, entries_of, only, spec_of, without
from jax_overlap._op import checkpoint, explain
from jax_overlap._op.op import collective_matmul

Pair = tuple[jax.Array, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Weights:
    """One layer's parameters. The kernel's contracted dimensions come first."""

    kernel: jax.Array
    bias: jax.Array | None = None
    kernel_spec: PartitionSpec | None = None
    global_shape: tuple[int | None, ...] | None = None
    """The whole kernel's shape, as far as the layer knows it."""
    annotation: PartitionSpec | None = None
    """The kernel's Flax sharding metadata."""


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    contracted: tuple[int, ...]
    """The dimensions of x that meet the kernel's, in order."""
    dtype: Any = None
    precision: Any = None
    preferred_element_type: Any = None


@dataclasses.dataclass(frozen=True)
class Request:
    """One layer's call, in a form that several layers can share."""

    options: LayerOptions
    arithmetic: Arithmetic
    x: jax.Array
    weights: Weights


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The static part of a call, once the layout is known."""

    options: LayerOptions
    arithmetic: Arithmetic
    tokens: layout.Tokens
    kernels: tuple[Entries, ...]
    repeated: frozenset[str] = frozenset()
    """The mesh axes along which every device is known to hold the same x."""

    @property
    def contract(self) -> int:
        return len(self.arithmetic.contracted)

    @property
    def x(self) -> Entries:
        if self.options.splits_output:
            return self.tokens.entries + ((),) * self.contract
        tensor = self.options.tensor_axes
        return without(self.tokens.entries, tensor) + only(self.kernels[0][: self.contract], tensor)

    def bias(self, kernel: Entries) -> Entries:
        return layout.bias_entries(self.options, kernel, self.contract)

    def y(self, kernel: Entries) -> Entries:
        if self.options.splits_output:
            return without(self.tokens.entries, self.options.tensor_axes) + self.bias(kernel)
        return self.tokens.entries + self.bias(kernel)


def project(
    requests: Sequence[Request], *, out_sharding: Any = None, plain: bool = False
) -> tuple[jax.Array, ...]:
    """Serves the requests, which have one input, with one collective.

    With `plain`, global arrays get an ordinary dot, whose result has the same type.
    """
    _check_shareable(requests)
    first = requests[0]
    weights = [request.weights for request in requests]
    options, x = _contracted_last(first.options, jnp.asarray(first.x), first.arithmetic.contracted)
    contract = len(first.arithmetic.contracted)
    leading = x.ndim - contract
    arrays = (x, *(w.kernel for w in weights))

    if plain and not ((found := options.find_mesh(*arrays)) and found.explicit_axes):
        return tuple(_plain_dot(first.arithmetic, x, w, None) for w in weights)
    mesh = options.require_mesh(*arrays)
    kernels = tuple(_kernel_entries(options, mesh, w, contract) for w in weights)
    pairs = tuple((w.kernel, w.bias) for w in weights)

    if layout.is_local(options, mesh):
        tokens = layout.Tokens((), options.collective, layout.sequence_axis(options, mesh, leading))
        plan = _Plan(options, first.arithmetic, tokens, kernels)
        ys = _on_shards(plan, x, pairs)
    else:
        _check_features(x, weights, kernels, mesh, contract)
        options = _follow(options, out_sharding, leading)
        tokens = layout.tokens(options, mesh, x, leading)
        repeated = frozenset(mesh.axis_names) - {*mesh.manual_axes, *sum(tokens.entries, ())}
        plan = _Plan(options, first.arithmetic, tokens, kernels, repeated)
        _check_shardings(plan, mesh, x, weights)
        if plain:
            outs = (
                NamedSharding(mesh, spec_of(only(plan.y(k), mesh.explicit_axes))) for k in kernels
            )
            return tuple(map(functools.partial(_plain_dot, first.arithmetic, x), weights, outs))
        ys = _on_global_arrays(plan, mesh, x, pairs)
    return ys if out_sharding is None else tuple(jax.reshard(y, out_sharding) for y in ys)


def _check_shareable(requests: Sequence[Request]) -> None:
    if not requests:
        raise ValueError("apply_shared needs at least one layer and found none")
    first, *others = requests
    if others and not first.options.splits_output:
        raise ValueError(
            "apply_shared serves layers with collective='all_gather' or None, but found "
            f"collective={first.options.collective!r}; call such layers one by one"
        )
    for index, other in enumerate(others, 1):
        for ours, theirs in (first.options, other.options), (first.arithmetic, other.arithmetic):
            for field in dataclasses.fields(ours):
                a, b = getattr(ours, field.name), getattr(theirs, field.name)
                if field.compare and field.name != "kernel_spec" and a != b:
                    name = "axis" if field.name == "contracted" else field.name
                    raise ValueError(
                        f"apply_shared needs one {name} for all its layers, but layer 0 has {a} "
                        f"and layer {index} has {b}; give them the same {name}"
                    )


def _contracted_last(
    options: LayerOptions, x: jax.Array, contracted: tuple[int, ...]
) -> tuple[LayerOptions, jax.Array]:
    """Moves the contracted dimensions to the end, and counts `axis` among the others."""
    leading = [dim for dim in range(x.ndim) if dim not in contracted]
    if options.axis is not None:
        if not -x.ndim <= options.axis < x.ndim or options.axis % x.ndim not in leading:
            raise ValueError(
                f"{options.axis_argument}={options.axis} is not an uncontracted dimension of x "
                f"(shape {x.shape}); choose {options.axis_argument} from {leading}"
            )
        options = dataclasses.replace(options, axis=leading.index(options.axis % x.ndim))
    order = [*leading, *contracted]
    return options, x if order == sorted(order) else jnp.transpose(x, order)


def _follow(options: LayerOptions, out_sharding: Any, leading: int) -> LayerOptions:
    """Scatters along the dimension that `out_sharding` splits, when nothing else names one."""
    unnamed = options.axis is None and options.activation_spec is None
    if out_sharding is None or options.collective != "reduce_scatter" or not unnamed:
        return options
    entries = entries_of(getattr(out_sharding, "spec", out_sharding))[:leading]
    dims = (dim for dim, axes in enumerate(only(entries, options.tensor_axes)) if axes)
    return dataclasses.replace(options, axis=next(dims, None))


def _kernel_entries(
    options: LayerOptions, mesh: AbstractMesh, weights: Weights, contract: int
) -> Entries:
    kernel = weights.kernel
    stored = layout.typed_entries(kernel)
    if weights.annotation is not None and not mesh.are_all_axes_explicit:
        # The type does not show every axis. Metadata with logical names says nothing of the mesh.
        annotated = entries_of(weights.annotation, kernel.ndim)
        if len(annotated) == kernel.ndim and only(annotated, mesh.axis_names) == annotated:
            stored = annotated
    own = dataclasses.replace(options, kernel_spec=weights.kernel_spec)
    own.check_names(mesh)
    entries = layout.kernel_entries(own, mesh, kernel.shape, contract, stored)
    if (shape := weights.global_shape) is not None:
        layout.check_shard_shape(mesh, "kernel", kernel.shape, shape, entries)
        if weights.bias is not None:
            bias = layout.bias_entries(options, entries, contract)
            layout.check_shard_shape(mesh, "bias", weights.bias.shape, shape[contract:], bias)
    return entries


def _check_features(
    x: jax.Array,
    weights: Sequence[Weights],
    kernels: Sequence[Entries],
    mesh: AbstractMesh,
    contract: int,
) -> None:
    for w, entries in zip(weights, kernels, strict=True):
        manual = only(entries[:contract], mesh.manual_axes)
        wanted = tuple(
            n * layout.size(mesh, a) for n, a in zip(w.kernel.shape, manual, strict=False)
        )
        if x.shape[x.ndim - contract :] != wanted:
            raise ValueError(
                f"the kernel takes {wanted} input features but x has "
                f"{x.shape[x.ndim - contract :]}; change the layer's in_features"
            )


def _check_shardings(
    plan: _Plan, mesh: AbstractMesh, x: jax.Array, weights: Sequence[Weights]
) -> None:
    layout.check_no_exchange(mesh, "x", x, plan.x, "change activation_spec or collective")
    for w, entries in zip(weights, plan.kernels, strict=True):
        layout.check_no_exchange(mesh, "the kernel", w.kernel, entries, "change kernel_spec")


def _plain_dot(
    arithmetic: Arithmetic, x: jax.Array, weights: Weights, out_sharding: NamedSharding | None
) -> jax.Array:
    y = jnp.tensordot(
        x.astype(arithmetic.dtype),
        weights.kernel.astype(arithmetic.dtype),
        len(arithmetic.contracted),
        precision=arithmetic.precision,
        preferred_element_type=arithmetic.preferred_element_type,
        out_sharding=out_sharding,
    )
    if weights.bias is None:
        return y
    return y + lax.broadcast_to_rank(weights.bias.astype(arithmetic.dtype), y.ndim)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_global_arrays(
    plan: _Plan, mesh: AbstractMesh, x: jax.Array, pairs: tuple[Pair, ...]
) -> tuple[jax.Array, ...]:
    def spec(entries: Entries, array: jax.Array) -> PartitionSpec:
        reduced = jax.typeof(array).sharding.spec.reduced
        return spec_of(without(entries, mesh.manual_axes)).update(reduced=reduced)

    pair_specs = tuple(
        (spec(entries, kernel), None if bias is None else spec(plan.bias(entries), bias))
        for entries, (kernel, bias) in zip(plan.kernels, pairs, strict=True)
    )
    in_specs = (spec(plan.x, x), pair_specs)
    operands = jax.tree.map(functools.partial(layout.reshard, mesh), (x, pairs), in_specs)
    out_specs = tuple(spec_of(plan.y(entries)) for entries in plan.kernels)
    mapped = functools.partial(_shard_map, functools.partial(_on_shards, plan), in_specs, out_specs)
    if not (mesh.explicit_axes and mesh.auto_axes):
        return mapped(mesh, *operands)
    # On a mixed mesh JAX would reshuffle shard_map's residuals, to put the Explicit axes first.
    typed = tuple(spec_of(only(plan.y(k), mesh.explicit_axes)) for k in plan.kernels)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            lambda *operands: mapped(jax.sharding.get_abstract_mesh(), *operands),
            axes=mesh.explicit_axes,
            out_sharding=typed,
        )
        return tuple(automatic(*operands))


def _shard_map(
    local: Callable[..., Any], in_specs: Any, out_specs: Any, mesh: AbstractMesh, *operands: Any
) -> tuple[jax.Array, ...]:
    """Maps every axis that is not yet manual: over any other, XLA would repeat the matmul."""
    if not mesh.manual_axes:
        # The default axis_names leave out an Explicit axis that an enclosing vmap has taken.
        whole = jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
        return tuple(whole(*operands))

    axes = frozenset(mesh.axis_names) - set(mesh.manual_axes)
    shard_map = functools.partial(jax.shard_map, mesh=mesh, axis_names=axes)
    forward = shard_map(local, in_specs=in_specs, out_specs=out_specs)
    # JAX cannot carry residuals out of a shard_map that lies inside another. So the backward pass
    # gets a shard_map of its own, in which it repeats the gathers and nothing else.
    backward = shard_map(
        lambda operands, dys: jax.vjp(local, *operands)[1](dys),
        in_specs=(in_specs, out_specs),
        out_specs=jax.tree.map(PartitionSpec.to_ct_spec, in_specs),
    )
    nested = jax.custom_vjp(lambda x, pairs: forward(x, pairs))
    nested.defvjp(lambda *operands: (nested(*operands), operands), backward)
    return tuple(checkpoint.saveable(y) for y in nested(*operands))


def _on_shards(plan: _Plan, x: jax.Array, pairs: tuple[Pair, ...]) -> tuple[jax.Array, ...]:
    options, arithmetic = plan.options, plan.arithmetic
    kernels = tuple(
        _gather_stored(plan, x, kernel, entries)
        for (kernel, _), entries in zip(pairs, plan.kernels, strict=True)
    )
    biases = tuple(bias for _, bias in pairs)
    with explain.note(plan.tokens.substitution):
        ys = collective_matmul(
            x,
            kernels if options.splits_output else kernels[0],
            bias=biases if options.splits_output else biases[0],
            axis_name=options.axis_name,
            collective=plan.tokens.collective,
            axis=plan.tokens.axis,
            contract=plan.contract,
            dtype=arithmetic.dtype,
            precision=arithmetic.precision,
            preferred_element_type=arithmetic.preferred_element_type,
            engine=options.engine,
            save_gathered=options.save_gathered,
        )
    return tuple(ys) if options.splits_output else (ys,)


def _gather_stored(plan: _Plan, x: jax.Array, kernel: jax.Array, entries: Entries) -> jax.Array:
    """Gathers the kernel over the axes that only store it (FSDP), after the cast."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    stored = only(without(entries, plan.options.tensor_axes), manual)
    if not any(stored):
        return kernel
    dtype = plan.arithmetic.dtype or kernel.dtype
    # The axes along which x differs, where the kernel's gradient is a sum.
    summed = varying.of(x)

    def gather(w: jax.Array) -> jax.Array:
        for dim, axes in enumerate(stored):
            for repeated, run in itertools.groupby(axes[::-1], plan.repeated.__contains__):
                to = "invarying" if repeated else "varying"
                w = lax.all_gather(w, tuple(run)[::-1], axis=dim, tiled=True, to=to)
        return varying.cast(w, summed)

    @jax.custom_jvp
    def cast_and_gather(w: jax.Array) -> jax.Array:
        return gather(w.astype(dtype))

    @cast_and_gather.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Casting last makes the transpose sum the gradient in the parameter's own dtype.
        return cast_and_gather(*primals), gather(*tangents).astype(dtype)

    gathered: jax.Array = cast_and_gather(kernel)
    return gathered
