"""What tracing knows about the live peer groups.

Set-up publishes here and the op reads here. Everything is the same on every rank and holds
nothing specific to a process, so it may shape the HLO. It is part of `jit`'s cache key: a
function traced before `initialize` is traced again after it. The groups of `enable` are not,
since the program that opens one would then be compiled twice.
"""

from __future__ import annotations

import dataclasses
import threading
from typing import Literal, NamedTuple

import jax

from jax_overlap._base.compat import jax_lowering

MeshShape = tuple[tuple[str, int], ...]
Link = Literal["none", "nvlink", "pcie", "host"]
Knobs = tuple[tuple[str, int], ...]

BLAS_WITH_FINE_SCALES = 120900
"""cuBLASLt 12.9, the first with FP8 scales by row and by block."""


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why an engine cannot serve. `reason` ends with the remedy where there is one."""

    reason: str
    mendable: bool = False
    """The user can mend it, so falling to `xla` on a GPU deserves a warning."""


class CallShape(NamedTuple):
    """What a tuned choice is for. `m`, `n` and `k` give each rank's whole matmul.

    With several weights, `n` of a gather or `k` of a reduction is a tuple of their sizes.
    """

    collective: str
    dtype: str
    transposed: bool
    ranks: int
    m: int
    n: int | tuple[int, ...]
    k: int | tuple[int, ...]
    scales: str = "none"
    """Of both FP8 operands."""
    experts: int = 0
    """In a grouped call: those on each rank. `m` then counts all ranks' tokens."""


class Winner(NamedTuple):
    """An engine, with overrides of its own choices."""

    engine: str
    knobs: Knobs = ()

    @classmethod
    def of(cls, engine: str, **knobs: int) -> Winner:
        return cls(engine, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.engine, *(f"{name}={value}" for name, value in self.knobs)])


@dataclasses.dataclass(frozen=True)
class GroupInfo:
    """What all groups along `axes` of a mesh agreed on at set-up."""

    mesh_shape: MeshShape
    axes: tuple[str, ...]
    ranks: int
    workspace_bytes: int
    refusals: tuple[tuple[str, Refusal], ...]
    """The engines that cannot serve these groups, by name."""
    link: Link = "none"
    graphs: bool = False
    """Calls may be recorded into XLA's CUDA graphs."""
    clusters: int = 0
    """Per launch: the least that any rank's card holds beside `reserved_sms`."""
    tuned: frozenset[tuple[CallShape, Winner]] = dataclasses.field(default=frozenset(), repr=False)
    """The tuning cache's choices for these cards and this link, without their timings."""
    shared: bool = False
    """Some ranks of a group share a GPU."""
    architecture: int = 90
    """As in sm_90: the oldest among the cards."""
    threaded: bool = False
    """Some process drives several GPUs of the mesh, each from a thread of its own."""
    meshes: frozenset[tuple[int, ...]] = frozenset()
    """The ids of the devices of each open mesh of this shape. With none, any devices will do."""
    rewrite: bool = False
    congested: bool = False
    """Pulls from all peers at once share an uplink, so a ring of NCCL's is faster."""
    packets: bool = True
    """Bursts of stores reach the peers, so a small all-reduce may be pushed."""
    blas_version: int = BLAS_WITH_FINE_SCALES
    """That of the oldest cuBLASLt among the processes."""
    simulated_gb_s: float = 0.0
    """In a rehearsal, the link's rate."""
    hosts: int = 1
    """Each holds an equal run of a group's ranks, and our kernels join only those."""

    @property
    def host_ranks(self) -> int:
        return self.ranks // self.hosts

    @property
    def by_host(self) -> list[list[int]]:
        """The ranks of each host."""
        size = self.host_ranks
        return [list(range(first, first + size)) for first in range(0, self.ranks, size)]

    @property
    def counterparts(self) -> list[list[int]]:
        """The ranks that have the same place on their hosts."""
        return [list(ranks) for ranks in zip(*self.by_host, strict=True)]

    def shifted(self, hosts: int) -> list[tuple[int, int]]:
        """Each rank, and its counterpart so many hosts on."""
        return [(r, (r + hosts * self.host_ranks) % self.ranks) for r in range(self.ranks)]

    @property
    def rehearses(self) -> bool:
        return self.simulated_gb_s > 0

    @property
    def key(self) -> str:
        """The name under which a handler finds its rank's peer memory."""
        shape = ",".join(f"{name}={size}" for name, size in self.mesh_shape)
        return f"{shape}/{','.join(self.axes)}/{self.workspace_bytes}/{self.clusters}"

    @staticmethod
    def axes_in(key: str) -> tuple[str, ...]:
        return tuple(key.split("/")[-3].split(","))

    def refusal(self, engine: str) -> Refusal | None:
        return dict(self.refusals).get(engine)


_live = jax.make_user_context(default_value=())
_unkeyed: tuple[GroupInfo, ...] = ()
_lock = threading.Lock()


def find(mesh_shape: MeshShape, axes: tuple[str, ...]) -> GroupInfo | None:
    """The live groups along `axes` of a mesh of this shape."""
    return next((g for g in live() if (g.mesh_shape, g.axes) == (mesh_shape, axes)), None)


def live() -> tuple[GroupInfo, ...]:
    return _live.value + _unkeyed


def publish(info: GroupInfo, retraces: bool = True) -> None:
    """Without `retraces`, what JAX has traced and compiled so far stays in its caches."""
    global _unkeyed
    jax_lowering.patch()
    with _lock:
        if retraces:
            _live.set_global(_in_order({*_live.value, info}))
        else:
            _unkeyed = _in_order({*_unkeyed, info})


def withdraw(info: GroupInfo) -> None:
    global _unkeyed
    with _lock:
        _live.set_global(_in_order({*_live.value} - {info}))
        stale, _unkeyed = info in _unkeyed, _in_order({*_unkeyed} - {info})
    if stale:
        jax.clear_caches()


def _in_order(groups: set[GroupInfo]) -> tuple[GroupInfo, ...]:
    return tuple(sorted(groups, key=lambda group: group.key))
