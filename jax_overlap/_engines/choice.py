"""Chooses the engine for a call. The choice uses nothing that differs between ranks."""

from __future__ import annotations

import dataclasses
import functools
import warnings

from jax_overlap._base.names import check_one_of
from jax_overlap._base.state import GroupInfo, Knobs, Refusal
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.registry import ENGINES, FALLBACK, ON_PEERS

NAMES = ("auto", *ENGINES)


class FallbackWarning(UserWarning):
    """A call on a GPU runs without overlap, for a reason that the message says how to mend."""


@dataclasses.dataclass(frozen=True)
class Choice:
    engine: str
    reason: str
    mendable: bool = False
    knobs: Knobs = ()
    measured: bool = False
    """It was the fastest in `jax-overlap tune`."""

    @classmethod
    def fallback(cls, reason: str, mendable: bool = False) -> Choice:
        return cls(FALLBACK.name, reason, mendable)

    @property
    def on_peers(self) -> bool:
        return self.engine in ON_PEERS

    def warn_if_mendable(self, grouped: bool = False) -> None:
        if self.mendable:
            _warn_once("a grouped matmul" if grouped else "collective_matmul", self.reason)


def check_name(engine: str) -> None:
    check_one_of("engine", engine, NAMES)


def choose(requested: str, problem: Problem | Refusal, group: GroupInfo | Refusal) -> Choice:
    """The engine that runs `problem` on `group`. Raises when a named engine cannot.

    A `Refusal` stands for a call that has no kernel form, or for a group that is not there.
    """
    if requested != FALLBACK.name and (tuned := _choose_tuned(requested, problem, group)):
        return tuned
    if requested == "auto":
        return _choose_untuned(problem, group)
    if refusal := ENGINES[requested].refusal(problem, group):
        raise ValueError(
            f"engine={requested!r} cannot serve this call (engine='auto' would fall back): "
            f"{refusal.reason}"
        )
    return Choice(requested, f"engine={requested!r} was requested")


def _choose_tuned(
    requested: str, problem: Problem | Refusal, group: GroupInfo | Refusal
) -> Choice | None:
    """The cache's choice, if it can serve. A named engine takes only knobs that were its own."""
    if isinstance(problem, Refusal) or isinstance(group, Refusal):
        return None
    # The cache's shapes tell none of these from the plain form.
    if problem.hidden or problem.widens or problem.guest:
        return None
    if problem.promotes != Problem.from_shape(problem.shape).promotes:
        return None
    winner = dict(group.tuned).get(problem.shape)
    if not winner or requested not in ("auto", winner.engine):
        return None
    if ENGINES[winner.engine].refusal(problem, group):
        return None
    reason = f"jax-overlap tune chose {winner} for this shape, card and link"
    return Choice(winner.engine, reason, knobs=winner.knobs, measured=True)


def _choose_untuned(problem: Problem | Refusal, group: GroupInfo | Refusal) -> Choice:
    grouped = isinstance(problem, Problem) and problem.kind.grouped
    engines = [engine for engine in ON_PEERS.values() if engine.groups or not grouped]
    passed: list[Refusal] = []
    for engine in engines:
        if (refusal := engine.reluctance(problem, group)) is None:
            return Choice(engine.name, ", and ".join([engine.merit, *(r.reason for r in passed)]))
        passed.append(refusal)
    # A slower engine takes more calls and cards, so its reason is the nearer one, unless a faster
    # one could have served.
    able = (r for e, r in zip(engines, passed, strict=True) if not e.refusal(problem, group))
    nearest = next((refusal for refusal in passed if refusal.mendable), None) or next(
        able, passed[-1]
    )
    return Choice.fallback(nearest.reason, nearest.mendable)


@functools.cache
def _warn_once(op: str, reason: str) -> None:
    message = f"{op} falls back to the xla engine, with no overlap: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
