"""`initialize`, and the groups that it keeps alive until they are closed."""

from __future__ import annotations

import atexit
import dataclasses
import os
import re
import threading
import warnings
import weakref
from types import TracebackType
from typing import Literal, Self, get_args

import jax
from jax.sharding import Mesh

from jax_overlap._base import mock, state
from jax_overlap._base.compat import jax_lowering
from jax_overlap._base.state import GroupInfo, Link, Refusal
from jax_overlap._engines import passes, registry
from jax_overlap._engines.choice import FallbackWarning
from jax_overlap._peers import machine, preview, rehearsal, watchdog
from jax_overlap._peers.errors import PeerError
from jax_overlap._peers.layout import Layout
from jax_overlap._peers.links import Links
from jax_overlap._peers.mirror import Mirror
from jax_overlap._peers.options import DEFAULT_TIMEOUT_S, DEFAULT_WORKSPACE_BYTES, Options
from jax_overlap._peers.setup import Setup

# JAX reports a failed group or a trap as an error of its own. Any other is not ours to hide.
_FAULT_IN_JAX = re.compile("jax_overlap: the peer|CUDA_ERROR_LAUNCH_FAILED|launch failure")

_lock = threading.RLock()
_open: dict[Layout, PeerGroup] = {}


def initialize(
    mesh: Mesh,
    axis_name: str | tuple[str, ...],
    *,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    rewrite: bool = False,
    transport: str = "auto",
    reserved_sms: int = 0,
    on_fault: Literal["raise", "nan"] = "raise",
) -> PeerGroup:
    """Sets up peer memory for every group of devices along `axis_name` of `mesh`.

    Every process calls it, also one with no device in the mesh. Where our kernels cannot run, it
    keeps no memory and calls take the `xla` engine; the group prints why. Repeating the call
    returns the same group, which lives until it is closed.

    Args:
        mesh: The mesh that `collective_matmul` will run on.
        axis_name: The axis, or tuple of axes, that it will be given.
        workspace_bytes: Memory per device, outside XLA's pool, that all calls share. The
            default fits 16,384 tokens of 8,192 features in bfloat16. A larger call runs in pieces.
        timeout_s: How long a rank waits for another, here and in each call.
        rewrite: While the group is open, programs that are compiled for this mesh get our calls
            in place of XLA's collectives over `axis_name` and their matmuls.
        transport: `"peer"` exchanges through the peers' GPU memory, and `"host"` through shared
            pinned host memory. `"auto"` takes the second where the first is missing or broken.
        reserved_sms: SMs that our kernels leave free, for NCCL's kernels on other mesh axes.
        on_fault: What a call does that times out, or on which the ranks disagree. With `"raise"`
            its execution fails, and the process must be restarted. With `"nan"` its results are
            NaN and the group can be opened again; every process must then call `check()`.

    Raises:
        PeerError: A process did not come in time, or came with other arguments or versions.
    """
    _check_mesh(mesh)
    options = Options.checked(
        workspace_bytes, timeout_s, reserved_sms, rewrite, transport, on_fault
    )
    layout = layout_of(mesh, axis_name)
    with _lock:
        # A program's own options win over those of `enable`.
        if (found := _open.get(layout)) and found._options.enabled and found._options != options:
            found.close()
        if layout.platform in ("cuda", preview.PLATFORM):
            jax_lowering.prove_lowering_is_wrapped()
        check_beside_open(layout, options)
        return open_group(mesh, layout, options)


def layout_of(mesh: Mesh, axis_name: str | tuple[str, ...]) -> Layout:
    device = mesh.devices.flat[0]
    if card := preview.facts_of(device):
        return dataclasses.replace(Layout.of(mesh, axis_name, preview.PLATFORM), card=card.name)
    return Layout.of(mesh, axis_name, machine.platform(device))


def is_open(layout: Layout) -> bool:
    return layout in _open


def check_beside_open(layout: Layout, options: Options) -> None:
    for other in list(_open.values()):
        _check_beside(other, layout, options)


def open_group(mesh: Mesh, layout: Layout, options: Options) -> PeerGroup:
    """Or returns the one that is open."""
    with _lock:
        if layout in _open:
            return _open[layout]
        if layout.platform in ("cuda", preview.PLATFORM):
            passes.register()
        links: Links | Mirror | None
        if previewed := preview.facts_of(mesh.devices.flat[0]):
            info, links = preview.group_info(layout, previewed, options), None
        elif mock.link_gb_s() and layout.platform == "cuda":
            info, links = rehearsal.open_group(layout, options)
        else:
            info, links = Setup(mesh, layout, options).run()
        group = _open[layout] = PeerGroup(layout, info, links, options)
        _republish(layout)
        group._watch()
        if options.rewrite and (why := _why_nothing_is_rewritten(layout, info)):
            warnings.warn(f"rewrite=True does nothing {why}", FallbackWarning, stacklevel=3)
        return group


