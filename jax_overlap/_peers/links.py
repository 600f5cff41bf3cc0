"""This process's ranks of a mesh's groups: their native endpoints, from allocation to release.

Each step of set-up returns its failures instead of raising, so that all processes can hear of them.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo
from jax_overlap._peers import machine
from jax_overlap._peers.layout import Layout, Seat
from jax_overlap._peers.options import Options
from jax_overlap._peers.rendezvous import Rendezvous
from jax_overlap._peers.topology import Failure

# A native wait ignores Ctrl-C.
_LONGEST_WAIT_S = 0.5
# How long closing waits to hear from the peers, before it leaves the memory for later.
_FAREWELL_S = 1.0
# Long beside the few milliseconds by which the processes start apart.
_TIMING_S = 0.03


class Links:
    def __init__(
        self,
        layout: Layout,
        ordinals: Mapping[Seat, int],
        room: Rendezvous,
        timeout_s: float,
        through_host: bool,
    ) -> None:
        self._layout, self._ordinals, self._room = layout, ordinals, room
        self._timeout_s, self._through_host = timeout_s, through_host
        self._peers = layout.peer_processes(room.process)
        # Memory that an earlier group left behind must not pass for this one's probe.
        self._nonce = 0x6A6F << 32 | room.attempt
        self._failures: list[Failure] = []
        self.endpoints: dict[Seat, Any] = {}
        self.packets_arrived = True

    def allocate(self, info: GroupInfo, options: Options) -> list[Failure]:
        native = extension.load() if self._ordinals else None
        offers = {}
        for seat, ordinal in self._ordinals.items():
            group = self._layout.group_of(seat)
            with self._noting_failure(seat):
                assert native is not None
                endpoint = self.endpoints[seat] = native.Endpoint(
                    device=ordinal,
                    key=info.key,
                    position=seat.position,
                    rank=seat.rank,
                    ranks=info.host_ranks,
                    workspace_bytes=info.workspace_bytes,
                    timeout_s=self._timeout_s,
                    clusters=info.clusters,
                    reserved_sms=options.reserved_sms,
                    name=self._layout.name,
                    rank_labels=[peer.label for peer in group],
                    housemate=next(iter(self.endpoints.values()), None),
                    through_host=self._through_host,
                    traps=options.on_fault == "raise",
                )
                if any(peer.process != seat.process for peer in group):
                    uuid = machine.visible_cards()[ordinal].uuid
                    offers[seat.position] = [endpoint.handle().hex(), uuid, machine.boot_id()]
        self._room.post("offers", offers)
        return self._failures

    def connect(self) -> list[Failure]:
        """Every process has allocated."""
        offers = {}
        for process in self._peers:
            offers.update(self._room.read("offers", process, 0))
        for seat, endpoint in self.endpoints.items():
            for peer in self._layout.group_of(seat):
                if peer.process != seat.process:
                    self._map(seat, peer, *offers[str(peer.position)])
                elif peer != seat:
                    with self._noting_failure(seat):
                        endpoint.connect_local(self.endpoints[peer])
        return self._failures

    def _map(self, seat: Seat, peer: Seat, handle: str, uuid: str, boot_id: str) -> None:
        try:
            self.endpoints[seat].connect_remote(peer.rank, bytes.fromhex(handle))
        except (RuntimeError, ValueError) as error:
            visible = any(card.uuid == uuid for card in machine.visible_cards())
            same_boot = boot_id == machine.boot_id()
            kind: Any = "host" if self._through_host else "map"
            self._failures.append(
                Failure(kind, seat.position, peer.position, str(error), visible, same_boot)
            )

    def send_probes(self) -> list[Failure]:
        """Every process has connected."""
        for seat, endpoint in self.endpoints.items():
            with self._noting_failure(seat):
                endpoint.send_probe(self._nonce)
        return self._failures

    def prove_and_activate(self) -> list[Failure]:
        """Every process has sent its probes."""
        for seat, endpoint in self.endpoints.items():
            with self._noting_failure(seat):
                proofs = endpoint.read_probe(self._nonce)
                for peer, proof in zip(self._layout.group_of(seat), proofs, strict=True):
                    if not proof.store_arrived:
                        self._failures.append(Failure("store", seat.position, peer.position))
                    elif not proof.load_matched:
                        self._failures.append(Failure("load", seat.position, peer.position))
                    self.packets_arrived &= proof.packets_arrived
                if not self._failures:
                    endpoint.activate()
        return self._failures

    def time_pulls(self, peers: int) -> list[float]:
        """Each rank's bytes per second from its next `peers`. All processes do it at once."""
        ranks = self._layout.ranks

        def rate(seat: Seat) -> float:
            sources = [(seat.rank + distance) % ranks for distance in range(1, peers + 1)]
            return float(self.endpoints[seat].pull_rate(sources, _TIMING_S))

        with concurrent.futures.ThreadPoolExecutor(len(self.endpoints) or 1) as pool:
            return list(pool.map(rate, self.endpoints))

    @contextlib.contextmanager
    def _noting_failure(self, seat: Seat) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            kind: Any = "memory" if "cudaErrorMemoryAllocation" in str(error) else "cuda"
            kind = "host" if self._through_host else kind
            self._failures.append(Failure(kind, seat.position, seat.position, str(error)))

    def close(self) -> None:
        """Lets pending calls end, lets go of the peers' memory, and frees ours once they have."""
        drained = False
        try:
            drained = self._drain()
        finally:
            for endpoint in self.endpoints.values():
                if drained:
                    endpoint.take_leave()
                else:
                    endpoint.interrupt()
            stuck = [seat for seat, endpoint in self.endpoints.items() if not _detach(endpoint)]
        if stuck:
            warnings.warn(
                f"the GPU of {stuck[0]} stays busy, so the peer group {self._layout.name} keeps "
                "its memory; look for a stuck kernel with nvidia-smi, and restart the process",
                RuntimeWarning,
                stacklevel=1,
            )
            return
        # Without the store, nobody can say that our memory is unused. It then goes at exit.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._room.post("detached", True)
        if not self._free(_FAREWELL_S):
            _unfreed.append(self)

    def _drain(self) -> bool:
        deadline = time.monotonic() + self._timeout_s + _LONGEST_WAIT_S
        for endpoint in self.endpoints.values():
            while not endpoint.drain(_LONGEST_WAIT_S):
                if time.monotonic() > deadline:
                    return False
        return True

    def _free(self, seconds: float) -> bool:
        """CUDA wants every mapping closed before the memory is freed."""
        deadline = time.monotonic() + seconds
        try:
            for process in self._peers if self.endpoints else ():
                if not self._room.read("detached", process, deadline - time.monotonic()):
                    return False
        except jax.errors.JaxRuntimeError:
            return False
        for endpoint in self.endpoints.values():
            endpoint.close()
        return True


def _detach(endpoint: Any) -> bool:
    """Another thread may have begun a call since the drain."""
    if not endpoint.detach():
        endpoint.interrupt()
    return bool(endpoint.detach())


_unfreed: list[Links] = []


def free_leftovers() -> None:
    """Frees the memory of closed groups whose peers have closed them since."""
    _unfreed[:] = [links for links in _unfreed if not links._free(0)]
