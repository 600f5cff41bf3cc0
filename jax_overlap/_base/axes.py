"""Mesh axes: how messages name them, and which devices they join."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_overlap._base.state import MeshShape

Groups = list[list[int]]
"""Of row-major positions in a mesh. Each is in rank order, which is that of `lax.axis_index`."""


def describe_axes(axes: tuple[Any, ...]) -> str:
    """`axes` as a user writes `axis_name`."""
    return repr(axes[0] if len(axes) == 1 else axes)


def groups_along(mesh_shape: MeshShape, axes: Sequence[str]) -> Groups:
    names, sizes = zip(*mesh_shape, strict=True)
    return rows_along(np.arange(math.prod(sizes)).reshape(sizes), [names.index(a) for a in axes])


def rows_along(positions: np.ndarray, dimensions: Sequence[int]) -> Groups:
    moved = np.moveaxis(positions, dimensions, range(-len(dimensions), 0))
    return sorted(moved.reshape(-1, math.prod(positions.shape[d] for d in dimensions)).tolist())
