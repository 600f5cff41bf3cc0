"""What each kind of call implies. `Kind` in kernels/common/problem.h is its twin."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    gathers: bool = False
    scatters: bool = False
    transpose: str | None = None
    """The kind of the call that gives dx, or None where that matmul is local."""
    grouped: bool = False
    local: bool = False
    """It involves no peer, as a weight's gradient does not."""
    routed: bool = False
    """It is grouped, and its rows name tokens."""
    sums_rows: bool = False
    """It gives a matrix for each expert, from that expert's rows."""

    @property
    def shares_x(self) -> bool:
        """Its weights share one x, and each has a result. Otherwise (x, w) pairs sum to one."""
        return self.gathers or (self.local and not self.grouped)

    @property
    def collective(self) -> str | None:
        if self.moves_rows:
            return "all_gather" if self.gathers else "reduce_scatter"
        return None if self.local else self.name

    @property
    def moves_rows(self) -> bool:
        """Whether each rank holds its own rows on one side of the matmul."""
        return self.gathers or self.scatters

    def outputs(self, parts: int) -> int:
        return parts if self.shares_x else min(parts, 1)

    def shards(self, ranks: int) -> int:
        """Into how many the matmul's rows are cut."""
        return ranks if self.moves_rows and not self.grouped else 1

    def link_bytes(self, exchanged_bytes: int, ranks: int) -> int:
        """The least that a rank receives, of the gathered x or the unreduced result."""
        passes = 1 if self.moves_rows else 0 if self.local else 2
        return passes * (ranks - 1) * exchanged_bytes // ranks


ALL_GATHER = Kind("all_gather", gathers=True, transpose="reduce_scatter")
REDUCE_SCATTER = Kind("reduce_scatter", scatters=True, transpose="all_gather")
ALL_REDUCE = Kind("all_reduce")
COLLECTIVES = {kind.name: kind for kind in (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE)}
MATMUL = Kind("matmul", local=True)

DISPATCH = Kind("dispatch", gathers=True, transpose="combine", grouped=True, routed=True)
COMBINE = Kind("combine", scatters=True, transpose="dispatch", grouped=True, routed=True)
RAGGED = Kind("ragged", grouped=True, local=True)
ROWS_BY_ROWS = Kind("rows_by_rows", grouped=True, local=True, sums_rows=True)
TOKENS_BY_ROWS = dataclasses.replace(ROWS_BY_ROWS, name="tokens_by_rows", routed=True)
ROWS_BY_TOKENS = dataclasses.replace(TOKENS_BY_ROWS, name="rows_by_tokens")
KINDS = COLLECTIVES | {
    kind.name: kind
    for kind in (MATMUL, DISPATCH, COMBINE, RAGGED, TOKENS_BY_ROWS, ROWS_BY_TOKENS, ROWS_BY_ROWS)
}
