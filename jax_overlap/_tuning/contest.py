"""The engines and overrides that compete for one shape, and the rule by which one wins."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo, Winner
from jax_overlap._engines import choice
from jax_overlap._engines.cache import LARGEST_KNOB
from jax_overlap._engines.problem import Problem
from jax_overlap._measure.results import Timing
from jax_overlap._measure.shapes import Shape

LEAST_ROUNDS = 5
# Medians drift by about this much between runs, however tight one run's samples are.
_LEAST_GAIN = 0.02
_ONE_HOP_BYTES = 512 << 10  # kInboxSlotBytes in kernels/group.h
_HOPS = [{"hop_bytes": -1}, {"hop_bytes": LARGEST_KNOB}]


@dataclasses.dataclass(frozen=True)
class Job:
    """One call to tune."""

    shape: Shape
    transposed: bool = False

    @property
    def problem(self) -> Problem:
        return self.shape.problem(self.transposed)


def jobs_for(shapes: Sequence[Shape], backward: bool) -> list[Job]:
    """With `backward`, also the call that gives each shape's dx. An all-reduce's is local."""
    partners = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
    jobs = []
    for s in shapes:
        jobs.append(Job(s))
        if backward and (partner := partners.get(s.collective)):
            jobs.append(Job(Shape(f"{s.name} (dx)", partner, s.ranks, s.m, s.k, s.n), True))
    return jobs


def candidates(job: Job, group: GroupInfo, with_xla: bool) -> list[Winner]:
    """The untuned choice of `auto` comes first. Raises `ValueError` if only `xla` can serve."""
    group, problem = dataclasses.replace(group, tuned=frozenset()), job.problem
    untuned = choice.choose("auto", problem, group)
    found = []
    if choice.can_serve("fused", problem, group):
        found += _of_fused(job.shape)
    if choice.can_serve("pipelined", problem, group):
        found += _of_pipelined(problem, group)
    if not found:
        raise ValueError(untuned.reason)
    found += [Winner("xla")] * with_xla
    return sorted(found, key=lambda candidate: candidate != Winner(untuned.engine))


def _of_fused(shape: Shape) -> list[Winner]:
    """One knob at a time, where the shape is large or small enough for it to matter."""
    overrides: list[dict[str, int]] = [{}, {"pairing": 1}, {"pairing": -1}]
    if shape.m >= 2048:
        overrides += [{"tile_strips": 3}, {"tile_strips": 4}, {"tail_columns": -1}]
        overrides += [{"group_rows": 4}, {"group_rows": 16}]
    else:
        overrides += [{"tile_strips": strips} for strips in (1, 2, 4)]
    if shape.collective == "all_reduce" and shape.payload_bytes <= _ONE_HOP_BYTES:
        overrides += [*_HOPS, {"splits": 1}]
    return [Winner.of("fused", **knobs) for knobs in overrides]


def _of_pipelined(problem: Problem, group: GroupInfo) -> Iterator[Winner]:
    """Each of the engine's forms once."""
    forms = set()
    overrides: list[dict[str, int]] = [{}, {"by_shard": 1}, {"by_shard": -1}, *_HOPS]
    overrides += [{"shard_pieces": pieces} for pieces in (2, 4)]
    for knobs in overrides:
        candidate = Winner.of("pipelined", **knobs)
        tuning = choice.tuning_of(candidate, group.link)
        layout = extension.load().ShardLayout(problem.encode(), tuning.encode())
        if (form := (layout.by_shard, layout.one_hop, layout.piece_rows)) not in forms:
            forms.add(form)
            yield candidate


def pick(untuned: Winner, timings: Mapping[Winner, Timing]) -> Winner:
    """The fastest of those that clearly beat both `untuned` and their own engine without knobs."""

    def wins(candidate: Winner) -> bool:
        rivals = {untuned, Winner(candidate.engine)} - {candidate}
        return all(_beats(timings[candidate], timings[r]) for r in rivals if r in timings)

    return min(filter(wins, timings), key=lambda candidate: timings[candidate].us)


def _beats(ours: Timing, theirs: Timing) -> bool:
    """By more than the noise: the middle halves of the samples do not overlap."""
    if ours.host_late or theirs.host_late:
        return False
    apart = np.percentile(ours.samples_us, 75) < np.percentile(theirs.samples_us, 25)
    return bool(apart) and ours.us < (1 - _LEAST_GAIN) * theirs.us
