"""Which custom calls serve a problem: one, or several where it spans hosts or is too large."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost, hosts, pieces, regrouping
from jax_overlap._engines.arrays import Arrays, MakeCall, Operands, T
from jax_overlap._engines.problem import Problem


@dataclasses.dataclass(frozen=True)
class Division:
    """All three have only the steps that the calls apply."""

    whole: Problem
    on_host: Problem
    """Its part within a host, which may run once for each host."""
    piece: Problem
    """The first and largest call of that part."""

    @classmethod
    def of(
        cls,
        problem: Problem,
        group: GroupInfo,
        share_of: Callable[[Problem], Problem],
        fits: Callable[[Problem], bool],
    ) -> Division:
        """`share_of` and `fits` are an engine's. Where it cannot serve, `piece` does not fit."""
        on_host = hosts.on_host(problem, group.host_ranks)
        piece = share_of(pieces.largest(on_host, lambda each: fits(share_of(each))))
        whole, on_host = (
            dataclasses.replace(p, epilogue=piece.epilogue) for p in (problem, on_host)
        )
        return cls(whole, on_host, piece)

    @property
    def is_one_call(self) -> bool:
        return self.whole == self.piece

    @property
    def held_bytes(self) -> int:
        """What a gather holds beyond one call: results that are yet to be copied."""
        if self.is_one_call or not self.whole.kind.gathers:
            return 0
        never_whole = self.whole.exchanged_bytes - self.piece.exchanged_bytes
        return max(self.piece.result_bytes - never_whole * self.whole.drops_gathered, 0)

    def run(self, arrays: Arrays[T], operands: Operands[T], call: MakeCall[T]) -> list[T]:
        if self.whole.kind.grouped:
            return self._run_grouped(arrays.group, operands, call)

        def on_host(own: Problem, given: Operands[T]) -> list[T]:
            return pieces.run(arrays, own, self.piece, given, call)

        return hosts.run(arrays, self.whole, self.on_host, operands, on_host)

    def _run_grouped(self, group: GroupInfo, operands: Any, call: Any) -> list[Any]:
        """The pass places no such call, so the arrays are JAX's."""
        in_pieces = functools.partial(regrouping.in_pieces, self.on_host, self.piece, call=call)
        return regrouping.over_hosts(
            group, self.whole, self.on_host, operands, lambda _, given: in_pieces(given)
        )

    def nanoseconds(self, piece_ns: float, group: GroupInfo) -> float:
        rates, whole, own = cost.rates_of(group), self.whole, self.on_host
        copied = pieces.copied_bytes(own, self.piece)
        call_ns = piece_ns * pieces.count(own, self.piece) + cost.copy_ns(copied, rates)
        if whole.ranks == own.ranks or whole.kind.local:
            return call_ns
        share = whole.exchanged_bytes // whole.ranks
        if not whole.kind.moves_rows:
            summed = 2 * (group.hosts - 1) * share
            across = cost.collective_ns("all_reduce", summed, group.hosts, rates, group.hosts)
            gathered = (own.ranks - 1) * group.hosts * share
            return call_ns + across + cost.collective_ns("all_gather", gathered, own.ranks, rates)
        shift_ns = cost.collective_ns("collective_permute", share, 2, rates, hosts=2)
        beside = max(call_ns, shift_ns) + cost.HIDING_TOLL * min(call_ns, shift_ns)
        cut = sum(whole.k) * (sum(whole.n) if whole.hidden else whole.m * whole.kind.scatters)
        copied = group.hosts * own.result_bytes + cut * whole.x.bytes
        return call_ns + (group.hosts - 1) * beside + cost.copy_ns(copied, rates)
