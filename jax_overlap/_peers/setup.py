"""The steps of set-up. Every process takes each one, and all agree on how it went."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jax_overlap._base import extension
from jax_overlap._base.compat import jax_backends
from jax_overlap._base.state import GroupInfo, Refusal
from jax_overlap._engines import cache, identity, registry
from jax_overlap._peers import links, machine, topology
from jax_overlap._peers.errors import PeerError
from jax_overlap._peers.layout import Layout
from jax_overlap._peers.options import TRANSPORTS, Options
from jax_overlap._peers.rendezvous import Absent, Rendezvous

# Once all have come, a short timeout_s must still leave time to allocate and map.
_LEAST_STEP_S = 5.0

# Like any collective, the nth set-up of one process meets the nth of the others. One that `enable`
# starts has only its mesh's processes, and so counts only among those of that mesh.
_attempts: dict[Layout | None, Iterator[int]] = collections.defaultdict(itertools.count)
_FIRST_ENABLED = 1 << 30


def _room_for(layout: Layout, enabled: bool) -> Rendezvous:
    # TPU hosts find each other without jax.distributed, and have nothing to exchange.
    if jax_backends.key_value_client() is None:
        return Rendezvous(next(_attempts[None]), 0, [0])
    if not enabled:
        return Rendezvous(next(_attempts[None]), jax.process_index(), range(jax.process_count()))
    attempt = _FIRST_ENABLED + identity.digest(layout, next(_attempts[layout])) % _FIRST_ENABLED
    return Rendezvous(attempt, jax.process_index(), sorted(set(layout.processes)))


class Setup:
    def __init__(self, mesh: Mesh, layout: Layout, options: Options) -> None:
        self._layout, self._options, self._timeout_s = layout, options, options.timeout_s
        self._room = _room_for(layout, options.enabled)
        seats = layout.seats_of(self._room.process) if layout.platform == "cuda" else []
        self._ordinals = {s: machine.ordinal(mesh.devices.flat[s.position]) for s in seats}

    def run(self) -> tuple[GroupInfo, links.Links | None]:
        """What the groups can serve, and this process's part of them if they use peer memory."""
        found, entries = self._agree_on_verdict()
        self._layout = self._layout.on_hosts(found.hosts)
        self._ordinals = {self._layout.seats[s.position]: n for s, n in self._ordinals.items()}
        links.free_leftovers()
        why = found.refusal
        for transport in () if why else TRANSPORTS[self._options.transport]:
            if transport == "peer" and (why := found.no_access):
                continue
            verdict = found.through_host(why) if transport == "host" else found
            info = verdict.group_info(self._layout, self._options, {})
            if all(map(info.refusal, registry.ON_PEERS)):
                return info, None
            room = self._room.apart(transport)
            ours = links.Links(
                self._layout, self._ordinals, room, self._timeout_s, transport == "host"
            )
            try:
                failures = self._connect(ours, room, info)
                if not failures:
                    verdict = self._time_link(ours, room, verdict)
                    tuned = {e.shape: e.winner for e in entries if e.link == verdict.link}
                    return verdict.group_info(self._layout, self._options, tuned), ours
            except BaseException:
                ours.close()
                raise
            ours.close()
            refusal = topology.explain(self._layout, failures, self._options.workspace_bytes)
            assert refusal is not None
            why = Refusal(f"{why.reason}. And {refusal.reason}", True) if why else refusal
            if not all(failure.lacks_access for failure in failures):
                break
        return topology.Verdict(why).group_info(self._layout, self._options, {}), None

    def _connect(
        self, ours: links.Links, room: Rendezvous, info: GroupInfo
    ) -> list[topology.Failure]:
        """Returns all processes' failures in the first step that had any."""
        if self._ordinals:
            extension.register_handlers()
        steps: dict[str, Callable[[], list[topology.Failure]]] = {
            "allocating": lambda: ours.allocate(info, self._options),
            "connecting": ours.connect,
            "probing": ours.send_probes,
            "activating": ours.prove_and_activate,
        }
        for name, step in steps.items():
            ballot = [dataclasses.asdict(failure) for failure in step()]
            if failures := self._vote(
                room, name, ballot, lambda all_: list(itertools.chain(*all_))
            ):
                return [topology.Failure(**fields) for fields in failures]
        return []

    def _time_link(
        self, ours: links.Links, room: Rendezvous, verdict: topology.Verdict
    ) -> topology.Verdict:
        """The slowest rank decides, unless ranks share a card and so take turns."""

        def slowest(step: str, peers: int) -> tuple[float, bool]:
            def decide(ballots: list[Any]) -> Any:
                return min(r for rates, _ in ballots for r in rates), all(ok for _, ok in ballots)

            ballot = ours.time_pulls(peers), ours.packets_arrived
            return tuple(self._vote(room, step, ballot, decide))

        ranks = self._layout.ranks
        from_all, packets = slowest("timing the link", ranks - 1)
        verdict = dataclasses.replace(verdict, packets=packets)
        if verdict.shared:
            return verdict
        link = "host" if verdict.link == "host" else topology.class_of(from_all)
        congested = link != "nvlink" and ranks > 2
        congested = congested and topology.is_congested(from_all, slowest("timing a ring", 1)[0])
        return dataclasses.replace(verdict, link=link, congested=congested)

    def _agree_on_verdict(self) -> tuple[topology.Verdict, list[cache.Entry]]:
        def decide(ballots: list[Any]) -> Any:
            cast = dict(zip(self._room.processes, ballots, strict=True))
            if odd := topology.disagreement({p: ballot["request"] for p, ballot in cast.items()}):
                return {"odd": odd}
            facts = [
                topology.Facts.from_json(cast[process]["facts"])
                if process in cast
                else topology.Facts()
                for process in range(max(cast) + 1)
            ]
            verdict = topology.decide(self._layout, facts)
            cards = {card.name for found in facts for card in found.cards}
            offered = (entry for ballot in ballots for entry in ballot["tuned"])
            tuned = [e for e in offered if {e["card"]} == cards]
            return {"verdict": dataclasses.asdict(verdict), "tuned": tuned}

        facts = machine.gather_facts(list(self._ordinals.values()))
        ballot = {
            "request": self._request(),
            "facts": dataclasses.asdict(facts),
            "tuned": self._offer_tuned(facts),
        }
        try:
            answer = self._room.vote("entering", ballot, decide, self._timeout_s)
        except Absent as absent:
            raise self._error(absent.processes[0], self._describe(absent)) from None
        if "odd" in answer:
            raise self._error(*answer["odd"])
        entries = filter(None, map(cache.Entry.from_json, answer["tuned"]))
        return topology.Verdict.from_json(answer["verdict"]), list(entries)

    def _describe(self, absent: Absent) -> str:
        names = topology.name_processes(absent.processes)
        if self._options.enabled:
            return (
                f"{names} did not compile a program for this mesh within "
                f"timeout_s={self._timeout_s:g}. Enable the same axes on every process, and have "
                "all of a mesh's processes compile its first program; if one is only slow, raise "
                "timeout_s."
            )
        return (
            f"{names} did not call initialize within timeout_s={self._timeout_s:g}. Call it on "
            "every process, also one with no device in the mesh, in the same order; if a process "
            "is only slow, raise timeout_s."
        )

    def _offer_tuned(self, facts: topology.Facts) -> list[dict[str, Any]]:
        """Only the mesh's first process reads its cache, so all ranks get the same entries."""
        if not facts.cards or self._room.process != min(self._layout.processes):
            return []
        ours = facts.cards[0].name, self._layout.ranks
        return [
            e.to_json() for e in cache.read(cache.location()) if (e.card, e.shape.ranks) == ours
        ]

    def _vote(
        self, room: Rendezvous, step: str, ballot: Any, decide: Callable[[list[Any]], Any]
    ) -> Any:
        try:
            return room.vote(step, ballot, decide, max(self._timeout_s, _LEAST_STEP_S))
        except Absent as absent:
            raise self._error(
                absent.processes[0],
                f"{topology.name_processes(absent.processes)} stopped answering while {step}. "
                "Look in that process's log for a crash, and for a stuck GPU with nvidia-smi.",
            ) from None

    def _request(self) -> dict[str, str]:
        """What must be the same on every process. Versions come first: they shape the rest."""
        layout = self._layout
        devices = str(list(layout.devices))
        if len(layout.devices) > 16:
            digest = hashlib.sha256(devices.encode()).hexdigest()[:12]
            devices = f"{len(layout.devices)} devices with the digest {digest}"
        return {
            "the version of jax_overlap": machine.version(),
            "the version of JAX": jax.__version__,
            "the mesh's shape": str(dict(layout.mesh_shape)),
            "the mesh's devices": f"{layout.platform} {devices}",
            "axis_name": str(layout.axes),
            "workspace_bytes": str(self._options.workspace_bytes),
            "rewrite": str(self._options.rewrite),
            "transport": self._options.transport,
            "reserved_sms": str(self._options.reserved_sms),
            "on_fault": self._options.on_fault,
        }

    def _error(self, culprit: int, what: str) -> PeerError:
        rank, peer = (
            next((seat.rank for seat in self._layout.seats_of(process)), None)
            for process in (self._room.process, culprit)
        )
        message = f"jax_overlap: setting up the peer group {self._layout.name} failed: {what}"
        return PeerError(message, rank=rank, peer=peer)
