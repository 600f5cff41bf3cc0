"""What a compiled program holds: our calls, and the collectives that stayed with XLA.

The pass leaves its reasons in each instruction's metadata, which later passes carry along.
"""

from __future__ import annotations

import dataclasses
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from jax_overlap._base.axes import describe_axes
from jax_overlap._base.state import GroupInfo
from jax_overlap._hlo.graph import Node
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import ranks
from jax_overlap._rewrite.transfers import Transfer

SELDOM = "jax_overlap_seldom"
"""The name of a scope whose loops usually make no turn."""
_PREFIX = b"jax_overlap: "


@dataclasses.dataclass(frozen=True)
class Left:
    """A collective that stays with XLA."""

    collective: str
    axes: tuple[str, ...]
    bytes: int
    """The least that each rank receives over these axes."""
    repeats: int
    source: str
    """The operation's name in JAX."""
    reason: str

    def __str__(self) -> str:
        axes = describe_axes(self.axes)
        size = f"{self.bytes:,} bytes" + f" x {self.repeats}" * (self.repeats != 1)
        source = f" in {self.source}" * bool(self.source)
        return f"{self.collective} over {axes}, {size}{source}: xla ({self.reason})"


def note_reason(node: Node, reason: str) -> None:
    node.proto.metadata.op_type = _PREFIX + reason.encode()


def reason_in(node: Node) -> str:
    text = node.proto.metadata.op_type
    return text.partition(_PREFIX)[2].partition(b";" + _PREFIX)[0].decode()


def source_of(node: Node) -> str:
    """The name in JAX of the operation that it came from."""
    return node.proto.metadata.op_name.decode(errors="replace")


def turns(node: Node) -> int:
    """How often it runs what it calls. A loop of unknown length counts once, unless `SELDOM`."""
    return node.trip_count or int(not source_of(node).endswith(f"{SELDOM}/while"))


def in_order(module: Module) -> list[tuple[Node, int]]:
    """Each node, and how often one run reaches it.

    A collective that is wrapped to run beside others is listed, and not its wrapper.
    """

    def visit(computation: int, repeats: int) -> Iterator[tuple[Node, int]]:
        for node in module.graph(computation).nodes:
            yield from [(node, repeats)] * (node.opcode != "async-start")
            for called in () if node.opcode == "async-done" else node.called:
                yield from visit(called, repeats * turns(node))

    return list(visit(module.entry, 1))


def left_over(module: Module, nodes: list[tuple[Node, int]], group: GroupInfo) -> Iterator[Left]:
    groups = ranks.groups_of(group)
    for node, repeats in nodes:
        transfer = Transfer.begun_by(node, module)
        if transfer and ranks.crosses(transfer.groups, groups):
            size = transfer.link_bytes(min(transfer.ranks, group.ranks))
            reason = reason_in(node) or "XLA made it out of others, after the pass"
            yield Left(transfer.name, group.axes, size, repeats, source_of(node), reason)


def attributes_in(text: str) -> dict[str, Any]:
    """A call's strings, flags and sizes, from MLIR's syntax."""
    if text.startswith('{"'):  # XLA has wrapped them in a config of its own.
        text = json.loads(text)["custom_call_backend_config"]["attributes"]
    found: dict[str, Any] = {}
    for name, word in re.findall(r'(\w+) = "([^"]*)"', text):
        found[name] = urllib.parse.unquote(word.replace("%", "%25").replace("\\", "%"))
    for name, flag in re.findall(r"(\w+) = (true|false)\b", text):
        found[name] = flag == "true"
    for name, number in re.findall(r"(\w+) = (\d+) : i64", text):
        found[name] = int(number)
    for name, listed, count in re.findall(r"(\w+) = dense<\[?([\d, ]+)\]?> : tensor<(\d+)", text):
        sizes = tuple(json.loads(f"[{listed}]"))
        found[name] = sizes * (int(count) // len(sizes))
    return found
