"""Chooses the engine for a call. The choice uses nothing that differs between ranks."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo, Link, Refusal, Winner
from jax_overlap._engines import fused as _fused
from jax_overlap._engines import pipelined as _pipelined
from jax_overlap._engines.problem import Problem, Tuning, default_tuning

NAMES = ("auto", "fused", "pipelined", "xla")


class FallbackWarning(UserWarning):
    """A call on a GPU runs without overlap, for a reason that the message says how to mend."""


@dataclasses.dataclass(frozen=True)
class Engine:
    """An engine that works on peer memory, on arrays in the form that `_problem` describes."""

    dtypes: tuple[str, ...]
    refusal: Callable[[Problem, int], Refusal | None]
    call: Callable[..., list[jax.Array]]
    graphs: bool
    """Its calls are recorded into XLA's CUDA graphs, where the group allows that."""


# Fastest first.
ENGINES = {
    "fused": Engine(("bfloat16", "float16"), _fused.refusal, _fused.call, graphs=True),
    "pipelined": Engine(
        ("bfloat16", "float16", "float32"), _pipelined.refusal, _pipelined.call, graphs=False
    ),
}


@dataclasses.dataclass(frozen=True)
class Choice:
    engine: str
    reason: str
    mendable: bool = False
    tuning: Tuning | None = None

    def warn_if_mendable(self) -> None:
        if self.mendable:
            _warn_once(self.reason)


def check_name(engine: str) -> None:
    if engine not in NAMES:
        raise ValueError(f"engine={engine!r} is unknown; pass one of {NAMES}")


def choose(requested: str, problem: Problem | Refusal, group: GroupInfo | Refusal) -> Choice:
    """The engine that runs `problem` on `group`. Raises when a named engine cannot.

    A `Refusal` stands for a call that has no kernel form, or for a group that is not there.
    """
    if requested == "xla":
        return Choice("xla", "engine='xla' was requested")
    if tuned := _choose_tuned(requested, problem, group):
        return tuned
    if requested == "auto":
        return _choose_untuned(problem, group)
    if refusal := _refusal(requested, problem, group):
        raise ValueError(
            f"engine={requested!r} cannot serve this call (engine='auto' would fall back): "
            f"{refusal.reason}"
        )
    return Choice(requested, f"engine={requested!r} was requested")


def can_serve(name: str, problem: Problem, group: GroupInfo) -> bool:
    return name == "xla" or _refusal(name, problem, group) is None


def tuning_of(winner: Winner, link: Link) -> Tuning:
    return dataclasses.replace(default_tuning(link), **dict(winner.knobs))


def _choose_tuned(
    requested: str, problem: Problem | Refusal, group: GroupInfo | Refusal
) -> Choice | None:
    """The cache's choice, if it can serve. A named engine takes only knobs that were its own."""
    if isinstance(problem, Refusal) or isinstance(group, Refusal):
        return None
    one_weight = len(problem.n) == len(problem.k) == 1
    winner = dict(group.tuned).get(problem.shape) if one_weight else None
    if not winner or requested not in ("auto", winner.engine):
        return None
    if not can_serve(winner.engine, problem, group):
        return None
    reason = f"jax-overlap tune chose {winner} for this shape, card and link"
    return Choice(winner.engine, reason, tuning=tuning_of(winner, group.link))


def _choose_untuned(problem: Problem | Refusal, group: GroupInfo | Refusal) -> Choice:
    """Without overlap, the pipelined engine only adds launches to what XLA does."""
    fused = _refusal("fused", problem, group)
    if fused is None:
        return Choice("fused", "it is the fastest engine that can serve")
    pipelined = _refusal("pipelined", problem, group, must_overlap=True)
    if pipelined is None:
        return Choice("pipelined", f"its shards are large enough to overlap, and {fused.reason}")
    # The pipelined engine takes more calls and cards, so its reason is the nearer one.
    nearest = fused if fused.mendable else pipelined
    return Choice("xla", nearest.reason, nearest.mendable)


def _refusal(
    name: str, problem: Problem | Refusal, group: GroupInfo | Refusal, must_overlap: bool = False
) -> Refusal | None:
    """What set-up cannot mend comes first, so that no warning gives a remedy that fails."""
    engine = ENGINES[name]
    if isinstance(problem, Refusal):
        return problem
    if problem.dtype not in engine.dtypes:
        *others, last = engine.dtypes
        return Refusal(
            f"the {name} engine takes {', '.join(others)} and {last}, not {problem.dtype}; "
            f"pass dtype=jnp.{engine.dtypes[0]}"
        )
    if isinstance(group, Refusal):
        return group
    of_group = group.refusal(name)
    if of_group and not of_group.mendable:
        return of_group
    if reason := extension.missing():
        return of_group or Refusal(reason, mendable=True)
    of_call = engine.refusal(problem, group.workspace_bytes)
    if of_call and not of_call.mendable:
        return of_call
    if must_overlap and not _pipelined.overlaps(problem, group.link):
        return Refusal("the call has too few rows for the pipelined engine to overlap anything")
    return of_group or of_call


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"collective_matmul falls back to the xla engine, with no overlap: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