class PeerGroup:
    """The groups along some axes of a mesh, as `initialize` returns them.

    Leaving a `with` block checks the group, after closing it if that block is the outermost.
    """

    def __init__(
        self, layout: Layout, info: GroupInfo, links: Links | Mirror | None, options: Options
    ) -> None:
        self._layout, self._info, self._links, self._options = layout, info, links, options
        self._endpoints = list(links.endpoints.values()) if isinstance(links, Links) else []
        self._blocks = 0

    @property
    def closed(self) -> bool:
        return _open.get(self._layout) is not self

    @property
    def engines(self) -> tuple[str, ...]:
        """The engines that can serve this group, fastest first."""
        return (
            *(name for name in registry.ON_PEERS if not self._refusal(name)),
            registry.FALLBACK.name,
        )

    def check(self) -> None:
        """Raises `PeerError` if a call has failed on one of this process's ranks.

        It does not wait. Call it after `block_until_ready`, before results leave the program.
        """
        for endpoint in self._endpoints:
            if fault := endpoint.fault():
                message = endpoint.fault_message(fault)
                raise PeerError(message, self, fault.rank, fault.peer, fault.call)
        if isinstance(self._links, Mirror) and (message := self._links.fault()):
            raise PeerError(message, self, rank=0)

    def close(self) -> None:
        """Waits for pending calls, then frees the peer memory. Every process calls it."""
        with _lock:
            if self.closed:
                return
            del _open[self._layout]
            _republish(self._layout)
            if self._links:
                self._links.close()

    def __enter__(self) -> Self:
        with _lock:
            self._blocks += 1
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with _lock:
            self._blocks -= 1
            if not self._blocks:
                self.close()
        try:
            self.check()
        except PeerError as fault:
            if error is None or (kind is not PeerError and _FAULT_IN_JAX.search(str(error))):
                raise
            if kind is not PeerError and str(fault) not in getattr(error, "__notes__", ()):
                error.add_note(str(fault))

    def __repr__(self) -> str:
        info = self._info
        head = f"PeerGroup {self._layout.name}"
        if self.closed:
            return f"{head}: closed"
        groups = len(self._layout.groups)
        lines = [f"{head}: {groups} group{'s' * (groups > 1)} of {info.ranks}"]
        lines[0] += f" on {info.hosts} hosts" * (info.hosts > 1)
        if info.rehearses:
            lines[0] += (
                f", as a rehearsal: rank 0 runs alone behind a simulated link of "
                f"{info.simulated_gb_s:g} GB/s, and its results are not real"
            )
        elif self._links:
            how = "sharing a GPU" if info.shared else f"over {info.link}"
            if info.link == "host":
                how = "sharing a GPU, " * info.shared + "through host memory"
            how += " and a shared uplink" * info.congested
            lines[0] += f", {how}, with {info.workspace_bytes / 2**20:g} MiB of workspace"
            if reserved := self._options.reserved_sms:
                lines[0] += f" and {reserved} SMs reserved"
        elif self._layout.platform == preview.PLATFORM:
            lines[0] += ", as a preview that cannot run"
        for name, engine in registry.ON_PEERS.items():
            refusal = self._refusal(name)
            where = "inside" if info.graphs and engine.capturable else "outside"
            serves = f"serves, {where} XLA's graphs"
            serves += ", and its copies take no link time" * (info.rehearses and engine.relays)
            lines.append(f"  {name}: {f'cannot serve: {refusal.reason}' if refusal else serves}")
        lines.append(f"  {registry.FALLBACK.name}: serves")
        if info.rewrite and self._layout.platform in ("cuda", preview.PLATFORM):
            lines.append("  programs for this mesh are rewritten")
        if info.tuned:
            lines.append(f"  tuned shapes: {len(info.tuned)}")
        return "\n".join(lines)

    def _watch(self) -> None:
        """The thread outlives `close()` by a moment, and must not keep the endpoints alive."""
        layout, weak = self._layout, weakref.ref(self)
        if self._endpoints and self._options.on_fault == "raise":
            watchdog.start(
                lambda: _open.get(layout, False) is weak(),
                lambda: group.check() if (group := weak()) else None,
            )

    def _refusal(self, engine: str) -> Refusal | None:
        shared = state.find(self._info.mesh_shape, self._info.axes)
        if self.closed or shared is None:
            return Refusal("the group is closed")
        return self._info.refusal(engine) or shared.refusal(engine)

    def _poison(self) -> None:
        """For tests: fills this process's workspaces with NaN. No rank may be in a call."""
        for endpoint in self._endpoints:
            endpoint.poison()


