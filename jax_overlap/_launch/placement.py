"""Chooses the devices of each process, and the settings that go with that choice."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from jax_overlap._launch import joining

_DRIVER_TIMEOUT_S = 60.0
# XLA's autotuner takes seconds for each matmul, and its timings mean nothing on a shared GPU.
_NO_AUTOTUNING = "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"


class PlacementError(RuntimeError):
    """The processes cannot have the devices that were asked for."""


@dataclasses.dataclass(frozen=True)
class Gpus:
    count: int
    why_none: str = ""


@dataclasses.dataclass(frozen=True)
class Placement:
    kind: Literal["own", "shared", "cpu"]
    processes: int
    devices_per_process: int = 1
    reason: str = ""
    hosts: int = 1
    """How many the processes count as."""

    @property
    def description(self) -> str:
        processes = f"{self.processes} process{'es' * (self.processes > 1)}"
        device = "CPU device" if self.kind == "cpu" else "GPU"
        devices = f"{self.devices_per_process} {device}{'s' * (self.devices_per_process > 1)}"
        if self.kind == "shared":
            return f"{processes} sharing {devices} ({self.reason}); they take turns, so do not time"
        return f"{processes} with {devices} each" + (f" ({self.reason})" if self.reason else "")

    def environment(self, rank: int, coordinator: str, base: Mapping[str, str]) -> dict[str, str]:
        """The whole environment of one process."""
        result = dict(base)
        gpus = range(0)
        if self.kind == "cpu":
            result.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(self.devices_per_process))
            if self.processes > 1:
                # In JAX 0.12, CPU collectives hang if the programs record different call stacks.
                result.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
        else:
            # All GPUs stay visible, since CUDA maps only the memory of devices that it can see.
            first = rank * self.devices_per_process if self.kind == "own" else 0
            gpus = range(first, first + self.devices_per_process)
            # Naming CUDA makes its failure an error, where JAX would go on with the CPU.
            result["JAX_PLATFORMS"] = base.get("JAX_PLATFORMS") or "cuda,cpu"
        if self.kind == "shared":
            # NCCL refuses two ranks on one GPU of one host. As separate hosts, they use sockets.
            result["NCCL_HOSTID"] = f"jax-overlap-{rank}"
            result.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            result.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            # A later flag wins. A value that is no flag names a file of them.
            if (flags := base.get("XLA_FLAGS", "").strip())[:1] in ("", "-"):
                result["XLA_FLAGS"] = f"{_NO_AUTOTUNING} {flags}".strip()
        if self.hosts > 1:
            result["JAX_OVERLAP_HOST"] = f"host-{rank * self.hosts // self.processes}"
        if any(base.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http")):
            # gRPC would go through the proxy even to reach this machine.
            exempt = base.get("no_grpc_proxy") or base.get("no_proxy")
            result["no_grpc_proxy"] = ",".join(filter(None, (exempt, joining.LOOPBACK)))
        return result | joining.variables(coordinator, self.processes, rank, gpus)


def choose(
    processes: int,
    devices_per_process: int = 1,
    *,
    cpu: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> Placement:
    """GPUs of their own where there are enough, else shared ones, else CPU devices."""
    gpus = Gpus(0, "as requested") if cpu else find_gpus(environment)
    if gpus.count == 0:
        return Placement("cpu", processes, devices_per_process, gpus.why_none)
    if gpus.count < devices_per_process:
        raise PlacementError(
            f"each process is to have {devices_per_process} devices, but the number of GPUs is "
            f"{gpus.count}; lower --devices-per-process, or add --cpu"
        )
    wanted = processes * devices_per_process
    if gpus.count < wanted:
        reason = f"{gpus.count} found, {wanted} wanted"
        return Placement("shared", processes, devices_per_process, reason)
    return Placement("own", processes, devices_per_process)


def find_gpus(environment: Mapping[str, str] = os.environ) -> Gpus:
    """The GPUs that JAX could use in a process with this environment."""
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and platforms.split(",")[0] not in ("cuda", "gpu"):
        return Gpus(0, f"JAX_PLATFORMS is {platforms}")
    gpus = ask_driver(environment)
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if gpus.count and not any("cuda" in name for name in plugins.names):
        return Gpus(0, "there is a GPU, but JAX has no CUDA plugin: pip install 'jax[cuda13]'")
    return gpus


def ask_driver(environment: Mapping[str, str] = os.environ) -> Gpus:
    """The GPUs that the driver shows, which honours `CUDA_VISIBLE_DEVICES`."""
    try:
        answer = subprocess.run(
            [sys.executable, "-I", Path(__file__).with_name("count_gpus.py")],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
            timeout=_DRIVER_TIMEOUT_S,
        )
    except subprocess.SubprocessError as error:
        raise PlacementError(
            f"the NVIDIA driver did not say how many GPUs there are ({error}); "
            "check it with nvidia-smi, or add --cpu"
        ) from error
    count, _, why_none = answer.stdout.strip().partition(" ")
    return Gpus(int(count), why_none)
