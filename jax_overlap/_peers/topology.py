"""Decides whether groups may use peer memory, and says why not. Pure functions of gathered facts.

Cards are known by UUID, and hosts by their boot ids. A group that these cut into equal runs is
served host by host. For any other, mapping each other's memory settles whether it has one host.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jax_overlap._base.compat import jax_version
from jax_overlap._base.limits import (
    FUSED_ARCHITECTURES,
    MOST_RANKS,
    OLDEST_ARCHITECTURE,
    SMS_PER_CLUSTER,
)
from jax_overlap._base.state import (
    BLAS_WITH_FINE_SCALES,
    CallShape,
    GroupInfo,
    Link,
    Refusal,
    Winner,
)
from jax_overlap._engines import registry
from jax_overlap._engines.peer import PeerEngine
from jax_overlap._peers.layout import Layout, Seat
from jax_overlap._peers.options import Options

SILENT_LINK = "peer access is advertised but does not work"
SILENT_REMEDY = (
    "turn off PCIe ACS or put the IOMMU in pass-through mode, and until then set "
    "NCCL_P2P_DISABLE=1, or XLA's own collectives may hang"
)
_EVEN_REMEDY = (
    "order the mesh so that the axis lies on one host, or takes the same number of ranks, two or "
    "more, from each host in turn"
)
UNEVEN_HOSTS = Refusal(f"the axis spans hosts unevenly; {_EVEN_REMEDY}", mendable=True)
_MIB = 1 << 20
# In bytes per second. PCIe 5 carries at most 64e9 one way, and an H800's NVLink 200e9.
_SLOWEST_NVLINK = 100e9
# Between two sockets of 2 GPUs each, direct pulls cross 4 times where a ring does 3, and with 4
# each, 16 times against 7.
_CONGESTED_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    architecture: str
    clusters: int
    """The block pairs of the fused kernel that it holds."""
    links: Mapping[str, Link]
    """What the driver advertises toward each other card that the process sees, by UUID."""
    sms: int = 0

    @property
    def generation(self) -> int:
        return int(self.architecture.removeprefix("sm_"))


@dataclasses.dataclass(frozen=True)
class Facts:
    """What one process knows before it allocates anything."""

    cards: Sequence[Card] = ()
    """One for each of its seats, by position."""
    boot_id: str = ""
    keeps_order: bool = True
    """XLA's graphs run its calls in program order."""
    trouble: str = ""
    """Why it could not ask about its cards."""
    blas_trouble: str = ""
    """Why it cannot use cuBLASLt."""
    can_gate: bool = True
    """Its JAX runs the pass that a process with several GPUs needs for graphs."""
    blas_version: int = BLAS_WITH_FINE_SCALES

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Facts:
        return cls(**{**fields, "cards": [Card(**card) for card in fields["cards"]]})


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the groups of a mesh can use, as all processes agree on it."""

    refusal: Refusal | None = None
    """Why the groups cannot use peer memory at all."""
    link: Link = "none"
    graphs: bool = False
    clusters: int = 0
    unfit: Mapping[str, Refusal] = dataclasses.field(default_factory=dict)
    """Otherwise, the engines that cannot serve them."""
    shared: bool = False
    architecture: int = 0
    threaded: bool = False
    sms: int = 0
    """Of the smallest card."""
    no_access: Refusal | None = None
    """Which two GPUs the driver gives no peer access."""
    congested: bool = False
    packets: bool = True
    blas_version: int = BLAS_WITH_FINE_SCALES
    hosts: int = 1
    """Of each group."""

    def through_host(self, why: Refusal | None) -> Verdict:
        """`why` peer memory does not serve, if it was tried."""
        why = why or Refusal("transport='host' was requested")
        reason = f"the group goes through host memory, since {why.reason}"
        # XLA's collectives would try a silent link too, so a call that is left to them warns.
        refusal = Refusal(reason, mendable=SILENT_LINK in reason)
        direct = (name for name, engine in registry.ON_PEERS.items() if not engine.relays)
        unfit = {**self.unfit, **dict.fromkeys(direct, refusal)}
        return dataclasses.replace(self, link="host", unfit=unfit)

    def group_info(
        self, layout: Layout, options: Options, tuned: Mapping[CallShape, Winner]
    ) -> GroupInfo:
        if self.sms and options.reserved_sms > (most := self.sms - SMS_PER_CLUSTER):
            raise ValueError(
                f"reserved_sms={options.reserved_sms} leaves our kernels too few of the GPU's "
                f"{self.sms} SMs; pass at most {most}"
            )
        refusals = dict.fromkeys(registry.ON_PEERS, self.refusal) if self.refusal else self.unfit
        usable = max((self.sms - options.reserved_sms) // SMS_PER_CLUSTER, 1)
        return GroupInfo(
            layout.mesh_shape,
            layout.axes,
            layout.ranks * layout.hosts,
            options.workspace_bytes,
            tuple(refusals.items()),
            self.link,
            self.graphs,
            min(self.clusters, usable) if options.reserved_sms else self.clusters,
            frozenset(tuned.items()),
            self.shared,
            self.architecture,
            self.threaded,
            frozenset({layout.devices}),
            options.rewrite and jax_version.calls_hlo_passes(),
            self.congested,
            self.packets,
            self.blas_version,
            hosts=self.hosts,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Verdict:
        reasons = {n: fields[n] and Refusal(**fields[n]) for n in ("refusal", "no_access")}
        unfit = {engine: Refusal(**why) for engine, why in fields["unfit"].items()}
        return cls(**{**fields, **reasons, "unfit": unfit})


@dataclasses.dataclass(frozen=True)
class Failure:
    """What went wrong for the seat at `position`, with the one at `peer`."""

    kind: Literal["memory", "cuda", "map", "store", "load", "host"]
    position: int
    peer: int
    detail: str = ""
    peer_visible: bool = True
    same_boot: bool = True

    @property
    def lacks_access(self) -> bool:
        """Whether host memory may serve instead. Only mapping tells of a hidden card's access."""
        hidden = self.kind == "map" and self.same_boot and not self.peer_visible
        return hidden or self.kind in ("store", "load")


