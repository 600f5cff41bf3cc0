"""Decides how a layer's activation and kernel lie on the mesh, or says which argument to change.

The kernel's contracted dimensions come first here, and the activation's come last.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_overlap._layers.options import Entries, LayerOptions, entries_of, only, spec_of, without


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The layout of the activation's leading dimensions, and the collective that suits it."""

    entries: Entries
    """On the sequence-parallel side."""
    collective: str | None
    axis: int | None
    """One past the leading dimensions is the hidden one."""
    substitution: str = ""
    """Why `collective` is not the one that the layer asked for."""
    hidden: tuple[str, ...] = ()
    """The axes of the hidden dimension, on that side."""

    def with_features(self, count: int) -> Entries:
        """The entries of the whole activation."""
        return self.entries + _append(((),) * count, 0, self.hidden)


def size(mesh: AbstractMesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def typed_entries(array: jax.Array) -> Entries:
    """The Explicit axes that shard `array`."""
    aval = jax.typeof(array)
    return entries_of(aval.sharding.spec, aval.ndim)


def is_local(options: LayerOptions, mesh: AbstractMesh) -> bool:
    """Whether the caller's `shard_map` has already split the arrays among the ranks."""
    manual = [axis in mesh.manual_axes for axis in options.tensor_axes]
    if any(manual) and not all(manual):
        raise ValueError(
            f"the enclosing shard_map is manual over {mesh.manual_axes}, which is only part of "
            f"axis_name={options.axis_name!r}; make it manual over all of axis_name or none"
        )
    return all(manual)


def kernel_entries(
    options: LayerOptions,
    mesh: AbstractMesh,
    shape: tuple[int, ...],
    contract: int,
    stored: Entries | None = None,
) -> Entries:
    """The kernel's sharding: `kernel_spec`, else what is `stored`, with the tensor axis added."""
    tensor = options.tensor_axes
    splittable = range(contract, len(shape)) if options.splits_output else range(contract)
    side = "an output" if options.splits_output else "an input"
    if not splittable:
        raise ValueError(
            f"collective={options.collective!r} splits {side} dimension of the kernel, and a "
            f"kernel of shape {shape} has none; use the stock layer"
        )
    example = _append(((),) * len(shape), splittable[0], tensor)
    if options.kernel_spec is not None:
        entries = entries_of(options.kernel_spec, len(shape))
        found = f"kernel_spec={options.kernel_spec}"
    else:
        entries = stored or ((),) * len(shape)
        if not any(only(entries, tensor)):
            entries = _append(entries, splittable[0], tensor)
        found = f"the kernel's inferred sharding {spec_of(entries)}"
    if len(entries) != len(shape):
        raise ValueError(
            f"{found} has {len(entries)} entries for a kernel of shape {shape}; give kernel_spec "
            f"one entry per dimension, such as {spec_of(example)}"
        )
    # Gathering an axis that is major to the tensor axis would interleave the ranks' features.
    if not any(_starts_with(mesh, entries[dim], tensor) for dim in splittable):
        raise ValueError(
            f"collective={options.collective!r} needs {options.axis_name!r} first in the entry of "
            f"{side} dimension of the kernel, but found {found}; store the kernel with a "
            f"kernel_spec such as {spec_of(example)}, or change collective"
        )
    for dim, axes in enumerate(without(entries, mesh.manual_axes)):
        if shape[dim] % size(mesh, axes):
            raise ValueError(
                f"{found} splits dimension {dim} of a kernel of shape {shape} over {axes} (size "
                f"{size(mesh, axes)}), which does not divide it; change the layer's features, or "
                "pass a kernel_spec that splits another dimension"
            )
    return entries


def bias_entries(options: LayerOptions, kernel: Entries, contract: int) -> Entries:
    """The sharding of the bias, and of the output's features."""
    return only(kernel[contract:], options.tensor_axes)


def check_shard_shape(
    mesh: AbstractMesh,
    name: str,
    found: Sequence[int],
    full: Sequence[int | None],
    entries: Entries,
) -> None:
    """Refuses a parameter that the enclosing `shard_map` split otherwise than `entries` says."""
    manual = only(entries, mesh.manual_axes)
    whole = [n * size(mesh, axes) for n, axes in zip(found, manual, strict=False)]
    if len(found) != len(full) or any(n not in (None, m) for n, m in zip(full, whole, strict=True)):
        remedy = (
            f"give it in_specs={spec_of(manual)} in the enclosing shard_map, or change kernel_spec"
            if mesh.manual_axes
            else "load a parameter of the layer's shape, or change the layer's features"
        )
        raise ValueError(
            f"the layer's {name} has the global shape {tuple(full)} and the sharding "
            f"{spec_of(entries)}, but arrived with the shape {tuple(found)}; {remedy}"
        )


def sequence_axis(options: LayerOptions, mesh: AbstractMesh, leading: int) -> int | None:
    """The dimension that the layer's arguments give to the tensor axis, if they do."""
    if options.activation_spec is None:
        return options.axis
    given = _given_entries(options, mesh, leading)
    return _locate(options, mesh, given, f"activation_spec={options.activation_spec}")


def tokens(
    options: LayerOptions, mesh: AbstractMesh, x: jax.Array, leading: int, hidden_size: int
) -> Tokens:
    """Lays out the leading dimensions of the global array `x`, and the hidden one after them."""
    tensor = options.tensor_axes
    if options.activation_spec is not None:
        entries = _given_entries(options, mesh, leading)
        axis = sequence_axis(options, mesh, leading)
    else:
        entries, axis = _infer(options, mesh, x, leading)
    wanted, sizes = without(entries, mesh.manual_axes), (*x.shape[:leading], hidden_size)
    entries = tuple(_dividing(mesh, a, n, tensor) for a, n in zip(wanted, sizes, strict=True))
    entries, hidden = entries[:leading], entries[leading]
    if not options.splits_sequence or hidden or any(only(entries, tensor)):
        return Tokens(entries, options.collective, axis, hidden=hidden)
    if axis is None:
        why = f"x is not split over {options.axis_name!r}"
    else:
        name = "the hidden dimension" if axis == leading else f"axis {axis} of x"
        why = (
            f"{name} (size {sizes[axis]}) does not divide by {wanted[axis]} "
            f"(size {size(mesh, wanted[axis])})"
        )
    if options.splits_output:
        return Tokens(entries, None, None, f"a local matmul replaces all_gather: {why}")
    return Tokens(entries, "all_reduce", None, f"all_reduce replaces reduce_scatter: {why}")


def check_no_exchange(
    mesh: AbstractMesh, name: str, array: jax.Array, wanted: Entries, remedy: str
) -> None:
    """Refuses an array whose Explicit sharding only a collective could turn into `wanted`."""
    real = [axis for axis in mesh.explicit_axes if mesh.shape[axis] > 1]
    found = typed_entries(array)
    for has, wants in zip(only(found, real), only(wanted, real), strict=True):
        if wants[: len(has)] != has:
            raise ValueError(
                f"the layer needs {name} sharded as {spec_of(wanted)} but found {spec_of(found)}, "
                f"which would cost another collective; {remedy}, or jax.reshard {name} first"
            )


def reshard(mesh: AbstractMesh, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Gives `array` the Explicit part of `spec`."""
    entries = only(entries_of(spec, array.ndim), mesh.explicit_axes)
    if entries == typed_entries(array):
        return array
    explicit = spec_of(entries).update(reduced=spec.reduced)
    resharded: jax.Array = jax.reshard(array, NamedSharding(mesh, explicit))
    return resharded


def _given_entries(options: LayerOptions, mesh: AbstractMesh, leading: int) -> Entries:
    """Those of the leading dimensions, and that of the hidden one."""
    assert options.activation_spec is not None
    entries, tensor = entries_of(options.activation_spec, leading + 1), options.tensor_axes
    (others,) = without(entries[leading : leading + 1], tensor)
    if size(mesh, others) > 1 or any(entries[leading + 1 :]):
        raise ValueError(
            f"activation_spec={options.activation_spec} shards more than the {leading} leading "
            "dimensions of x; give activation_spec no entry for the features, or only "
            f"{options.axis_name!r} for the first of them"
        )
    return entries[:leading] + without(entries[leading : leading + 1], others)


def _infer(
    options: LayerOptions, mesh: AbstractMesh, x: jax.Array, leading: int
) -> tuple[Entries, int | None]:
    tensor = options.tensor_axes
    typed = (*typed_entries(x), ())
    entries = typed[:leading] + only(typed[leading : leading + 1], tensor)
    unseen = tuple(a for a in mesh.auto_axes if a not in tensor and mesh.shape[a] > 1)
    if unseen:
        example = spec_of((unseen[:1], tensor if options.splits_sequence else ()))
        raise ValueError(
            f"the mesh's axes {unseen} are Auto, so the layer cannot see how they shard x; pass "
            f"an activation_spec, such as {example} for [batch, sequence, features]"
        )
    if not options.splits_sequence:
        return without(entries, tensor), None
    if options.collective == "all_gather" and set(tensor) <= set(mesh.explicit_axes):
        if any(only(entries, tensor)):
            return entries, _locate(options, mesh, entries, f"x sharded as {spec_of(entries)}")
        # Every rank already holds every token, as it does in decoding.
        return entries, None
    axis = leading - 1 if options.axis is None else options.axis
    if axis < 0:
        return without(entries, tensor), None
    return _append(without(entries, tensor), axis, tensor), axis


def _locate(options: LayerOptions, mesh: AbstractMesh, entries: Entries, found: str) -> int | None:
    """The dimension that `entries` splits over the tensor axis."""
    tensor = options.tensor_axes
    if not options.splits_sequence:
        if any(only(entries, tensor)):
            raise ValueError(
                f"collective={options.collective!r} keeps every token on every rank, but found "
                f"{found}; remove {options.axis_name!r} from activation_spec, or change collective"
            )
        return None
    dims = [d for d, axes in enumerate(entries) if _starts_with(mesh, axes[::-1], tensor[::-1])]
    if not dims:
        example = spec_of(_append(without(entries, tensor), max(len(entries) - 2, 0), tensor))
        raise ValueError(
            f"collective={options.collective!r} needs {options.axis_name!r} last in one entry of "
            f"activation_spec, such as {example}, but found {found}; change activation_spec"
        )
    if options.axis not in (None, dims[0]):
        raise ValueError(
            f"{options.axis_argument} names dimension {options.axis} of x, but {found} has "
            f"{options.axis_name!r} on dimension {dims[0]}; leave {options.axis_argument} out"
        )
    return dims[0]


def _append(entries: Entries, dim: int, axes: tuple[str, ...]) -> Entries:
    return tuple(entry + axes if d == dim else entry for d, entry in enumerate(entries))


def _starts_with(mesh: AbstractMesh, axes: tuple[str, ...], head: tuple[str, ...]) -> bool:
    """Whether `axes` starts with `head`, leaving aside other axes of size 1."""
    return tuple(a for a in axes if a in head or mesh.shape[a] > 1)[: len(head)] == head


def _dividing(
    mesh: AbstractMesh, axes: tuple[str, ...], length: int, tensor: tuple[str, ...]
) -> tuple[str, ...]:
    """`axes`, less as many minor ones as it takes to divide `length`. `tensor` goes as a whole."""
    if length % size(mesh, axes):
        axes = tuple(a for a in axes if a not in tensor)
    while length % size(mesh, axes):
        axes = axes[:-1]
    return axes
