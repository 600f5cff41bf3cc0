"""Devices that compile and cannot run, and what set-up would find on real ones."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax

from jax_overlap._base import extension
from jax_overlap._base.compat import jax_backends, jax_version
from jax_overlap._base.limits import SMS_PER_CLUSTER
from jax_overlap._base.names import check_one_of
from jax_overlap._base.state import CallShape, GroupInfo, Link, Winner
from jax_overlap._engines import cache
from jax_overlap._peers import topology
from jax_overlap._peers.layout import Layout
from jax_overlap._peers.options import Options, is_count

PLATFORM = "preview"
"""Of a `Layout`, so that a previewed mesh is never taken for a real one with the same ids."""
PER_HOST = 8


@dataclasses.dataclass(frozen=True)
class CardFacts:
    name: str
    """As the driver and `device_kind` give it."""
    capability: tuple[int, int]
    sms: int
    link: Link
    hardware: str
    """The other fields of XLA's `GpuDeviceInfoProto`. The oldest supported JAX must know each."""

    def target_config(self) -> str:
        major, minor = self.capability
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
              name: "{self.name}"
              core_count: {self.sms}
              cuda_compute_capability {{
                major: {major} minor: {minor} feature_extension: {features}
              }}
              driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.12.0"
              compile_time_toolkit_version: "13.0.0"
              {self.hardware}
              {_COMMON_HARDWARE}
            }}
        """


_COMMON_HARDWARE = """
    shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
"""
CARDS = {
    "A100": CardFacts(
        "NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        sms=108,
        link="nvlink",
        hardware="""
            clock_rate_ghz: 1.41 fpus_per_core: 64
            device_memory_size: 85100068864 memory_bandwidth: 2039040000000 l2_cache_size: 41943040
            device_interconnect_info { active_links: 12 }
            shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912
        """,
    ),
    "H100": CardFacts(
        "NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        sms=132,
        link="nvlink",
        hardware="""
            clock_rate_ghz: 1.98 fpus_per_core: 128
            device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
            device_interconnect_info { active_links: 18 }
            shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        """,
    ),
    "B200": CardFacts(
        "NVIDIA B200",
        capability=(10, 0),
        sms=148,
        link="nvlink",
        hardware="""
            clock_rate_ghz: 1.965 fpus_per_core: 128 l2_cache_size: 132644864
            device_memory_size: 191502876672 memory_bandwidth: 7672320000000
            device_interconnect_info { active_links: 18 }
            shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        """,
    ),
}


def preview_devices(count: int, card: str = "H100", per_host: int = PER_HOST) -> list[jax.Device]:
    """Devices that XLA's GPU compiler compiles for, on a machine that need not have a GPU.

    `initialize` accepts a mesh of them. Nothing can be placed or run on them: lower functions
    with `jax.ShapeDtypeStruct`s that have shardings.

    Args:
        count: Up to `per_host` for one process on one host, or a multiple of it for one process a
            host.
        card: `"A100"`, `"H100"` or `"B200"`.
        per_host: The GPUs of a host.

    Raises:
        ImportError: The `preview` extra is not installed.
    """
    if not is_count(per_host) or not 1 <= per_host <= PER_HOST:
        raise ValueError(
            f"per_host={per_host!r} must be an integer from 1 to {PER_HOST}, such as 4"
        )
    if not is_count(count) or count < 1 or (count > per_host and count % per_host):
        raise ValueError(
            f"count={count!r} must be an integer from 1 to {per_host}, or a multiple of "
            f"{per_host} for several hosts"
        )
    check_one_of("card", card, CARDS)
    return list(_devices(int(count), card, int(min(count, per_host))))


@functools.cache
def _devices(count: int, card: str, per_host: int) -> tuple[jax.Device, ...]:
    """The same objects every time, so that equal meshes share JAX's caches."""
    config = CARDS[card].target_config()
    return tuple(jax_backends.compile_only_gpus(config, count // per_host, per_host))


def facts_of(device: jax.Device) -> CardFacts | None:
    """The card that a preview device stands for, or None for any other device."""
    if not jax_backends.is_compile_only(device):
        return None
    return next((card for card in CARDS.values() if card.name == device.device_kind), None)


def group_info(layout: Layout, card: CardFacts, options: Options) -> GroupInfo:
    """What set-up would agree on, on healthy hosts of such cards."""
    verdict = _verdict(layout, card)
    if options.transport == "host":
        verdict = verdict.through_host(None)
    return verdict.group_info(layout, options, tuned(card.name, verdict, layout))


def tuned(card: str, verdict: topology.Verdict, layout: Layout) -> dict[CallShape, Winner]:
    """This machine's tuning cache, as far as it is for such a group."""
    return {
        entry.shape: entry.winner
        for entry in cache.read(cache.location())
        if (entry.card, entry.link, entry.shape.ranks) == (card, verdict.link, layout.ranks)
    }


def within_hosts(
    verdict: topology.Verdict, layout: Layout, facts: Sequence[topology.Facts]
) -> topology.Verdict:
    """Refuses uneven hosts. Real set-up may learn of them only when mapping fails."""
    hosts = topology.hosts_of(layout.on_hosts(verdict.hosts), facts)
    uneven = not verdict.refusal and any(len(set(each)) > 1 for each in hosts)
    return topology.Verdict(topology.UNEVEN_HOSTS) if uneven else verdict


def _verdict(layout: Layout, card: CardFacts) -> topology.Verdict:
    architecture = "sm_{}{}".format(*card.capability)
    facts = []
    for process in range(max(layout.processes) + 1):
        uuids = [str(seat.device) for seat in layout.seats_of(process)]
        links = dict.fromkeys(uuids, card.link)
        cards = [
            topology.Card(u, card.name, architecture, card.sms // SMS_PER_CLUSTER, links, card.sms)
            for u in uuids
        ]
        facts.append(
            topology.Facts(
                cards,
                str(process),
                trouble=extension.missing() or "",
                can_gate=jax_version.calls_hlo_passes(),
            )
        )
    verdict = topology.decide(dataclasses.replace(layout, platform="cuda"), facts)
    verdict = within_hosts(verdict, layout, facts)
    return verdict if verdict.refusal else dataclasses.replace(verdict, link=card.link)
