"""XLA's collectives in a compiled program, in whichever form they take there."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator

from jax_overlap._base.axes import Groups
from jax_overlap._engines import cost
from jax_overlap._engines.kinds import COLLECTIVES, REDUCE_SCATTER
from jax_overlap._hlo.graph import Node
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import ranks

STANDS_FOR = "jax_overlap_stands_for"
"""The attribute of what a rehearsal runs in a collective's place."""


@dataclasses.dataclass(frozen=True)
class Transfer:
    name: str
    """As in `all_gather`."""
    groups: Groups
    sent_bytes: int
    """Of its operands."""

    @classmethod
    def of(cls, node: Node) -> Transfer | None:
        """If `node` is a collective, or the start of one that has an opcode of its own."""
        opcode = node.opcode.removesuffix("-start")
        if opcode not in ranks.OPCODES:
            return None
        sent = [operand.shape.size_bytes for operand in node.operands]
        if opcode == "ragged-all-to-all":  # One buffer is usually padded for the worst routing.
            sent = [min(sent[:2])]
        return cls(opcode.replace("-", "_"), ranks.joined_by(node), sum(sent))

    @classmethod
    def begun_by(cls, node: Node, module: Module) -> Transfer | None:
        """Also if `node` wraps a collective, or stands for one."""
        if text := node.attributes.get(STANDS_FOR):
            return cls(**json.loads(text))
        return cls.of(core_of(node, module))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @property
    def ranks(self) -> int:
        return max(map(len, self.groups), default=1)

    def link_bytes(self, among: int) -> int:
        """The least that each of so many ranks receives."""
        if self.name in ("collective_permute", "collective_broadcast"):
            return self.sent_bytes
        kind = COLLECTIVES.get(self.name, REDUCE_SCATTER)  # An all-to-all receives as much.
        return kind.link_bytes(self.sent_bytes * (among if kind.gathers else 1), among)

    def hosts(self, rates: cost.Rates) -> int:
        """How many each group spans, as far as is known."""
        known = [[at for at in each if at < len(rates.hosts)] for each in self.groups]
        return max((len({rates.hosts[at] for at in each}) for each in known), default=0)

    def nanoseconds(self, rates: cost.Rates) -> float:
        if self.ranks == 1:
            return 0.0
        size = self.link_bytes(self.ranks)
        return cost.collective_ns(self.name, size, self.ranks, rates, self.hosts(rates))


def core_of(node: Node, module: Module) -> Node:
    """The collective that an `async-start` wraps, or else `node`."""
    if node.opcode != "async-start":
        return node
    return next((each for each in _within(node, module) if Transfer.of(each)), node)


def _within(node: Node, module: Module) -> Iterator[Node]:
    for inner in module.graph(node.called[0]).nodes:
        yield from _within(inner, module) if inner.opcode == "fusion" else [inner]
