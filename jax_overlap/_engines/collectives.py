"""What each collective implies about a call. `Problem` in kernels/common/problem.h is its twin."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Collective:
    name: str
    gathers: bool = False
    """Its weights share one x, and each has a result. Otherwise (x, w) pairs sum to one result."""
    scatters: bool = False
    transpose: str | None = None
    """The collective of the call that gives dx, or None where that matmul is local."""

    @property
    def moves_rows(self) -> bool:
        """Whether each rank holds its own rows on one side of the matmul."""
        return self.gathers or self.scatters

    def inputs(self, parts: int) -> int:
        return 1 if self.gathers else parts

    def outputs(self, parts: int) -> int:
        return parts if self.gathers else min(parts, 1)

    def shards(self, ranks: int) -> int:
        """Into how many the matmul's rows are cut."""
        return ranks if self.moves_rows else 1

    def gemm_rows(self, input_rows: int, ranks: int) -> int:
        return input_rows * ranks if self.gathers else input_rows

    def output_rows(self, input_rows: int, ranks: int) -> int:
        return input_rows // ranks if self.scatters else self.gemm_rows(input_rows, ranks)

    def link_bytes(self, exchanged_bytes: int, ranks: int) -> int:
        """The least that a rank receives, of the gathered x or the unreduced result."""
        passes = 1 if self.moves_rows else 2
        return passes * (ranks - 1) * exchanged_bytes // ranks


ALL_GATHER = Collective("all_gather", gathers=True, transpose="reduce_scatter")
REDUCE_SCATTER = Collective("reduce_scatter", scatters=True, transpose="all_gather")
ALL_REDUCE = Collective("all_reduce")
COLLECTIVES = {kind.name: kind for kind in (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE)}
