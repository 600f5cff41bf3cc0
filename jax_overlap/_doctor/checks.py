"""The doctor's checks, each of which adds findings and raw facts to a report."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import platform
import re
from typing import Any, Literal

import jax
import jaxlib

from jax_overlap._base import extension, limits
from jax_overlap._doctor import children
from jax_overlap._engines import registry
from jax_overlap._launch import placement
from jax_overlap._launch.placement import Placement
from jax_overlap._peers import machine, topology

OLDEST_JAX, FIRST_UNTESTED_JAX = "0.10.2", "0.13"

Status = Literal["ok", "note", "fault"]


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str


@dataclasses.dataclass
class Report:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    cards: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    links: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    engines: list[str] = dataclasses.field(default_factory=list)
    """Those that can serve."""
    transport: str | None = None
    """The one that a group of all GPUs gets."""

    @property
    def healthy(self) -> bool:
        return all(finding.status != "fault" for finding in self.findings)

    def add(self, check: str, status: Status, detail: str) -> None:
        self.findings.append(Finding(check, status, detail))


def examine(timeout_s: float) -> Report:
    report = Report(versions=installed_versions())
    _check_versions(report)
    gpus = _count_gpus(report)
    missing = extension.missing()
    if missing:
        report.add("kernels", "fault" if gpus else "note", missing)
    else:
        report.add("kernels", "ok", "the native extension loads")
    if not gpus:
        for name in registry.ON_PEERS:
            report.add(name, "note", "cannot serve without an NVIDIA GPU that JAX uses")
        report.add("xla", "ok", "serves on every platform")
        report.engines.append("xla")
        return report
    ranks = min(gpus, limits.MOST_RANKS)
    processes = Placement("own", ranks) if gpus > 1 else Placement("shared", 2)
    if not missing:
        _check_cards(report, timeout_s)
        _check_engines(report, processes, timeout_s)
        if gpus > 1:
            _check_one_process(report, Placement("own", 1, ranks), timeout_s)
    _check_nccl(report, processes, timeout_s)
    return report


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "jax-overlap": machine.version()}
    versions |= {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if re.fullmatch(r"jax-cuda\d+-(plugin|pjrt)|nvidia-nccl-cu\d+", name):
            versions.setdefault(name, package.version)
    return versions


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _check_versions(report: Report) -> None:
    versions, misfits = report.versions, []
    if not _release(OLDEST_JAX) <= _release(versions["jax"]) < _release(FIRST_UNTESTED_JAX):
        misfits.append(
            f"jax {versions['jax']} is not supported; install "
            f"'jax>={OLDEST_JAX},<{FIRST_UNTESTED_JAX}'"
        )
    for name, version in versions.items():
        if name.startswith("jax-cuda") and _release(version) != _release(versions["jaxlib"]):
            misfits.append(
                f"{name} {version} does not fit jaxlib {versions['jaxlib']}; install the same "
                "version of both"
            )
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    report.add("versions", "ok" if not misfits else "note", listed)
    for misfit in misfits:
        report.add("versions", "fault", misfit)


def _count_gpus(report: Report) -> int:
    try:
        usable = placement.find_gpus()
    except placement.PlacementError as error:
        report.add("gpus", "fault", str(error).removesuffix(", or add --cpu"))
        return 0
    if usable.count:
        report.add("gpus", "ok", f"the driver shows {usable.count}")
    else:
        report.add("gpus", "fault" if "plugin" in usable.why_none else "note", usable.why_none)
    return usable.count


def _check_cards(report: Report, timeout_s: float) -> None:
    result = children.run("cards", Placement("own", 1), timeout_s)
    report.cards, report.links = result.all("card"), result.all("link")
    for cuda in result.all("cuda"):
        trouble = machine.driver_trouble(**cuda)
        report.add(
            "driver", "fault" if trouble else "ok", trouble or machine.describe_driver(**cuda)
        )
    for link in report.links:
        pair = f"GPU {link['reader']} from GPU {link['owner']}"
        if link["kind"] == "none":
            report.add("links", "note", f"{pair}: the driver offers no peer access")
        elif "error" in link:
            report.add("links", "fault", f"{pair}: {link['error']}")
        elif link.get("proven") is False:
            report.add(
                "links", "fault", f"{pair}: {topology.SILENT_LINK}; {topology.SILENT_REMEDY}"
            )
    if result.failure:
        report.add("links", "fault", f"trying the GPUs failed: {result.failure}")
    elif proven := sum(link.get("proven", False) for link in report.links):
        report.add("links", "ok", f"{proven} of {len(report.links)} proven by stores and loads")


def _check_engines(report: Report, processes: Placement, timeout_s: float) -> None:
    result = children.run("engines", processes, timeout_s)
    for found in result.all("transport")[:1]:
        report.transport = "host" if found["link"] == "host" else "peer"
        detail = "shared pinned host memory" if found["link"] == "host" else "the peers' GPU memory"
        if processes.kind != "shared" and found["link"] != "host":
            detail += f", at the speed of {found['link']}"
        if found["congested"]:
            detail += "; the GPUs share an uplink, so auto leaves untuned calls to XLA"
        report.add("transport", "ok", f"{report.transport}: {detail}")
    for name in registry.ON_PEERS:
        refusals = [found for found in result.all("refusal") if found["engine"] == name]
        right = [found["right"] for found in result.all("call") if found["engine"] == name]
        if refusals:
            status: Status = "fault" if refusals[0]["fault"] else "note"
            report.add(name, status, f"cannot serve: {refusals[0]['reason']}")
        elif result.failure:
            report.add(name, "fault", f"the trial call failed: {result.failure}")
        elif right.count(True) != processes.processes:
            report.add(name, "fault", "the trial call gave wrong numbers; report a bug")
        else:
            report.add(
                name,
                "ok",
                f"serves: a gather and a reduction among {_who(processes)} came out exact",
            )
            report.engines.append(name)


def _check_one_process(report: Report, process: Placement, timeout_s: float) -> None:
    """Its ranks are threads, which share memory and meet in other ways than processes do."""
    result = children.run("engines", process, timeout_s)
    right = [found["engine"] for found in result.all("call") if found["right"]]
    if lost := [name for name in report.engines if name not in right]:
        refusals = (r["reason"] for r in result.all("refusal") if r["engine"] == lost[0])
        why = result.failure or next(refusals, "it gave wrong numbers; report a bug")
        report.add("threads", "fault", f"{lost[0]} fails in one process with all GPUs: {why}")
    elif right:
        report.add("threads", "ok", "one process with all GPUs gets the same engines and numbers")


def _check_nccl(report: Report, processes: Placement, timeout_s: float) -> None:
    def failure(**variables: str) -> str | None:
        result = children.run("nccl", processes, timeout_s, **variables)
        right = result.all("right") == [True] * processes.processes
        return result.failure or (None if right else "it gave wrong numbers")

    if not (found := failure()):
        report.add(
            "xla", "ok", f"serves: an NCCL all-reduce among {_who(processes)} came out exact"
        )
        report.engines.append("xla")
        return
    if failure(NCCL_P2P_DISABLE="1"):
        remedy = "NCCL_P2P_DISABLE=1 does not help, so run your program with NCCL_DEBUG=INFO"
    else:
        remedy = "it works with NCCL_P2P_DISABLE=1, so set that"
    report.add("xla", "fault", f"an NCCL all-reduce failed: {found}; {remedy}")


def _who(processes: Placement) -> str:
    return f"{processes.processes} processes{' on one GPU' * (processes.kind == 'shared')}"
