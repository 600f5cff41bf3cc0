"""The mirror rig: one full-size rank whose outgoing flags are its incoming ones.

It runs the production kernel through JAX. Only the table of peer pointers differs: each peer's
workspace is plain memory, filled beforehand, behind one of the links.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo, Refusal
from jax_overlap._measure import native
from jax_overlap._peers import machine


@dataclasses.dataclass(frozen=True)
class Link:
    on_host: bool = False
    ns_per_byte: float = 0.0
    latency_ns: int = 0


PACED_GB_S = 340.0
"""What a kernel's loads reach over an H100's NVLink."""
LINKS = {
    "card": Link(),
    "pcie": Link(on_host=True),
    "paced": Link(ns_per_byte=1 / PACED_GB_S, latency_ns=2000),
    "host": Link(on_host=True),
}
HOST = "host"
"""The host transport's whole path: the rank's own workspace and flags are in host memory too. That
takes a mirror and programs of its own, so it shares no run with another link."""
PACED_ENGINE = "fused"
"""The one whose kernel simulates a link's `ns_per_byte`."""


def refusals(through_host: bool) -> tuple[tuple[str, Refusal], ...]:
    refusal = Refusal("only the pipelined engine goes through host memory; pass --engine pipelined")
    return ((PACED_ENGINE, refusal),) * through_host


class Mirror:
    """Serves groups of up to `most_ranks` ranks, one at a time."""

    def __init__(
        self,
        most_ranks: int,
        workspace_bytes: int,
        timeout_s: float,
        paced_gb_s: float = PACED_GB_S,
        through_host: bool = False,
    ) -> None:
        rig = native.load()
        self.links = LINKS | {
            "paced": dataclasses.replace(LINKS["paced"], ns_per_byte=1 / paced_gb_s)
        }
        self.device = jax.local_devices()[0]
        self.card: str = self.device.device_kind
        self.position = jax.device_put(np.int32(0), self.device)
        self._workspace_bytes, self._through_host = workspace_bytes, through_host
        ordinal = machine.ordinal(self.device)
        self._native: Any = rig.Mirror(
            ordinal, most_ranks - 1, workspace_bytes, timeout_s, through_host
        )
        self.clusters: int = extension.load().fused_clusters(ordinal)
        """Block pairs per launch, in groups opened from now on."""

    def info(self, ranks: int) -> GroupInfo:
        """The same on all links, so that one compiled program serves them."""
        return GroupInfo(
            mesh_shape=(("mirror", ranks),),
            axes=("mirror",),
            ranks=ranks,
            workspace_bytes=self._workspace_bytes,
            refusals=refusals(self._through_host),
            link="host" if self._through_host else "nvlink",
            graphs=True,
            clusters=self.clusters,
        )

    def open(self, ranks: int) -> None:
        """Starts a fresh group, which also clears a fault."""
        self._native.open(self.info(ranks).key, ranks, self.clusters)

    def use(self, link: str) -> None:
        """Puts the peers behind `link`. The device must be idle."""
        self._native.use(*dataclasses.astuple(self.links[link]))

    def fill(self, peers: jax.Array) -> None:
        """Copies row i into the workspace of rank i + 1, and fills this rank's own with NaN."""
        peers.block_until_ready()
        self._native.fill(peers.unsafe_buffer_pointer(), len(peers), peers.nbytes // len(peers))

    def fault(self) -> str:
        """What the kernel reported since `open`, or nothing."""
        return str(self._native.fault())

    def captures(self) -> int:
        """How many calls were recorded into CUDA graphs since `open`."""
        return int(self._native.captures())

    def close(self) -> None:
        self._native.close()


def own_workspace(after: jax.Array, elements: int, dtype: Any = None) -> jax.Array:
    """Traces a copy of the start of this rank's workspace, by default in the dtype of `after`."""
    result = jax.ShapeDtypeStruct((elements,), dtype or after.dtype)
    return jax.ffi.ffi_call("jax_overlap_rig_workspace", result)(after)


def transfer(nbytes: int, copies: int, sent: int = 0) -> Any:
    """A program of any array: `copies` times, `sent` bytes go out and then `nbytes` come in."""
    call = jax.ffi.ffi_call("jax_overlap_rig_transfer", jax.ShapeDtypeStruct((nbytes,), jnp.uint8))
    return jax.jit(functools.partial(call, copies=np.int64(copies), sent=np.int64(sent)))
