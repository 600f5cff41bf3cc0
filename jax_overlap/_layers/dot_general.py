"""A stand-in for `lax.dot_general`, for the `dot_general=` hook of stock layers."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_overlap._layers.options import AxisName, LayerOptions, entries_of, spec_of
from jax_overlap._layers.projection import Arithmetic, Request, Weights, project


@dataclasses.dataclass(frozen=True)
class DotGeneral:
    """What `dot_general` returns. Equal arguments give equal, hashable objects."""

    options: LayerOptions

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        (lhs_contracted, rhs_contracted), (lhs_batch, _) = dimension_numbers
        if len(lhs_batch):
            raise ValueError(
                f"dot_general serves one kernel for all tokens, but found the batch dimensions "
                f"{tuple(lhs_batch)}; leave out the layer's batch_axis or batch_dims"
            )
        order = [*rhs_contracted, *(d for d in range(rhs.ndim) if d not in rhs_contracted)]
        kernel_spec = self.options.kernel_spec
        if order != sorted(order):
            rhs = jnp.transpose(rhs, order)
            if kernel_spec is not None and len(kernel_spec) <= rhs.ndim:
                entries = entries_of(kernel_spec, rhs.ndim)
                kernel_spec = spec_of(entries[dim] for dim in order)
        arithmetic = Arithmetic(tuple(lhs_contracted), None, precision, preferred_element_type)
        request = Request(self.options, arithmetic, lhs, Weights(rhs, kernel_spec=kernel_spec))
        return project([request], out_sharding=out_sharding)[0]


def dot_general(
    *,
    axis_name: AxisName,
    collective: str | None,
    activation_spec: PartitionSpec | None = None,
    kernel_spec: PartitionSpec | None = None,
    axis: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    engine: str = "auto",
    save_gathered: bool = True,
) -> DotGeneral:
    """Returns a `lax.dot_general` that runs as a collective matmul.

    It takes global arrays under plain `jit`, and local shards inside a `shard_map` over
    `axis_name`. On global arrays, a leading dimension that its mesh axes do not divide is
    replicated: "all_gather" becomes a local matmul and "reduce_scatter" becomes "all_reduce".

    Args:
        axis_name: The mesh axis, or tuple of axes, of tensor parallelism.
        collective: "all_gather" or None split the kernel's output features among the ranks;
            "reduce_scatter" and "all_reduce" split its input features. See `collective_matmul`.
        activation_spec: Shards the leading dimensions on the sequence-parallel side, with
            `axis_name` last in its entry: `P("data", "tp")` for `[batch, sequence, features]`.
            It is needed only where the mesh has Auto axes besides `axis_name`.
        kernel_spec: The kernel's stored sharding, with `axis_name` first in its entry. The kernel
            is gathered over its other axes (FSDP). By default it is the kernel's own sharding,
            with `axis_name` on the first output or input dimension.
        axis: The dimension of the input that is gathered or scattered. By default it is where
            `activation_spec` or the input has `axis_name`, else the last uncontracted one.
        mesh: By default, that of `jax.set_mesh` or of the arrays.
        engine: As in `collective_matmul`.
        save_gathered: As in `collective_matmul`.
    """
    return DotGeneral(
        LayerOptions(
            axis_name, collective, activation_spec, kernel_spec, axis, mesh, engine, save_gathered
        )
    )
