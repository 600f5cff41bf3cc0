"""Which transport and link class each machine gets, on the CUDA double."""

import os
import stat
from pathlib import Path

import jax

import jax_overlap
from jax_overlap._peers import links
from op_support import COLLECTIVES, described_calls
from peers.cases import assert_falls_back
from peers.double_cases import changed

_OVERLAPPED_ROWS = 256


def engine_of_auto(rig, mesh):
    layer = rig.layer(mesh, rows=_OVERLAPPED_ROWS)
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, rig.integers))
    return jax_overlap.explain(layer.function(mesh), *inputs)[0]


def assert_relays(rig, *phrases):
    """With nothing asked for, every collective goes through host memory and is exact."""
    mesh = rig.mesh()
    with rig.initialize(mesh, workspace_bytes=2 << 20) as group:
        assert group.engines == ("pipelined", "xla"), group
        assert all(phrase in repr(group) for phrase in ("through host memory", *phrases)), group
        assert engine_of_auto(rig, mesh).engine == "pipelined"
        for collective in COLLECTIVES:
            rows = 1100 * mesh.size if collective == "all_reduce" else _OVERLAPPED_ROWS
            rig.program(mesh, collective, engine="pipelined", rows=rows).assert_exact()
        assert all(endpoint.guards_intact() for endpoint in group._endpoints)


def cards_without_peer_access_get_the_host(rig):
    with changed(rig, everywhere=True, link="none", architecture=89):
        assert_relays(rig)
        assert_falls_back(rig, rig.mesh(), transport="peer")
    with changed(rig, everywhere=True, link="none", fault="no_pinning"):
        assert_falls_back(rig, rig.mesh(), "cannot share pinned host memory")


def a_silent_link_gets_the_host(rig):
    for fault in ("lost_stores", "lost_loads"):
        with changed(rig, fault=fault):
            assert_relays(rig, "advertised but does not work", "NCCL_P2P_DISABLE=1")


def shared_files():
    targets = {path: os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    return [path for path, target in targets.items() if "memfd:jax_overlap" in target]


def shared_memory_is_private_and_has_no_name(rig):
    """So /dev/shm does not limit it, and not even a kill leaves it behind."""
    before = set(os.listdir("/dev/shm"))
    with rig.group(rig.mesh(), workspace_bytes=80 << 20):
        files = [path.stat() for path in shared_files()]
        assert len(files) == jax.local_device_count()
        assert {(stat.S_IMODE(f.st_mode), f.st_nlink) for f in files} == {(0o600, 0)}
        assert not [name for name in set(os.listdir("/dev/shm")) - before if "overlap" in name]
        rig.meet()
    rig.meet()
    links.free_leftovers()
    assert not shared_files() and "jax_overlap-" not in Path("/proc/self/maps").read_text()
    assert_falls_back(rig, rig.mesh(), "shared host memory", workspace_bytes=1 << 46)


def link_classes(rig):
    """Where the cards are hidden, the driver says nothing, and neither does the name."""
    mesh = rig.mesh()
    machines = [
        ({"link": "nvlink", "name": "NVIDIA H100 PCIe"}, "over nvlink,"),
        ({"link": "pcie", "name": "NVIDIA L40S", "architecture": 89}, "over pcie,"),
        ({"link": "pcie", "socket_cards": mesh.size // 2}, "over pcie and a shared uplink,"),
    ]
    for settings, words in machines[: 3 if mesh.size == 8 else 2]:
        with changed(rig, everywhere=True, **settings), rig.initialize(mesh) as group:
            assert words in repr(group), group
            call = engine_of_auto(rig, mesh)
            assert (
                ("share an uplink" in call.reason) == (call.engine == "xla") == ("uplink" in words)
            )
    with changed(rig, link="pcie"), rig.initialize(mesh) as group:
        assert "over pcie," in repr(group), "the slowest rank decides"


def lost_bursts_keep_packets_off(rig):
    mesh = rig.mesh()
    layer = rig.layer(mesh, "all_reduce")
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, rig.integers))
    for fault, knobs in (("", {}), ("lost_bursts", {"hop_bytes": -1, "lines": -1})):
        with changed(rig, fault=fault), rig.initialize(mesh):
            lowered = jax.jit(layer.function(mesh, engine="fused")).lower(*inputs)
            assert [tuning for _, _, tuning in described_calls(lowered.as_text())] == [knobs]
