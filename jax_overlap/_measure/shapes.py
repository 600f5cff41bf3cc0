"""The problems to time."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Sequence

from jax_overlap._base.state import CallShape
from jax_overlap._engines.kinds import COLLECTIVES, KINDS
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.scaling import E5M2, FP8
from jax_overlap._measure import routing
from jax_overlap._measure.text import UsageError, listed

DTYPES = ("bfloat16", "float16", *FP8)
ELEMENT_BYTES = 2
"""Of a result."""
RAGGED_GATHER, RAGGED_SCATTER = RAGGED = "all_gather_ragged_dot", "ragged_dot_reduce_scatter"
_KINDS = {RAGGED_GATHER: "dispatch", RAGGED_SCATTER: "combine"}


@dataclasses.dataclass(frozen=True)
class Shape:
    """One rank's whole GEMM, [m, k] x [k, n]. `m` counts the rows of all ranks."""

    name: str
    collective: str
    ranks: int
    m: int
    n: int
    k: int
    category: str = ""
    """The file's optional `class` column. Means are taken over each."""
    parts: tuple[int, ...] = ()
    """With several weights, how they divide `n` in a gather, or `k` in a reduction."""
    dtype: str = DTYPES[0]
    """Of x. Beside FP8 the weights are E4M3, and the results bfloat16."""
    scales: str = "none"
    experts: int = 0
    """In a grouped matmul: those of all ranks. `m` then counts all ranks' tokens."""
    top_k: int = 0
    split: str = ""

    @property
    def routing(self) -> routing.Routing:
        return routing.draw(self.ranks, self.m, self.experts, self.top_k, self.split)

    @property
    def gemm_rows(self) -> int:
        return len(self.routing.rows) if self.experts else self.m

    @property
    def fp8(self) -> bool:
        return self.dtype in FP8

    @property
    def result_dtype(self) -> str:
        return "bfloat16" if self.fp8 else self.dtype

    @property
    def flops(self) -> int:
        return 2 * self.gemm_rows * self.n * self.k

    @property
    def payload_bytes(self) -> int:
        """The gathered x, or the unreduced result."""
        if self.collective == RAGGED_SCATTER:
            return self.gemm_rows * self.n * ELEMENT_BYTES
        return self.problem().exchanged_bytes

    @property
    def link_bytes(self) -> int:
        """The least that a rank must receive."""
        if self.experts:
            gathers = self.collective == RAGGED_GATHER
            token_bytes = (self.k if gathers else self.n) * ELEMENT_BYTES
            return self.routing.remote_tokens(gathers) * token_bytes
        return COLLECTIVES[self.collective].link_bytes(self.payload_bytes, self.ranks)

    @property
    def sent_bytes(self) -> int:
        """The least that a rank must put where its peers can read it."""
        kind, share = COLLECTIVES[self.collective], self.payload_bytes // self.ranks
        return share if kind.gathers else self.payload_bytes - share * kind.scatters

    def backward(self) -> Shape | None:
        """That of the call that gives dx. An all-reduce's is local."""
        if not (partner := self.problem().kind.transpose):
            return None
        partner = {kind: name for name, kind in _KINDS.items()}.get(partner, partner)
        name = f"{self.name} (dx)"
        dx = dataclasses.replace(self, name=name, collective=partner, n=self.k, k=self.n)
        # As `quantize=` has it.
        return dataclasses.replace(dx, dtype=E5M2, parts=()) if self.fp8 else dx

    def problem(self, transposed: bool = False, hidden: bool = False) -> Problem:
        kind = KINDS[_KINDS.get(self.collective, self.collective)]
        n, k = (self.parts or self.n, self.k) if kind.gathers else (self.n, self.parts or self.k)
        here = len(self.routing.sizes) if self.experts else 0
        form = kind.name, self.dtype, transposed, self.ranks
        problem = Problem.from_shape(CallShape(*form, self.m, n, k, self.scales, here))
        if self.experts:
            return dataclasses.replace(problem, rows=self.gemm_rows)
        return dataclasses.replace(problem, hidden=True, rows=self.m) if hidden else problem


def matches(pattern: str, name: str, category: str = "") -> bool:
    """Whether `pattern` is this name, a wildcard for it, or its class."""
    return pattern in (name, category) or fnmatch.fnmatchcase(name, pattern)


def select(shapes: Sequence[Shape], patterns: Sequence[str]) -> list[Shape]:
    """The shapes that match any pattern, in their own order. No pattern selects all."""
    for pattern in patterns:
        if not any(matches(pattern, s.name, s.category) for s in shapes):
            names = listed([s.name for s in shapes])
            raise UsageError(f"no shape has the name or class {pattern!r}; choose from {names}")
    return [s for s in shapes if any(matches(p, s.name, s.category) for p in patterns or ["*"])]
