"""What this process can find out about its own devices and settings."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jax_overlap._base import extension
from jax_overlap._base.compat import jax_version
from jax_overlap._peers.topology import Card, Facts


def platform(device: jax.Device) -> str:
    """JAX calls both makers' cards "gpu"."""
    if device.platform not in ("gpu", "cuda"):
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def ordinal(device: jax.Device) -> int:
    """CUDA's number for one of this process's devices."""
    return int(device.local_hardware_id or 0)


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("jax-overlap")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def boot_id() -> str:
    """Differs between hosts that share a name, and is the same in most containers of one."""
    if named := os.environ.get("JAX_OVERLAP_HOST"):
        return named
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def graphs_keep_order(flags: str) -> bool:
    """Whether XLA's graphs run calls in program order under these `XLA_FLAGS`."""
    if flags.strip() and not flags.lstrip().startswith("-"):
        try:
            flags = Path(flags.strip()).read_text()  # XLA takes such a value as a file's name.
        except OSError:
            return False
    values = dict(re.findall(r"--(\w+)(?:=['\"]?(\w*))?", flags))
    mode = values.get("xla_gpu_command_buffer_scheduling_mode", "LHS")
    regions = values.get("xla_gpu_graph_enable_concurrent_region", "false")
    return mode.upper() in ("LHS", "SERIALIZE") and regions.lower() in ("false", "0")


@functools.cache
def visible_cards() -> tuple[Any, ...]:
    """The native facts of every card that this process sees, by ordinal. It opens none of them."""
    native = extension.load()
    return tuple(native.device_facts(index) for index in range(native.device_count()))


def driver_trouble(driver: int, built_with: int) -> str:
    """Why a driver cannot run our kernels, or nothing. Versions are in CUDA's form, as 13000."""
    if driver // 1000 >= built_with // 1000:
        return ""
    return f"{describe_driver(driver, built_with)}; update the driver, or build with CUDA 12"


def describe_driver(driver: int, built_with: int) -> str:
    has, needs = (f"{v // 1000}.{v % 1000 // 10}" for v in (driver, built_with))
    return f"the driver supports CUDA {has}, and the kernels were built with {needs}"


def gather_facts(ordinals: Sequence[int]) -> Facts:
    """Also loads our kernels on those cards, so that no launch has to."""
    if not ordinals:
        return Facts(boot_id=boot_id())
    if trouble := extension.missing():
        return Facts(boot_id=boot_id(), trouble=trouble)
    native = extension.load()
    try:
        if not (trouble := driver_trouble(native.driver_version(), native.CUDA_VERSION)):
            cards = [_card(index) for index in ordinals]
            keeps_order = graphs_keep_order(os.environ.get("XLA_FLAGS", ""))
            return Facts(
                cards,
                boot_id(),
                keeps_order,
                blas_trouble=native.blas_trouble(),
                can_gate=jax_version.calls_hlo_passes(),
                blas_version=native.blas_version(),
            )
    except RuntimeError as error:
        trouble = f"{error}; run `jax-overlap doctor`"
    return Facts(boot_id=boot_id(), trouble=trouble)


def _card(index: int) -> Card:
    native, visible = extension.load(), visible_cards()
    own = visible[index]
    links = {c.uuid: native.peer_link(index, i) for i, c in enumerate(visible) if i != index}
    return Card(
        own.uuid,
        own.name,
        f"sm_{own.major}{own.minor}",
        native.fused_clusters(index),
        links,
        own.multiprocessors,
    )