def _why_nothing_is_rewritten(layout: Layout, info: GroupInfo) -> str:
    """On CPU and TPU it is expected, so that one program runs everywhere."""
    if layout.platform not in ("cuda", preview.PLATFORM):
        return ""
    if not info.rewrite:
        return (
            f"on JAX {jax.__version__}, whose GPU compiler calls no pass of ours; install JAX 0.11 "
            "or newer"
        )
    if layout.ranks == 1:
        return (
            f"{layout.name}, which has one device and so no collectives; name the axis that "
            "splits the model's weights"
        )
    reason = registry.why_none_serves(info)
    return reason and f"{layout.name}: {reason}"


def _check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"initialize needs a jax.sharding.Mesh with devices, not {mesh!r}; "
            "pass what jax.make_mesh returns"
        )


def _check_beside(other: PeerGroup, layout: Layout, options: Options) -> None:
    """A compiled program knows only a mesh's shape, so it must suit every open mesh of that one."""
    theirs = other._layout
    hosts = dict(zip(theirs.devices, theirs.processes, strict=True))
    moved = any(hosts.get(d, p) != p for d, p in zip(layout.devices, layout.processes, strict=True))
    if theirs.card and layout.card and (theirs.card != layout.card or moved):
        raise ValueError(
            f"the peer group {theirs.name} is open on a preview of other cards or hosts, and a "
            "program cannot tell their devices apart; close it first"
        )
    if (theirs.mesh_shape, theirs.platform) != (layout.mesh_shape, layout.platform):
        return
    same_axes = theirs.axes == layout.axes
    if theirs.devices != layout.devices:
        places = {device: position for position, device in enumerate(theirs.devices)}
        for position, device in enumerate(layout.devices):
            if device in places and (same_axes or places[device] != position):
                raise ValueError(
                    f"the peer group {theirs.name} is open on another mesh of this shape that "
                    f"also holds device {device}; close it first, or give this mesh's axes other "
                    "names"
                )
    if same_axes and other._options != options:
        raise ValueError(
            f"the peer group {theirs.name} is open with {other._options}; pass the same, or close "
            "it first"
        )


def _republish(layout: Layout) -> None:
    """Tells tracing what holds for all open meshes of this shape, which it cannot tell apart."""
    alike = [
        group
        for other, group in _open.items()
        if (other.mesh_shape, other.axes) == (layout.mesh_shape, layout.axes)
    ]
    # Other platforms never run our kernels, whatever tracing was told.
    real, previewed = (
        [g._info for g in alike if g._layout.platform == p] for p in ("cuda", preview.PLATFORM)
    )
    infos = real or previewed or [g._info for g in alike]
    if stale := state.find(layout.mesh_shape, layout.axes):
        state.withdraw(stale)
    if infos:
        state.publish(_common(infos), retraces=not all(g._options.enabled for g in alike))


def _common(infos: list[GroupInfo]) -> GroupInfo:
    if refused := [info for info in infos if all(map(info.refusal, registry.ON_PEERS))]:
        return refused[0]
    if len({(info.key, info.hosts) for info in infos}) > 1:
        refusal = Refusal(
            "two open meshes of this shape have different GPUs or hosts; give their axes other "
            "names",
            mendable=True,
        )
        return dataclasses.replace(
            infos[0], refusals=tuple((e, refusal) for e in registry.ON_PEERS)
        )
    slowest = max(infos, key=lambda info: get_args(Link).index(info.link))
    refusals = dict(pair for info in reversed(infos) for pair in info.refusals)
    return dataclasses.replace(
        slowest,
        refusals=tuple(refusals.items()),
        graphs=all(info.graphs for info in infos),
        architecture=min(info.architecture for info in infos),
        congested=any(info.congested for info in infos),
        packets=all(info.packets for info in infos),
        threaded=any(info.threaded for info in infos),
        meshes=frozenset.union(*(info.meshes for info in infos)),
        tuned=frozenset.intersection(*(info.tuned for info in infos)),
    )


def _leave_to_the_parent() -> None:
    """The child of a fork shares the peer memory, so closing there would close the parent's."""
    global _lock
    _lock = threading.RLock()  # Its holder may be a thread that the child lacks.
    for group in list(_open.values()):
        group._endpoints = []
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


@atexit.register
def _close_all() -> None:
    """Runs before JAX's own exit handler, which was registered earlier."""
    for group in reversed(list(_open.values())):
        group.close()
