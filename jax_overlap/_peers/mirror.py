"""The mirror: one full-size rank whose outgoing flags are its incoming ones.

It runs the production kernels. Only the table of peer pointers differs: each peer's workspace is
plain memory, filled beforehand, behind a link that may be simulated.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo
from jax_overlap._peers import machine

NVLINK_GB_S = 340.0
"""What a kernel's loads reach over an H100's NVLink."""
_ROUND_TRIP_NS = 2000
_NOISE_ELEMENTS = 2**21 + 8 * 1021  # No row's length divides it, so no two rows are equal.


@dataclasses.dataclass(frozen=True)
class Link:
    on_host: bool = False
    ns_per_byte: float = 0.0
    latency_ns: int = 0

    @classmethod
    def paced(cls, gb_s: float = NVLINK_GB_S) -> Link:
        return cls(ns_per_byte=1 / gb_s, latency_ns=_ROUND_TRIP_NS)


class Mirror:
    """Serves groups of up to `most_ranks` ranks, one at a time, on this process's first GPU."""

    def __init__(
        self, most_ranks: int, workspace_bytes: int, timeout_s: float, through_host: bool = False
    ) -> None:
        self.device = jax.local_devices()[0]
        self._serves, self._last_fault = False, ""
        self._native: Any = extension.rig().Mirror(
            machine.ordinal(self.device), most_ranks - 1, workspace_bytes, timeout_s, through_host
        )

    def serve(self, group: GroupInfo) -> None:
        """Starts a fresh group, which also clears a fault."""
        self._native.open(group.key, group.host_ranks, group.clusters, group.rehearses)
        self._serves = True

    def connect(self, link: Link) -> None:
        """Puts the peers behind `link`. The device must be idle."""
        self._native.use(*dataclasses.astuple(link))

    def fill(self, peers: jax.Array) -> None:
        """Copies row i into the workspace of rank i + 1, and fills this rank's own with NaN."""
        peers.block_until_ready()
        self._native.fill(peers.unsafe_buffer_pointer(), len(peers), peers.nbytes // len(peers))

    def fill_with_noise(self) -> None:
        """Tensor cores draw less power on zeros and NaN, and so run faster than on real data."""
        values = noise()
        self._native.flood(values.ctypes.data, values.nbytes)

    def fault(self) -> str:
        """What the kernel reported since `serve`, or nothing."""
        return str(self._native.fault()) if self._serves else self._last_fault

    def captures(self) -> int:
        """How many calls were recorded into CUDA graphs since `serve`."""
        return int(self._native.captures())

    def close(self) -> None:
        self._last_fault, self._serves = self.fault(), False
        self._native.close()


def noise() -> np.ndarray:
    """Bits that are finite and varied in every format that our engines exchange."""
    values = np.random.default_rng(0).normal(0, 0.5, _NOISE_ELEMENTS).astype(jnp.bfloat16)
    return values.view(np.uint16) & np.uint16(0xFFBF)  # Else a low byte could be an FP8 NaN.
