"""The nodes that join several calls into one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines.arrays import Arrays, Dims
from jax_overlap._hlo.graph import EMPTY, Graph, Node
from jax_overlap._hlo.instruction import Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import ranks, report

_BETWEEN_HOSTS = "it is the part of a call of ours that crosses between hosts"
_AFTER_HOSTS = "it ends an all-reduce of ours that crosses between hosts"


class Nodes(Arrays[Node]):
    """In the place of `collective`, whose name, channel and way to add they take."""

    def __init__(self, graph: Graph, group: GroupInfo, collective: Node) -> None:
        super().__init__(group)
        self._graph, self._collective = graph, collective
        self._positions = np.array(ranks.groups_of(group))

    def dims(self, x: Node) -> Dims:
        return x.dims

    def dtype(self, x: Node) -> str:
        return x.dtype

    def reshape(self, x: Node, dims: Dims) -> Node:
        return self._graph.view(x, View.of(dims))

    def empty(self, dims: Dims, dtype: str) -> Node:
        return self._graph.add("custom-call", Shape(dtype, dims), custom_call_target=EMPTY)

    def slice(self, x: Node, starts: Sequence[Any], sizes: Dims) -> Node:
        operands, shape = [x, *self._scalars(starts)], Shape(x.dtype, sizes)
        return self._graph.add("dynamic-slice", shape, operands, dynamic_slice_sizes=sizes)

    def update(self, x: Node, part: Node, starts: Sequence[Any]) -> Node:
        return self._graph.add("dynamic-update-slice", x.shape, [x, part, *self._scalars(starts)])

    def total(self, terms: Sequence[Node], dtype: str) -> Node:
        graph = self._graph
        wide = [graph.cast(term, "float32") for term in terms]
        total = functools.reduce(lambda a, b: graph.add("add", a.shape, [a, b]), wide)
        return graph.cast(total, dtype)

    def together(self, xs: Sequence[Node]) -> list[Node]:
        graph, shape = self._graph, Shape("tuple", (), tuple(x.shape for x in xs))
        barrier = graph.add("opt-barrier", shape, [graph.add("tuple", shape, xs)])
        return [
            graph.add("get-tuple-element", x.shape, [barrier], tuple_index=index)
            for index, x in enumerate(xs)
        ]

    def by_host(self, values: Sequence[int]) -> Node:
        return ranks.own_entry(self._graph, self.group, np.repeat(values, self.group.host_ranks))

    def shift(self, x: Node, hosts: int) -> Node:
        pairs = self._positions[:, self.group.shifted(hosts)].reshape(-1, 2).tolist()
        listed = [{"source": source, "target": target} for source, target in pairs]
        return self._add("collective-permute", x.shape, x, source_target_pairs=listed)

    def sum_over_hosts(self, x: Node) -> Node:
        adds = self._collective.only("called_computation_ids")
        return self._add("all-reduce", x.shape, x, **adds, **self._among(self.group.counterparts))

    def gather_on_host(self, x: Node) -> Node:
        shape = Shape(x.dtype, (self.group.host_ranks * x.dims[0], *x.dims[1:]))
        node = self._add("all-gather", shape, x, dimensions=[0], **self._among(self.group.by_host))
        report.note_reason(node, _AFTER_HOSTS)
        return node

    def _scalars(self, starts: Sequence[Any]) -> list[Node]:
        return [v if isinstance(v, Node) else self._graph.integers(np.array(v)) for v in starts]

    def _among(self, groups: list[list[int]]) -> dict[str, Any]:
        positions = self._positions[:, groups].reshape(-1, len(groups[0])).tolist()
        listed = {"replica_groups": [{"replica_ids": each} for each in positions]}
        return {"collective_device_list": listed, "use_global_device_ids": True}

    def _add(self, opcode: str, shape: Shape, x: Node, **fields: Any) -> Node:
        kept = self._collective.only("metadata", "channel_id")
        node = self._graph.add(opcode, shape, [x], **kept, **fields)
        report.note_reason(node, _BETWEEN_HOSTS)
        return node
