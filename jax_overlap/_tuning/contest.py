"""The engines and overrides that compete for one shape, and the rule by which one wins."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jax_overlap._base.state import GroupInfo, Winner
from jax_overlap._engines import choice, registry
from jax_overlap._engines.problem import Problem
from jax_overlap._measure.results import Timing
from jax_overlap._measure.shapes import Shape

LEAST_ROUNDS = 5
# Medians drift by about this much between runs, however tight one run's samples are.
_LEAST_GAIN = 0.02


@dataclasses.dataclass(frozen=True)
class Job:
    """One call to tune."""

    shape: Shape
    transposed: bool = False

    @property
    def problem(self) -> Problem:
        return self.shape.problem(self.transposed)


def jobs_for(shapes: Sequence[Shape], backward: bool) -> list[Job]:
    """With `backward`, also the call that gives each shape's dx."""
    jobs = []
    for shape in shapes:
        jobs.append(Job(shape))
        if backward and (dx := shape.backward()):
            jobs.append(Job(dx, transposed=True))
    return jobs


def candidates(job: Job, group: GroupInfo, with_xla: bool) -> list[Winner]:
    """The untuned choice of `auto` comes first. Raises `ValueError` if only `xla` can serve."""
    group, problem = dataclasses.replace(group, tuned=frozenset()), job.problem
    untuned = choice.choose("auto", problem, group)
    found = [
        Winner.of(name, **tuning)
        for name, engine in registry.ON_PEERS.items()
        if not engine.refusal(problem, group)
        for tuning in engine.candidates(problem, group.link)
    ]
    if not found:
        raise ValueError(untuned.reason)
    found += [Winner(registry.FALLBACK.name)] * with_xla
    return sorted(found, key=lambda candidate: candidate != Winner(untuned.engine))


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
