"""Which devices of a mesh form a group, and the rank of each. The mesh alone decides."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
from jax.sharding import Mesh

from jax_overlap._base.axes import describe_axes, groups_along
from jax_overlap._base.state import MeshShape


@dataclasses.dataclass(frozen=True)
class Seat:
    """One device's place in a mesh."""

    position: int
    """The row-major index in the whole mesh."""
    rank: int
    device: int
    """JAX's id for the device."""
    process: int

    @property
    def label(self) -> str:
        return f"device {self.device} of process {self.process}"

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.label})"


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh_shape: MeshShape
    axes: tuple[str, ...]
    platform: str
    devices: tuple[int, ...]
    """By position, as `processes` is."""
    processes: tuple[int, ...]
    card: str = ""
    """In a preview."""
    hosts: int = 1
    """Into how many groups each one along `axes` is cut. `ranks` counts those of one part."""

    @classmethod
    def of(cls, mesh: Mesh, axis_name: str | tuple[str, ...], platform: str) -> Layout:
        axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        known = all(name in mesh.axis_names for name in axes)
        if not axes or not known or len(set(axes)) != len(axes):
            raise ValueError(
                f"axis_name={axis_name!r} must name one or more different axes of the mesh; "
                f"choose from {mesh.axis_names}"
            )
        # Axes of size 1 change no group, so every way to name the same groups gives one layout.
        axes = tuple(name for name in axes if mesh.shape[name] > 1) or axes
        devices = tuple(device.id for device in mesh.devices.flat)
        processes = tuple(device.process_index for device in mesh.devices.flat)
        return cls(mesh.shape_tuple, axes, platform, devices, processes)

    @property
    def ranks(self) -> int:
        return math.prod(size for name, size in self.mesh_shape if name in self.axes) // self.hosts

    def on_hosts(self, hosts: int) -> Layout:
        return dataclasses.replace(self, hosts=hosts)

    @property
    def name(self) -> str:
        return f"along {describe_axes(self.axes)} of mesh {dict(self.mesh_shape)}"

    @functools.cached_property
    def groups(self) -> tuple[tuple[Seat, ...], ...]:
        """Each in rank order, which is that of `lax.axis_index(axes)`."""
        rows = np.reshape(groups_along(self.mesh_shape, self.axes), (-1, self.ranks)).tolist()
        return tuple(
            tuple(Seat(p, rank, self.devices[p], self.processes[p]) for rank, p in enumerate(row))
            for row in rows
        )

    @functools.cached_property
    def seats(self) -> tuple[Seat, ...]:
        """By position."""
        return tuple(sorted((s for group in self.groups for s in group), key=lambda s: s.position))

    def seats_of(self, process: int) -> list[Seat]:
        return [seat for seat in self.seats if seat.process == process]

    def group_of(self, seat: Seat) -> tuple[Seat, ...]:
        return next(group for group in self.groups if group[seat.rank] == seat)

    def peer_processes(self, process: int) -> list[int]:
        """The other processes that share a group with `process`."""
        found = {peer.process for seat in self.seats_of(process) for peer in self.group_of(seat)}
        return sorted(found - {process})
