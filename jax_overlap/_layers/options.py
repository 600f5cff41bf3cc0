"""The arguments that the layers add to Flax's, and what can be checked without any array."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_overlap._base.compat import flax_support
from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._op.quantized import check_recipe

AxisName = str | tuple[str, ...]
Entries = tuple[tuple[str, ...], ...]
"""A `PartitionSpec` in one form: for each dimension, its mesh axes from major to minor."""


def as_tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def entries_of(spec: PartitionSpec, ndim: int = 0) -> Entries:
    """The entries of `spec`, padded to `ndim`."""
    entries = tuple(axes_of(entry) for entry in spec.partitions)
    return entries + ((),) * (ndim - len(entries))


def spec_of(entries: Iterable[tuple[str, ...]]) -> PartitionSpec:
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in entries))


def only(entries: Entries, kept: Iterable[str]) -> Entries:
    kept = set(kept)
    return tuple(tuple(a for a in axes if a in kept) for axes in entries)


def without(entries: Entries, dropped: Iterable[str]) -> Entries:
    dropped = set(dropped)
    return tuple(tuple(a for a in axes if a not in dropped) for axes in entries)


def check_no_qwix_rule(stock: str) -> None:
    """Qwix rewrites a module's calls of `lax.dot_general`, and would pass over ours in silence."""
    rule = flax_support.qwix_rule()
    effects = ("rank", "weight_qtype", "act_qtype", "bwd_qtype")
    if any(getattr(rule, name, None) is not None for name in effects):
        raise ValueError(
            f"Qwix's {type(rule).__name__} with module_path={rule.module_path!r} matches a "
            f"jax_overlap layer, whose collective matmul Qwix cannot rewrite; use {stock} there, "
            "which has the same parameters, or change module_path to leave the layer out"
        )


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    """See `jax_overlap.dot_general` for the fields."""

    axis_name: AxisName
    collective: str | None
    activation_spec: PartitionSpec | None = None
    kernel_spec: PartitionSpec | None = None
    axis: int | None = None
    mesh: Mesh | AbstractMesh | None = None
    engine: str = "auto"
    save_gathered: bool = True
    quantize: str | None = None
    axis_argument: str = dataclasses.field(default="axis", compare=False, repr=False)
    """What the layer calls `axis`, for error messages."""

    def __post_init__(self) -> None:
        if self.collective not in (known := (*COLLECTIVES, None)):
            raise ValueError(f"collective must be one of {known}, not {self.collective!r}")
        check_recipe(self.quantize)
        names = self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"axis_name must be a mesh axis's name or a tuple of names, not {self.axis_name!r}"
            )
        for argument in ("activation_spec", "kernel_spec"):
            spec = getattr(self, argument)
            if spec is not None and not isinstance(spec, PartitionSpec):
                raise TypeError(
                    f"{argument} must be a jax.sharding.PartitionSpec or None, not {spec!r}"
                )

    @property
    def tensor_axes(self) -> tuple[str, ...]:
        return axes_of(self.axis_name)

    @property
    def splits_output(self) -> bool:
        """The ranks share out the kernel's output features, and not its input features."""
        return self.collective in ("all_gather", None)

    @property
    def splits_sequence(self) -> bool:
        """On one side of the layer, the ranks share out the tokens."""
        return self.collective in ("all_gather", "reduce_scatter")

    def find_mesh(self, *arrays: jax.Array) -> AbstractMesh | None:
        """The enclosing `shard_map`'s mesh, else the layer's, the context's or an array's."""
        context = jax.sharding.get_abstract_mesh()
        if self.mesh is not None and not context.manual_axes:
            return self.mesh.abstract_mesh
        meshes = (context, *(jax.typeof(array).sharding.mesh for array in arrays))
        return next((mesh for mesh in meshes if not mesh.empty), None)

    def require_mesh(self, *arrays: jax.Array) -> AbstractMesh:
        mesh = self.find_mesh(*arrays)
        if mesh is None:
            raise ValueError(
                f"a layer with axis_name={self.axis_name!r} needs a mesh and found none; call "
                "jax.set_mesh(mesh) or pass mesh= to the layer (it cannot see `with mesh:`)"
            )
        self.check_names(mesh)
        return mesh

    def check_names(self, mesh: AbstractMesh) -> None:
        named = {"axis_name": self.tensor_axes}
        for argument in ("activation_spec", "kernel_spec"):
            if (spec := getattr(self, argument)) is not None:
                named[argument] = sum(entries_of(spec), ())
        for argument, axes in named.items():
            if not set(axes) <= set(mesh.axis_names) or len(set(axes)) < len(axes):
                raise ValueError(
                    f"{argument}={getattr(self, argument)!r} does not fit the mesh; name only "
                    f"its axes {mesh.axis_names}, each at most once"
                )
