"""`enable`: groups that open by themselves, for programs that know nothing of us."""

from __future__ import annotations

import atexit
import collections
import dataclasses
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jax_overlap._base.axes import describe_axes
from jax_overlap._base.compat import jax_lowering
from jax_overlap._engines.choice import FallbackWarning
from jax_overlap._hlo.module import Module
from jax_overlap._op.explain import explain_module
from jax_overlap._peers import group
from jax_overlap._peers.options import Options
from jax_overlap._rewrite import hook

Axes = tuple[str, ...]

_lock = threading.RLock()
_enabled: dict[Axes, Options] = {}
_found: set[Axes] = set()
_seen: dict[tuple[str, int], None] = {}
"""The name and size of each axis of every mesh so far."""


def enable(*axis_names: str | tuple[str, ...], **options: Any) -> None:
    """Rewrites the programs of every mesh that has one of these axes, with a size above 1.

    Call it on every process, before anything is compiled. Such a mesh gets its groups when its
    first program is compiled, so all of its processes must compile that one. Each program that
    changes gets a line on standard error.

    Args:
        axis_names: Each is an axis, or a tuple of axes that count as one.
        options: Those of `initialize`, but for `rewrite`.
    """
    wanted = {checked_axes(name): checked_options(options) for name in axis_names}
    if not wanted:
        raise TypeError('enable needs the name of a mesh axis, as in enable("tensor")')
    with _lock:
        for axes, own in wanted.items():
            if _enabled.get(axes, own) != own:
                raise ValueError(
                    f"{describe_axes(axes)} is enabled with {_enabled[axes]}; pass the same"
                )
        if not _enabled:
            jax_lowering.before_lowering(_open_groups)
            jax_lowering.after_compiling(_announce)
            atexit.register(_say_what_was_missing, os.getpid())
        _enabled.update(wanted)


def checked_axes(name: Any) -> Axes:
    axes = tuple(name) if isinstance(name, tuple | list) else (name,)
    if not axes or not all(isinstance(a, str) and a for a in axes) or len({*axes}) < len(axes):
        raise TypeError(
            f"{name!r} is not the name of a mesh axis, or a tuple of different names; pass one "
            'such as "tensor", and no mesh'
        )
    return axes


def checked_options(options: dict[str, Any]) -> Options:
    known = inspect.signature(Options.checked).parameters.keys() - {"rewrite"}
    if unknown := options.keys() - known:
        raise TypeError(f"enable has no option {min(unknown)!r}; choose from {sorted(known)}")
    return dataclasses.replace(Options.checked(rewrite=True, **options), enabled=True)


def _open_groups(meshes: list[Mesh]) -> None:
    with _lock:
        for mesh in meshes:
            _seen.update(dict.fromkeys(mesh.shape_tuple))
            for axes, options in _enabled.items():
                if present := tuple(name for name in axes if mesh.shape.get(name, 1) > 1):
                    _found.add(axes)
                    _open(mesh, present, options)


def _open(mesh: Mesh, axes: Axes, options: Options) -> None:
    layout = group.layout_of(mesh, axes)
    takes_part = layout.card or jax.process_index() in layout.processes
    if group.is_open(layout) or not takes_part:
        return
    try:
        group.check_beside_open(layout, options)
    except ValueError as conflict:
        message = f"jax_overlap leaves the programs of a mesh as they are: {conflict}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    else:
        group.open_group(mesh, layout, options)


def _announce(source: Any, executable: Any, devices: Sequence[jax.Device]) -> None:
    """The first of a program's processes speaks for all."""
    speaks = jax.process_index() <= min(device.process_index for device in devices)
    if not (speaks and jax_lowering.has_frontend_attribute(source, hook.MARK)):
        return
    module = Module(jax_lowering.hlo_proto(executable))
    report = explain_module(module, hook.groups_in(module))
    calls: collections.Counter[str] = collections.Counter()
    for call in report:
        calls[f"{call.collective or 'local matmul'} on {call.engine}"] += call.repeats
    if report.totals and calls:
        listed = ", ".join(f"{count} {kind}" for kind, count in calls.items())
        left = sum(each.repeats for each in report.left)
        _say(
            f"{jax_lowering.name_of(source)} makes {calls.total()} of our calls ({listed}) with "
            f"{report.totals.bytes:,} bytes, and leaves {left} of these axes' collectives to XLA"
        )


def _say_what_was_missing(pid: int) -> None:
    missing = [describe_axes(axes) for axes in _enabled if axes not in _found]
    if missing and os.getpid() == pid:
        seen = ", ".join(f"{name!r} of size {size}" for name, size in _seen)
        _say(
            f"no program ran on a mesh with the axis {' or '.join(missing)} and more than one "
            "device along it, so nothing was rewritten for it. "
            + (f"The meshes had the axes {seen}." if seen else "No program had a mesh.")
        )


def _say(message: str) -> None:
    print(f"jax_overlap: {message}", file=sys.stderr, flush=True)
