"""The `fused` engine: one persistent kernel multiplies tiles and exchanges them with the peers."""

from __future__ import annotations

import dataclasses

from jax_overlap._base import extension, limits
from jax_overlap._base.state import GroupInfo, Link
from jax_overlap._engines import cost, graphs
from jax_overlap._engines.interface import LARGEST_KNOB, Tuning
from jax_overlap._engines.peer import HOPS, PeerEngine, completed, knobs_for
from jax_overlap._engines.problem import Portion, Problem

# A quarter, half and all of an H100's.
_MOVERS = (66, 132, 264)

_MOST_PACKET_BYTES = 2_000_000


class Fused(PeerEngine):
    name = "fused"
    merit = "it is the fastest engine that can serve"
    dtypes = ("bfloat16", "float16")
    targets = (graphs.IN_GRAPHS, graphs.NO_GRAPH, graphs.UNGATED)
    capturable = groups = True
    knobs = (
        "hop_bytes",
        "tile_strips",
        "tail_strips",
        "tail_columns",
        "group_rows",
        "lead_rows",
        "piece_rows",
        "gather_lag",
        "pairing",
        "movers",
        "stagers",
        "spare_clusters",
        "hops",
        "splits",
        "lines",
        "blocks",
        "prefetch",
        "sequel_strips",
        "sequel_pairing",
        "sequel_splits",
        "sequel_blocks",
    )

    def card_refusal(self, architecture: int, clusters: int) -> str:
        if architecture in limits.FUSED_ARCHITECTURES and clusters > 0:
            return ""
        return "the fused kernel runs only on Hopper GPUs (sm_90)"

    def sends_lines(self, problem: Problem, group: GroupInfo, tuning: Tuning) -> bool:
        """Whether the serving kernel takes the call."""
        return bool(self.needs(self.share_of(problem), knobs_for(group, tuning)).lines)

    def share_in(self, problem: Problem, group: GroupInfo, tuning: Tuning) -> Problem:
        own = super().share_in(problem, group, tuning)
        plain = _to_the_sum(own)
        return own if own == plain or self.sends_lines(own, group, tuning) else plain

    def nanoseconds(self, problem: Problem, group: GroupInfo) -> int:
        card = group.architecture, group.clusters
        if portion := problem.portion:
            one = dataclasses.replace(problem, portion=Portion(), **vars(portion))
            return problem.launches * self.nanoseconds(one, group)
        if not self.card_refusal(*card) and self.sends_lines(problem, group, {}):
            rates = cost.rates_of(group)
            ns = extension.load().serving_ns(problem.attributes(), *card, rates.memory_bytes)
            return round(max(ns, cost.transfer_ns(problem, group)))
        tiles, transfer = self._tiles_ns(problem, group), cost.transfer_ns(problem, group)
        pushes = self.needs(_to_the_sum(problem), {"lines": -1}).pushes
        if tiles and transfer and not pushes:
            return cost.pulled_ns(problem, group, tiles)
        if pushes:
            transfer = max(transfer, _split_packet_bytes(problem) / cost.rates_of(group).link_bytes)
        matmul = max(cost.matmul_ns(problem, group, ours=True), tiles)
        return cost.overlapped_ns(matmul, transfer, pushes)

    def _tiles_ns(self, problem: Problem, group: GroupInfo) -> float:
        card = group.architecture, group.clusters
        if self.card_refusal(*card) or problem.kind.grouped:
            return 0.0
        return float(extension.load().tiles_ns(problem.attributes(), *card))

    def futility(self, problem: Problem, group: GroupInfo) -> str:
        """A small result has few tiles, and a tile's steps along K follow one another."""
        ours, theirs = self._tiles_ns(problem, group), cost.in_turn_ns(problem, group)
        if ours and self.sends_lines(problem, group, {}):  # That kernel splits K.
            ours = self.nanoseconds(problem, group) - cost.exchange_ns(problem, group)
        # XLA applies FP8's scales in a further pass, and under blocks multiplies in 16 bits.
        if ours <= theirs * (2 if problem.kind.local else 1):
            return ""
        return (
            f"the fused kernel would leave SMs idle and take about {ours / 1e3:.0f} us, "
            f"and XLA's matmul and collective about {theirs / 1e3:.0f} us"
        )

    def candidates(self, problem: Problem, link: Link) -> list[Tuning]:
        """One knob at a time, where the shape is large or small enough for it to matter."""
        found: list[Tuning] = [{}, *({"movers": movers} for movers in _MOVERS)]
        if problem.kind.grouped:
            found += [{"group_rows": 4}, {"group_rows": 16}]
            if problem.kind.scatters:
                found += [{"tail_columns": columns} for columns in (2, 4, 8)]
                found += [{"spare_clusters": clusters} for clusters in (-1, 4, 8)]
            return found
        found += [{"pairing": 1}, {"pairing": -1}]
        if problem.m >= 2048:
            found += [{"tile_strips": 3}, {"tile_strips": 4}, {"tail_columns": -1}]
            found += [{"group_rows": 4}, {"group_rows": 16}]
        else:
            found += [{"tile_strips": strips} for strips in (1, 2, 4)]
        if self.needs(problem, {"lines": 1}).lines:
            pushed = self.needs(problem, completed({}, link)).lines
            found += [{"lines": -1 if pushed else 1}]
        if not problem.kind.moves_rows and problem.exchanged_bytes <= limits.ONE_HOP_BYTES:
            found += [*HOPS, {"hop_bytes": LARGEST_KNOB, "hops": 2}, {"splits": 1}]
        return found

    def target(self, group: GroupInfo, one_stream: bool) -> str:
        return graphs.target(group, one_stream)

    def trace_shape(self, group: GroupInfo, problem: Problem, tuning: Tuning) -> tuple[int, int]:
        card = group.architecture, group.clusters
        events = extension.load().trace_events(problem.attributes(), tuning, *card)
        return events, 2 * limits.TRACE_FIELDS


def _to_the_sum(problem: Problem) -> Problem:
    steps = tuple(step for step in problem.epilogue if not step.follows_sum)
    return dataclasses.replace(problem, epilogue=steps)


def _split_packet_bytes(problem: Problem) -> int:
    """Among few ranks, a small all-reduce sends each range of K apart, and half of it is marks."""
    splits = limits.MOST_RANKS // problem.ranks
    if splits == 1:
        return 0
    return min(2 * problem.exchanged_bytes * (problem.ranks - 1) * splits, _MOST_PACKET_BYTES)
