"""The `pipelined` engine: cuBLASLt multiplies shard by shard while the next shard is copied."""

from __future__ import annotations

from typing import Any

from jax_overlap._base import extension
from jax_overlap._base.state import BLAS_WITH_FINE_SCALES, GroupInfo, Link, Refusal
from jax_overlap._engines import cost
from jax_overlap._engines.interface import Tuning
from jax_overlap._engines.peer import HOPS, PeerEngine, completed
from jax_overlap._engines.problem import Problem

_HOPPER = 90
# These are fitted to its times on an H100, on the card and over PCIe.
_START_NS, _SHARD_NS, _SLOWDOWN = 10000, 2000, 1.04
_PASSES = 2.5
"""Over the exchanged array, to stage it, copy it and sum it."""


class Pipelined(PeerEngine):
    name = "pipelined"
    merit = "its shards are large enough to overlap"
    dtypes = ("bfloat16", "float16", "float32")
    targets = ("jax_overlap_pipelined",)
    uses_blas = True
    relays = True
    knobs = ("hop_bytes", "by_shard", "relay", "shard_pieces")

    def fp8_refusal(self, problem: Problem, group: GroupInfo) -> Refusal | None:
        lack = super().fp8_refusal(problem, group)
        if lack or problem.scales in ("none", "tensor"):
            return lack
        has = f"cuBLASLt has scales by {problem.scales} only"
        if group.architecture != _HOPPER:
            return Refusal(
                f"{has} on Hopper, and this card is sm_{group.architecture}; use one scale for "
                "each tensor",
                mendable=True,
            )
        # With no cuBLASLt at all, the version is zero and the group's own refusal says so.
        if 0 < group.blas_version < BLAS_WITH_FINE_SCALES:
            major, minor = divmod(group.blas_version // 100, 100)
            return Refusal(
                f"{has} from version 12.9, and a process of the group has {major}.{minor}; run "
                "`pip install -U nvidia-cublas-cu12` on every host, or use one scale for each "
                "tensor",
                mendable=True,
            )
        return None

    def nanoseconds(self, problem: Problem, group: GroupInfo) -> int:
        """The link works while all shards but one are multiplied."""
        matmul, transfer = cost.matmul_ns(problem, group), cost.transfer_ns(problem, group)
        passes = _PASSES * problem.exchanged_bytes / cost.rates_of(group).memory_bytes
        work = _SLOWDOWN * matmul + passes + _SHARD_NS * problem.ranks
        shards = problem.ranks if _layout(problem, {}, group.link).by_shard else 1
        return round(_START_NS + max(work, transfer + work / shards))

    def futility(self, problem: Problem, group: GroupInfo) -> str:
        """Without overlap, it only adds launches to what XLA does."""
        if _layout(problem, {}, group.link).repays:
            return ""
        return "the call has too few rows for the pipelined engine to overlap anything"

    def candidates(self, problem: Problem, link: Link) -> list[Tuning]:
        """Each of the engine's forms once."""
        tunings: list[Tuning] = [{}, {"by_shard": 1}, {"by_shard": -1}, *HOPS]
        tunings += [{"shard_pieces": pieces} for pieces in (2, 4)]
        forms: dict[tuple[bool, bool, int], Tuning] = {}
        for tuning in tunings:
            layout = _layout(problem, tuning, link)
            forms.setdefault((layout.by_shard, layout.one_hop, layout.piece_rows), tuning)
        return list(forms.values())


def _layout(problem: Problem, tuning: Tuning, link: Link) -> Any:
    return extension.load().ShardLayout(problem.attributes(), completed(tuning, link))