def disagreement(requests: Mapping[int, Mapping[str, str]]) -> tuple[int, str] | None:
    """The first process whose request differs from most, and how. `requests` is by process."""
    for field in requests[min(requests)]:
        values = {process: request.get(field) for process, request in requests.items()}
        ((usual, _),) = collections.Counter(values.values()).most_common(1)
        if odd := [process for process, value in values.items() if value != usual]:
            others = f" Also different: {name_processes(odd[1:])}." if odd[1:] else ""
            return odd[0], (
                f"the processes disagree on {field}: process {odd[0]} has {values[odd[0]]} and "
                f"process {min(values.keys() - odd)} has {usual}.{others} Run the same program, "
                "with the same versions, on every process."
            )
    return None


def name_processes(processes: Sequence[int]) -> str:
    shown = ", ".join(map(str, processes[:8]))
    more = f" and {len(processes) - 8} more" if processes[8:] else ""
    return f"process{'es' * (len(processes) > 1)} {shown}{more}"


def decide(layout: Layout, facts: Sequence[Facts]) -> Verdict:
    """One verdict for all groups of the mesh, before the link is timed. `facts` is by process."""
    layout = layout.on_hosts(_equal_hosts(layout, facts))
    if refusal := _refuse_mesh(layout, facts):
        return Verdict(refusal)
    remaining = [iter(process.cards) for process in facts]
    cards = {seat: next(remaining[seat.process]) for seat in layout.seats}
    for seat, card in cards.items():
        if card.generation < OLDEST_ARCHITECTURE:
            reason = f"our kernels need Ampere GPUs (sm_{OLDEST_ARCHITECTURE}) or newer ones"
            return Verdict(_blame_card(reason, seat, card))
    apart = (
        f"the driver offers no peer access from {seat} to {peer}; put the axis on GPUs that "
        "`nvidia-smi topo -p2p r` marks OK"
        for group in layout.groups
        for seat, peer in itertools.permutations(group, 2)
        if cards[seat].links.get(cards[peer].uuid) == "none"
    )
    no_access = next((Refusal(reason, mendable=True) for reason in apart), None)
    threaded = any(len(found.cards) > 1 for found in facts)
    unfit = {name: _refuse(engine, cards, facts) for name, engine in registry.ON_PEERS.items()}
    return Verdict(
        None,
        "nvlink",
        all(f.keeps_order and (f.can_gate or not threaded) for f in facts if f.cards),
        min(c.clusters * (c.generation in FUSED_ARCHITECTURES) for c in cards.values()),
        {engine: refusal for engine, refusal in unfit.items() if refusal},
        any(len({cards[seat].uuid for seat in group}) < len(group) for group in layout.groups),
        min(card.generation for card in cards.values()),
        threaded,
        min(card.sms for card in cards.values()),
        no_access,
        blas_version=min(found.blas_version for found in facts if found.cards),
        hosts=layout.hosts,
    )


