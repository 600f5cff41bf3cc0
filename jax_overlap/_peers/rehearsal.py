"""Devices of which only the first runs, and the group that `initialize` opens on them."""

from __future__ import annotations

import dataclasses
import math
import numbers

import jax

from jax_overlap._base import extension, mock
from jax_overlap._base.compat import jax_lowering, jax_version
from jax_overlap._base.state import GroupInfo
from jax_overlap._peers import machine, preview, topology
from jax_overlap._peers.layout import Layout
from jax_overlap._peers.mirror import NVLINK_GB_S, Link, Mirror
from jax_overlap._peers.options import Options, is_count

_MOST_DEVICES = 1024


def rehearsal_devices(count: int, link_gb_s: float = NVLINK_GB_S) -> list[jax.Device]:
    """Devices for which a program compiles as for a node, and runs as rank 0 on one GPU.

    Its time is an estimate of a node's, and its results mean nothing. Call this before anything
    uses a device; from then on `jax.devices()` are these.

    Args:
        count: How many GPUs to stand for, with 8 on a host.
        link_gb_s: The rate at which a rank receives over the simulated link, in GB/s.

    Raises:
        RuntimeError: There is no NVIDIA GPU, JAX is older than 0.11, or it has started already.
    """
    if not is_count(count) or not 1 <= count <= _MOST_DEVICES:
        raise ValueError(f"count={count!r} must be an integer from 1 to {_MOST_DEVICES}, such as 8")
    if not isinstance(link_gb_s, numbers.Real) or not 1 <= float(link_gb_s) < math.inf:
        raise ValueError(f"link_gb_s={link_gb_s!r} must be a finite number from 1 up, such as 340")
    if not jax_version.calls_hlo_passes():
        raise RuntimeError(
            f"a rehearsal needs a pass that the GPU compiler of JAX {jax.__version__} does not "
            "call; install JAX 0.11 or newer"
        )
    if reason := extension.missing():
        raise RuntimeError(reason)
    devices = mock.start(int(count), float(link_gb_s))
    extension.rig().prepare_echoes(machine.ordinal(devices[0]))
    jax_lowering.prove_lowering_is_wrapped()
    return devices


def open_group(layout: Layout, options: Options) -> tuple[GroupInfo, Mirror | None]:
    """What set-up would agree on among copies of this GPU, and the mirror that stands for them."""
    device = jax.local_devices()[0]
    if layout.devices[0] != device.id:
        raise ValueError(
            f"a rehearsal runs the mesh's first device, and that is device {layout.devices[0]} "
            "here; start the mesh with the first of rehearsal_devices()"
        )
    if options.transport == "host":
        raise ValueError("a rehearsal simulates NVLink only; leave out transport='host'")
    own = machine.gather_facts([machine.ordinal(device)])
    facts = [
        dataclasses.replace(
            own,
            cards=[dataclasses.replace(card, uuid=str(process)) for card in own.cards]
            * len(layout.seats_of(process)),
            boot_id=str(process // preview.PER_HOST),
        )
        for process in range(max(layout.processes) + 1)
    ]
    verdict = preview.within_hosts(topology.decide(layout, facts), layout, facts)
    info = verdict.group_info(layout, options, preview.tuned(device.device_kind, verdict, layout))
    info = dataclasses.replace(info, simulated_gb_s=mock.link_gb_s())
    if verdict.refusal:
        return info, None
    mirror = Mirror(info.host_ranks, options.workspace_bytes, options.timeout_s)
    mirror.serve(info)
    mirror.connect(Link.paced(info.simulated_gb_s))
    mirror.fill_with_noise()
    return info, mirror
