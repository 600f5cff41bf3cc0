"""What an engine is to the rest of the package. ffi/engines/engine.h is its twin."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from jax_overlap._base.state import GroupInfo, Link, Refusal
from jax_overlap._engines import epilogue
from jax_overlap._engines.problem import Problem

Tuning = Mapping[str, int]
"""Overrides of an engine's own choices, by knob. kernels/common/tuning.h describes each."""

LARGEST_KNOB = 1 << 24


@dataclasses.dataclass(frozen=True)
class Launch:
    """One call, on arrays in the form that `Problem` describes."""

    group: GroupInfo
    problem: Problem
    operands: Mapping[str, Sequence[jax.Array]]
    """By the names of `Problem.counts`."""
    tuning: Tuning = dataclasses.field(default_factory=dict)
    axes: tuple[str, ...] = ()
    """As the call names them: the group's, and maybe some of size 1."""
    precision: lax.Precision | None = None
    position: jax.Array | None = None
    """Stands for this device's index in the mesh, where there is no mesh."""
    one_stream: bool = True
    """No call of the program is under `compute_on`, so a CUDA graph keeps their order."""
    identity: int = 0
    """Of the call's program. Ranks whose calls differ in it fault."""
    traced: bool = False
    """A last uint32 result holds the engine's `TraceEvent`s. View it as uint64 on the host."""

    def mesh_position(self) -> jax.Array:
        """This device's row-major index in the mesh. Axes of size 1 need not be manual."""
        axes = tuple(name for name, size in self.group.mesh_shape if size > 1)
        return lax.axis_index(axes) if self.position is None else self.position


class Engine(abc.ABC):
    """One way to run a collective matmul. Its answers use nothing that differs between ranks."""

    name: str
    knobs: tuple[str, ...] = ()
    merit: str
    """Why `auto` takes it."""

    def refusal(self, problem: Problem | Refusal, group: GroupInfo | Refusal) -> Refusal | None:
        """Why it cannot serve. A `Refusal` stands for a call or a group that is not there."""
        return None

    def reluctance(self, problem: Problem | Refusal, group: GroupInfo | Refusal) -> Refusal | None:
        """Why `auto` should not take it untuned: it cannot serve, or would gain nothing."""
        return self.refusal(problem, group)

    def candidates(self, problem: Problem, link: Link) -> list[Tuning]:
        """What `tune` tries. The first is the engine's own choice."""
        return [{}]

    def share_of(self, problem: Problem) -> Problem:
        """With those leading steps of its epilogue that the engine applies itself."""
        return dataclasses.replace(problem, epilogue=())

    def share_in(self, problem: Problem, group: GroupInfo, tuning: Tuning) -> Problem:
        """The same, on this group and with these knobs."""
        return self.share_of(problem)

    def launch(self, call: Launch) -> list[jax.Array]:
        """Traces the call, and returns `call.problem.results()`."""
        own = self.share_in(call.problem, call.group, call.tuning)
        results, outputs = self.run(dataclasses.replace(call, problem=own)), len(own.widths)
        rest = call.problem.epilogue[len(own.epilogue) :]
        return epilogue.finish(rest, results[:outputs], call.operands) + results[outputs:]

    @abc.abstractmethod
    def run(self, call: Launch) -> list[jax.Array]:
        """The same, for its own share of a problem."""
