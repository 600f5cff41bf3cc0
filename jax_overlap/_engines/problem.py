"""A call in the form that our engines take. kernels/common/problem.h is its twin.

    all_gather      x [outer, rows, K], w_i [K, N_i]
                    -> y_i [outer, ranks * rows, N_i] for each weight, then the gathered x
    reduce_scatter  x_i [outer, ranks * rows, K_i], w_i [K_i, N] -> y [outer, rows, N]
    all_reduce      x_i [1, rows, K_i], w_i [K_i, N]             -> y [1, rows, N]

Where the ranks split the hidden dimension:

    all_gather      x [1, rows, K / ranks], w_i [K, N_i] -> y_i [1, rows, N_i], then the gathered x
    reduce_scatter  x_i [1, rows, K_i], w_i [K_i, N]     -> y [1, rows, N / ranks]

The two reductions sum over their (x_i, w_i) pairs. There is one bias per y, or none at all.
FP8 operands may have scales, in the forms of `scaling`: that of x, then one for each weight. A
gather's last result is then the gathered x's scale.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base.state import CallShape
from jax_overlap._engines.collectives import COLLECTIVES, Collective
from jax_overlap._engines.scaling import E4M3, E5M2, SCALINGS, is_fp8, scale_shape


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Format:
    dtype: str
    layout: Literal["row_major", "column_major"] = "row_major"

    @property
    def bytes(self) -> int:
        return jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static description of one call. The native code reads each field by its name."""

    collective: str
    x: Format
    w: Format
    """Of `[K, N]`: a column-major weight is stored `[N, K]`."""
    bias: Format
    partial: Format
    """A reduction's partial products, as they travel."""
    out: Format
    x_scaling: str
    w_scaling: str
    promotes: bool
    """FP8 products are added in float32 after every 128 of K."""
    biased: bool
    tf32: bool
    """float32 operands may be multiplied as TF32."""
    hidden: bool
    """The ranks split K of a gather, or N of a reduce-scatter. `k` and `n` are still whole."""
    drops_gathered: bool
    """Nothing reads the gathered x, so an engine may leave parts of it unwritten."""
    ranks: int
    outer: int
    rows: int
    parts: int
    n: tuple[int, ...]
    k: tuple[int, ...]

    @classmethod
    def of(
        cls,
        collective: str,
        ranks: int,
        xs: Sequence[Shaped],
        ws: Sequence[Shaped],
        biases: Sequence[Shaped] = (),
        transposed: bool = False,
        tf32: bool = False,
        *,
        hidden: bool = False,
        result: Any = None,
        drops_gathered: bool = False,
        scalings: tuple[str, str] = ("none", "none"),
        promotes: bool = False,
    ) -> Problem:
        """The results and the partial products have the dtype `result`, by default that of x."""
        kind, parts = COLLECTIVES[collective], len(ws)
        outer, rows, _ = xs[0].shape
        x, w, bias = (jnp.dtype((*arrays, xs[0])[0].dtype).name for arrays in (xs, ws, biases))
        out = Format(x if result is None else jnp.dtype(result).name)
        if is_fp8(x) and not biases:
            bias = out.dtype if out.bytes == 2 else "bfloat16"
        return cls(
            collective,
            x=Format(x),
            w=Format(w, "column_major" if transposed else "row_major"),
            bias=Format(bias),
            partial=out,
            out=out,
            x_scaling=scalings[0],
            w_scaling=scalings[1],
            promotes=is_fp8(x) and (promotes or "block" in scalings),
            biased=bool(biases),
            tf32=tf32 and x == "float32",
            hidden=hidden,
            drops_gathered=drops_gathered and kind.gathers,
            ranks=ranks,
            outer=outer,
            rows=rows if hidden else kind.gemm_rows(rows, ranks) // kind.shards(ranks),
            parts=parts,
            n=tuple(v.shape[0 if transposed else 1] for v in ws[: kind.outputs(parts)]),
            k=tuple(v.shape[2] * (ranks if hidden and kind.gathers else 1) for v in xs),
        )

    @classmethod
    def from_shape(cls, shape: CallShape) -> Problem:
        """A call with no bias. In FP8 it is as `quantize=` makes it, where E5M2 is a gradient."""
        kind = COLLECTIVES[shape.collective]
        rows = shape.m // shape.ranks if kind.gathers else shape.m
        ns, ks = ((size,) if isinstance(size, int) else size for size in (shape.n, shape.k))
        fp8 = is_fp8(shape.dtype)
        transposed = shape.transposed or fp8
        order, w_dtype = -1 if transposed else 1, E4M3 if fp8 else shape.dtype
        xs = [jax.ShapeDtypeStruct((1, rows, k), shape.dtype) for k in ks]
        ws = [jax.ShapeDtypeStruct((k, n)[::order], w_dtype) for k in ks for n in ns]
        return cls.of(
            shape.collective,
            shape.ranks,
            xs,
            ws,
            transposed=transposed,
            result="bfloat16" if fp8 else None,
            scalings=(shape.scales, shape.scales),
            promotes=shape.dtype == E5M2,
        )

    @property
    def kind(self) -> Collective:
        return COLLECTIVES[self.collective]

    @property
    def transposed(self) -> bool:
        return self.w.layout == "column_major"

    @property
    def widens(self) -> bool:
        return self.out.dtype == "float32" != self.x.dtype

    @property
    def m(self) -> int:
        """The rows that each rank multiplies."""
        return self.outer * self.rows * (1 if self.hidden else self.kind.shards(self.ranks))

    @property
    def exchanged_bytes(self) -> int:
        """The gathered x, or the unreduced result."""
        if self.kind.gathers:
            return self.m * self.k[0] * self.x.bytes
        return self.m * self.n[0] * self.partial.bytes

    @property
    def shape(self) -> CallShape:
        n, k = (sizes[0] if len(sizes) == 1 else sizes for sizes in (self.n, self.k))
        kind = self.collective, self.x.dtype, self.transposed
        scales = max(self.x_scaling, self.w_scaling, key=SCALINGS.index)
        return CallShape(*kind, self.ranks, self.m, n, k, scales)

    def results(self) -> list[jax.ShapeDtypeStruct]:
        rows = self.rows * (self.ranks if self.kind.gathers and not self.hidden else 1)
        owners = self.ranks if self.kind.scatters and self.hidden else 1
        arrays = [(n // owners, self.out) for n in self.n]
        arrays += [(self.k[0], self.x)] * self.kind.gathers
        results = [jax.ShapeDtypeStruct((self.outer, rows, n), f.dtype) for n, f in arrays]
        if self.kind.gathers and self.x_scaling != "none":
            columns, _ = scale_shape(self.x_scaling, self.k[0], self.m, of_x=True)
            results.append(jax.ShapeDtypeStruct((columns, self.m), jnp.float32))
        return results

    def attributes(self) -> dict[str, Any]:
        """As ffi/xla/attributes.h reads them."""
        flat: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Format):
                flat |= {f"{name}_{part}": word for part, word in vars(value).items()}
            else:
                flat[name] = np.array(value, np.int64) if isinstance(value, tuple) else value
        return flat
