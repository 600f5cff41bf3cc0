"""Which devices and settings the launcher gives each process, for any number of GPUs."""

import importlib.metadata
import socket

import pytest

from jax_overlap._launch import joining, placement

COORDINATOR = "127.0.0.1:1234"


@pytest.fixture
def machine(monkeypatch):
    def pretend(gpus, plugins=("xla_cuda13",)):
        points = importlib.metadata.EntryPoints(
            importlib.metadata.EntryPoint(name, name, "jax_plugins") for name in plugins
        )
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: points)
        monkeypatch.setattr(placement, "ask_driver", lambda _: placement.Gpus(gpus, "no driver"))

    return pretend


def environments(processes, devices=1, base=None):
    chosen = placement.choose(processes, devices, environment=base or {})
    return [chosen.environment(rank, COORDINATOR, base or {}) for rank in range(processes)]


def test_with_enough_gpus_each_process_has_its_own_and_nccl_is_untouched(machine):
    machine(gpus=8)
    ranks = environments(3, 2, {"NCCL_SOCKET_IFNAME": "eth1"})
    assert [env["JAX_OVERLAP_GPUS"] for env in ranks] == ["0 1", "2 3", "4 5"]
    for env in ranks:
        others = {name: value for name, value in env.items() if not name.startswith("JAX_")}
        assert others == {"NCCL_SOCKET_IFNAME": "eth1"}


def test_with_too_few_gpus_they_share_one_as_separate_hosts(machine):
    machine(gpus=2)
    assert "4 processes sharing 1 GPU" in placement.choose(4, environment={}).description
    ranks = environments(4, base={"NCCL_HOSTID": "node"})
    assert len({env["NCCL_HOSTID"] for env in ranks}) == 4
    for env in ranks:
        assert env["JAX_OVERLAP_GPUS"] == "0"
        assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        assert (env["NCCL_SOCKET_IFNAME"], env["NCCL_IB_DISABLE"]) == ("lo", "1")


def test_only_several_cpu_processes_leave_call_stacks_out_and_the_users_setting_wins(machine):
    name = "JAX_TRACEBACK_IN_LOCATIONS_LIMIT"
    machine(gpus=0)
    assert [env[name] for env in environments(2)] == ["0", "0"]
    assert environments(2, base={name: "5"})[0][name] == "5"
    assert name not in environments(1)[0]
    machine(gpus=2)
    assert name not in environments(2)[0]


def test_only_a_shared_gpu_turns_autotuning_off_and_the_users_flags_win(machine):
    machine(gpus=2)
    own = "--xla_gpu_autotune_level=3"
    flags = environments(4, base={"XLA_FLAGS": own})[0]["XLA_FLAGS"].split()
    assert (flags[0], flags[-1]) == ("--xla_gpu_autotune_level=0", own)
    assert environments(4, base={"XLA_FLAGS": "flags.txt"})[0]["XLA_FLAGS"] == "flags.txt"
    assert "XLA_FLAGS" not in environments(2)[0]


@pytest.mark.parametrize(
    ("gpus", "plugins", "base", "reason"),
    [
        (0, ["xla_cuda13"], {}, "no driver"),
        (2, [], {}, "pip install 'jax[cuda13]'"),
        (2, ["xla_cuda12"], {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is cpu"),
    ],
)
def test_cpu_devices_come_with_the_reason(machine, gpus, plugins, base, reason):
    machine(gpus, plugins)
    assert reason in placement.choose(2, environment=base).description
    for env in environments(2, 3, base):
        assert (env["JAX_PLATFORMS"], env["JAX_NUM_CPU_DEVICES"]) == ("cpu", "3")
        assert not [name for name in env if name.startswith("NCCL")]


def test_one_process_cannot_have_a_gpu_twice(machine):
    machine(gpus=1)
    with pytest.raises(placement.PlacementError, match="lower --devices-per-process"):
        placement.choose(2, 2, environment={})


def test_hidden_gpus_are_not_counted():
    gpus = placement.ask_driver({"CUDA_VISIBLE_DEVICES": ""})
    assert gpus.count == 0
    assert "NVIDIA driver" in gpus.why_none


def test_the_coordinator_is_not_reached_through_a_proxy(machine):
    machine(gpus=0)
    (env,) = environments(1, base={"https_proxy": "http://localhost:1", "no_proxy": "example.org"})
    assert env["no_grpc_proxy"] == "example.org,127.0.0.1"


def test_the_coordinator_can_listen_on_the_reserved_port():
    with joining.coordinator_address() as address:
        host, port = address.split(":")
        with socket.create_server((host, int(port))) as server:
            assert server.getsockname() == ("127.0.0.1", int(port))