def _equal_hosts(layout: Layout, facts: Sequence[Facts]) -> int:
    """Among how many hosts every group's ranks lie in equal runs of two or more, or else 1."""
    in_order = [name for name, _ in layout.mesh_shape if name in layout.axes]
    runs = {
        tuple(len(list(run)) for _, run in itertools.groupby(hosts))
        for hosts in hosts_of(layout, facts)
    }
    (first, *_), lengths = sorted(runs), {length for each in runs for length in each}
    apart = all(len(set(hosts)) == len(first) for hosts in hosts_of(layout, facts))
    fits = len(lengths) == 1 and first[0] > 1 and apart and list(layout.axes) == in_order
    return len(first) if fits else 1


def hosts_of(layout: Layout, facts: Sequence[Facts]) -> list[list[str]]:
    """For each group, each rank's."""
    return [[facts[seat.process].boot_id for seat in group] for group in layout.groups]


def _blame_card(reason: str, seat: Seat, card: Card) -> Refusal:
    return Refusal(f"{reason}, and {seat} is {card.name} ({card.architecture})")


def _refuse(
    engine: PeerEngine, cards: Mapping[Seat, Card], facts: Sequence[Facts]
) -> Refusal | None:
    for seat, card in cards.items():
        if reason := engine.card_refusal(card.generation, card.clusters):
            return _blame_card(reason, seat, card)
    for process, found in enumerate(facts):
        if engine.uses_blas and found.blas_trouble:
            reason = f"process {process} cannot use cuBLASLt: {found.blas_trouble}"
            return Refusal(reason, mendable=True)
    return None


def _refuse_mesh(layout: Layout, facts: Sequence[Facts]) -> Refusal | None:
    if layout.ranks == 1:
        return Refusal("the axis has one device, so there is nothing to exchange")
    if layout.platform != "cuda":
        return Refusal(f"our kernels need NVIDIA GPUs, and the mesh has {layout.platform} devices")
    if layout.ranks > MOST_RANKS:
        if any(len(set(hosts)) > 1 for hosts in hosts_of(layout, facts)):
            return UNEVEN_HOSTS
        return Refusal(
            f"our kernels take at most {MOST_RANKS} ranks on one host, and the axis has "
            f"{layout.ranks} there; use a smaller axis",
            mendable=True,
        )
    for process, found in enumerate(facts):
        if found.trouble:
            reason = f"process {process} cannot use its GPUs for peer memory: {found.trouble}"
            return Refusal(reason, mendable=True)
    return None


def class_of(bytes_per_s: float) -> Link:
    return "nvlink" if bytes_per_s >= _SLOWEST_NVLINK else "pcie"


def is_congested(from_all: float, from_next: float) -> bool:
    """The rates are the slowest rank's, when all pull from all peers and when round a ring."""
    return from_all < _CONGESTED_SHARE * from_next


def explain(layout: Layout, failures: Sequence[Failure], workspace_bytes: int) -> Refusal | None:
    """The one reason that all ranks give for the failures of a step, if there were any."""
    if not failures:
        return None
    failure = min(failures, key=lambda f: (f.position, f.peer))
    seat, peer = layout.seats[failure.position], layout.seats[failure.peer]
    return Refusal(_describe(failure, seat, peer, workspace_bytes), mendable=True)


def _describe(failure: Failure, seat: Seat, peer: Seat, workspace_bytes: int) -> str:
    if failure.kind == "memory":
        return (
            f"{seat} has too little free GPU memory for a workspace of "
            f"{-(-workspace_bytes // _MIB)} MiB outside XLA's pool ({failure.detail}); lower "
            "XLA_PYTHON_CLIENT_MEM_FRACTION or workspace_bytes"
        )
    if failure.kind == "host":
        return (
            f"{seat} cannot share pinned host memory with its peers ({failure.detail}); run the "
            "ranks on one host as one user, give containers --pid=host, or lower workspace_bytes"
        )
    if failure.kind == "cuda":
        return f"{seat} met a CUDA error in set-up ({failure.detail}); run `jax-overlap doctor`"
    if failure.kind != "map":
        lost = "stores from" if failure.kind == "store" else "loads from"
        return f"{SILENT_LINK}: {lost} {peer} did not reach {seat}; {SILENT_REMEDY}"
    if not failure.peer_visible and not failure.same_boot:
        return (
            f"the axis spans hosts unevenly: {seat} cannot map the memory of {peer}; {_EVEN_REMEDY}"
        )
    if not failure.peer_visible:
        return (
            f"{seat} neither sees the GPU of {peer} nor can map its memory ({failure.detail}); "
            "show every GPU of the host to every process and container, and choose among them "
            "with local_device_ids, not CUDA_VISIBLE_DEVICES"
        )
    return (
        f"{seat} cannot map the memory of {peer} ({failure.detail}); run the ranks of a host as "
        "one user in one container, or give the containers --ipc=host and --pid=host"
    )
