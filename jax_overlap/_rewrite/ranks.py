"""Which devices a collective joins, and what an index is on each device.

A partition's id is its device's row-major position in the mesh.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_overlap._base.axes import Groups, groups_along, rows_along
from jax_overlap._base.state import GroupInfo
from jax_overlap._hlo.graph import COMPARISONS, Graph, Node
from jax_overlap._hlo.instruction import Shape
from jax_overlap._hlo.views import View

OPCODES = (
    *("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all"),
    *("collective-permute", "collective-broadcast"),
)
GROUP_FIELDS = ["channel_id", "use_global_device_ids", "replica_groups", "collective_device_list"]
GROUP_FIELDS += ["iota_collective_device_list", "mesh_axes_replica_group_list"]


def groups_of(group: GroupInfo) -> Groups:
    return groups_along(group.mesh_shape, group.axes)


def own_entry(graph: Graph, group: GroupInfo, by_rank: np.ndarray) -> Node:
    """An int32 scalar."""
    table = graph.integers(by_rank[np.argsort(np.ravel(groups_of(group))) % group.ranks])
    operands = [table, graph.add("partition-id", Shape("uint32", ()))]
    own = graph.add("dynamic-slice", Shape("int32", (1,)), operands, dynamic_slice_sizes=[1])
    return graph.view(own, View.of(()))


def joined_by(collective: Node) -> Groups:
    """Each group in rank order. XLA has three ways to write them, and pairs for a permute."""
    proto = collective.proto
    if (iota := proto.iota_collective_device_list).num_replica_groups:
        ids = _iota(iota.iota_reshape_dims, iota.iota_transpose_perm)
        return sorted(ids.reshape(iota.num_replica_groups, -1).tolist())
    if proto.HasField("mesh_axes_replica_group_list"):
        return _mesh_groups(proto.mesh_axes_replica_group_list)
    if pairs := proto.source_target_pairs:
        return [[pair.source, pair.target] for pair in pairs]
    listed = *proto.collective_device_list.replica_groups, *proto.replica_groups
    return sorted(list(group.replica_ids) for group in listed)


def crosses(joined: Groups, ours: Groups) -> bool:
    """Whether a collective over `joined` joins two ranks of one of our groups."""
    group_of = {partition: i for i, group in enumerate(ours) for partition in group}
    return any(len({group_of.get(p) for p in each}) < len(set(each)) for each in joined)


def joins_partitions(collective: Node) -> bool:
    """Otherwise its groups are of replicas."""
    proto = collective.proto
    return bool(proto.channel_id if proto.opcode == "all-to-all" else proto.use_global_device_ids)


def commute(others: Groups, ours: Groups) -> bool:
    """Whether they are the columns and the rows of grids, so that either gather may come first."""
    other_of = {partition: group for group in others for partition in group}
    if other_of.keys() != {partition for group in ours for partition in group}:
        return False
    grids = ([other_of[partition] for partition in group] for group in ours)
    return all(list(row) in ours for grid in grids for row in zip(*grid, strict=True))


def _iota(shape: Sequence[int], order: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(list(shape)).transpose(list(order) or None)


def _mesh_groups(groups: Any) -> Groups:
    mesh = groups.mesh
    sizes = [axis.size for axis in mesh.axes]
    ids = np.array(list(mesh.device_ids) or range(math.prod(sizes)))
    if (transform := mesh.iota_transform).reshape_dims:
        ids = _iota(transform.reshape_dims, transform.transpose_perm)
    # Each reference is to a run of the mesh's flat index: a whole axis, or a part of one.
    runs = []
    for reference in groups.axes:
        axis, part = reference.mesh_axis_index, reference.sub_axis_info
        before = math.prod(sizes[:axis]) * (part.pre_size or 1)
        runs.append((before, before * (part.size or sizes[axis])))
    runs = [(start, end) for start, end in runs if start != end]
    cuts = sorted({1, ids.size, *(cut for run in runs for cut in run)})
    shape = [end // start for start, end in itertools.pairwise(cuts)]
    return rows_along(ids.reshape(shape), [cuts.index(start) for start, _ in runs])


# Division and remainder differ between NumPy and XLA below zero, which `_evaluate` rules out.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "and": np.bitwise_and,
    "shift-left": np.left_shift,
    "shift-right-logical": np.right_shift,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clamp": lambda least, value, most: np.minimum(np.maximum(value, least), most),
    "select": np.where,
    "convert": np.asarray,
    "copy": np.asarray,
}
_LITERAL_FIELDS = {"int32": "s32s", "int64": "s64s", "uint32": "u32s", "uint64": "u64s"}
_LARGEST_TABLE = 1 << 16
_OTHERS = ("partition-id", "constant", "iota", "reshape", "broadcast", "dynamic-slice", "compare")
_UNKNOWN = np.zeros(0, np.int64)


def values_of(index: Node, devices: int) -> np.ndarray | None:
    """What an integer that is computed from constants and `partition-id` is on each device."""
    pending = [index]
    while pending:
        node = pending[-1]
        if node.on_devices is None and not _may_be_known(node):
            node.on_devices = _UNKNOWN
        if node.on_devices is not None:
            pending.pop()
            continue
        operands = [v.on_devices for v in node.operands if v.on_devices is not None]
        if len(operands) < len(node.operands):
            pending += node.operands
        elif any(operand is _UNKNOWN for operand in operands):
            node.on_devices = _UNKNOWN
        else:
            node.on_devices = _evaluate(node, operands, devices)
    if index.on_devices is None or index.on_devices is _UNKNOWN:
        return None
    return np.broadcast_to(index.on_devices[:, 0], devices)


def _may_be_known(node: Node) -> bool:
    listed = node.opcode in _ELEMENTWISE or node.opcode in _OTHERS
    small = 0 < math.prod(node.dims) <= _LARGEST_TABLE
    return listed and small and node.dtype in (*_LITERAL_FIELDS, "bool")


def _evaluate(node: Node, operands: Sequence[np.ndarray], devices: int) -> np.ndarray:
    """A value is a row of its elements for each device, or one row for all."""
    size = math.prod(node.dims)
    if node.opcode == "partition-id":
        value = np.arange(devices)[:, None]
    elif node.opcode == "constant" and node.dtype != "bool" and len(node.dims) <= 1:
        value = np.array([list(getattr(node.proto.literal, _LITERAL_FIELDS[node.dtype]))], np.int64)
    elif node.opcode == "iota" and len(node.dims) == 1:
        value = np.arange(size)[None]
    elif node.opcode == "reshape":
        value = operands[0]
    elif node.opcode == "broadcast" and not node.operands[0].dims:
        value = operands[0].repeat(size, 1)
    elif node.opcode == "dynamic-slice" and len(node.dims) == 1:
        table, start = operands
        start = np.minimum(start, table.shape[1] - size)
        value = np.take_along_axis(table, start + np.arange(size), 1)
    elif node.opcode == "compare":
        value = COMPARISONS[node.proto.comparison_direction](*operands)
    elif node.opcode in ("divide", "remainder") and not operands[1].all():
        return _UNKNOWN
    elif node.opcode in _ELEMENTWISE:
        value = _ELEMENTWISE[node.opcode](*operands)
    else:
        return _UNKNOWN
    value = np.asarray(value != 0 if node.dtype == "bool" else value, np.int64)
    # Within this range every integer type agrees.
    if value.shape[1] != size or ((value < 0) | (value >> 31 != 0)).any():
        return _UNKNOWN
    return value


def own_slice_axis(sliced: Node, groups: Groups) -> int | None:
    """The dimension along which a `dynamic-slice` takes each rank's own share, and all the rest."""
    whole, *starts = sliced.operands
    axes = [i for i, size in enumerate(sliced.dims) if size != whole.dims[i]]
    if len(axes) != 1 or sliced.dims[axes[0]] * len(groups[0]) != whole.dims[axes[0]]:
        return None
    size, last = sliced.dims[axes[0]], whole.dims[axes[0]] - sliced.dims[axes[0]]
    found = values_of(starts[axes[0]], sum(map(len, groups)))
    if found is None:
        return None
    own = np.minimum(found[np.array(groups)], last) == size * np.arange(len(groups[0]))
    return axes[0] if own.all() else None
