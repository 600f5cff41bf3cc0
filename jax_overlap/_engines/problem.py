"""A call in the form that our engines take, and the XLA custom call that carries it.

    all_gather      x [outer, rows, K], w_i [K, N_i]
                    -> y_i [outer, ranks * rows, N_i] for each weight, then the gathered x
    reduce_scatter  x_i [outer, ranks * rows, K_i], w_i [K_i, N] -> y [outer, rows, N]
    all_reduce      x_i [1, rows, K_i], w_i [K_i, N]             -> y [1, rows, N]

The two reductions sum over their (x_i, w_i) pairs. With `transposed`, each weight is [N, K].
There is one bias per y, or none at all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base import extension
from jax_overlap._base.state import CallShape, GroupInfo, Link, Refusal

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
_DTYPES = ("bfloat16", "float16", "float32")
_TENSOR_FLOAT32 = 3


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Overrides of an engine's choices; `kernels/problem.h` describes them. Zero is automatic."""

    tile_strips: int = 0
    tail_strips: int = 0
    tail_columns: int = 0
    group_rows: int = 0
    lead_rows: int = 0
    piece_rows: int = 0
    gather_lag: int = 0
    hop_bytes: int = 0
    pairing: int = 0
    movers: int = 0
    splits: int = 0
    by_shard: int = 0
    shard_pieces: int = 0

    def encode(self) -> list[int]:
        return list(dataclasses.astuple(self))


def default_tuning(link: Link) -> Tuning:
    """The engines' own choice suits NVLink. PCIe moves about a sixteenth as much during a hop."""
    return Tuning(hop_bytes=128 << 10) if link == "pcie" else Tuning()


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static description of one call; it mirrors `kernels/problem.h`."""

    collective: str
    dtype: str
    transposed: bool
    ranks: int
    outer: int
    rows: int
    n: tuple[int, ...]
    k: tuple[int, ...]
    tf32: bool = False
    """float32 operands may be multiplied as TF32."""

    @classmethod
    def of(
        cls,
        collective: str,
        ranks: int,
        xs: Sequence[Shaped],
        ws: Sequence[Shaped],
        transposed: bool = False,
        tf32: bool = False,
    ) -> Problem:
        outer, rows, _ = xs[0].shape
        n = tuple(w.shape[0 if transposed else 1] for w in ws)
        return cls(
            collective,
            jnp.dtype(xs[0].dtype).name,
            transposed,
            ranks,
            outer,
            rows // ranks if collective == "reduce_scatter" else rows,
            n if collective == "all_gather" else n[:1],
            tuple(x.shape[2] for x in xs),
            tf32 and xs[0].dtype == jnp.float32,
        )

    @property
    def shape(self) -> CallShape:
        """Of the first weight."""
        m = self.outer * self.rows * (1 if self.collective == "all_reduce" else self.ranks)
        kind = self.collective, self.dtype, self.transposed
        return CallShape(*kind, self.ranks, m, self.n[0], self.k[0])

    def encode(self) -> list[int]:
        """The words that `ffi/attributes.h` decodes."""
        dtype = _TENSOR_FLOAT32 if self.tf32 else _DTYPES.index(self.dtype)
        head = [COLLECTIVES.index(self.collective), dtype]
        head += [int(self.transposed), self.ranks, self.outer, self.rows]
        return [*head, len(self.n), len(self.k), *self.n, *self.k]

    def result_shapes(self) -> list[tuple[int, int, int]]:
        if self.collective == "all_gather":
            return [(self.outer, self.ranks * self.rows, n) for n in self.n + self.k]
        return [(self.outer, self.rows, self.n[0])]


def workspace_refusal(needed: int, workspace_bytes: int) -> Refusal | None:
    if needed <= workspace_bytes:
        return None
    return Refusal(
        f"this call needs a workspace of {needed} bytes and the group has {workspace_bytes}; "
        f"close the group and pass workspace_bytes={needed} to initialize",
        mendable=True,
    )


def custom_call(
    target: str,
    info: GroupInfo,
    problem: Problem,
    tuning: Tuning,
    operands: Sequence[jax.Array],
    extra_results: Sequence[jax.ShapeDtypeStruct] = (),
) -> list[jax.Array]:
    """The first operand is the int32 row-major index of this device in the mesh."""
    extension.register_handlers()
    results = [jax.ShapeDtypeStruct(shape, problem.dtype) for shape in problem.result_shapes()]
    return list(
        jax.ffi.ffi_call(target, [*results, *extra_results])(
            *operands,
            group=info.key,
            problem=np.array(problem.encode(), np.int64),
            tuning=np.array(tuning.encode(), np.int64),
        )
    )
