"""All-gathers and the matmuls that read them.

Every gather of one array is a view of the same thing: all ranks' arrays, one after the other.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax_overlap._base.hlo import Field
from jax_overlap._base.limits import MOST_PARTS
from jax_overlap._base.state import GroupInfo
from jax_overlap._rewrite.calls import REACH, Call
from jax_overlap._rewrite.graph import Graph, Node, descendants
from jax_overlap._rewrite.products import Matrix, Product, Unfit, fitting
from jax_overlap._rewrite.views import View


@dataclasses.dataclass(frozen=True)
class _Reader:
    product: Product
    result: Node
    """The dot, or the cast that rounds it to its operands' dtype."""
    whole: View
    """From all ranks' arrays to the matmul's `[M, K]`."""
    shard: View
    """From this rank's array to `[outer, rows, K]`."""


def rewrite(graph: Graph, gathers: Sequence[Node], group: GroupInfo) -> dict[Node, str]:
    """Returns the gathers that are left, each with the reason."""
    left: dict[Node, str] = {}
    for alike in _of_one_value(gathers):
        try:
            _replace(graph, alike, group)
        except Unfit as why:
            left |= dict.fromkeys(alike, str(why))
    return left


def _of_one_value(gathers: Sequence[Node]) -> Iterator[list[Node]]:
    """Gathers that are read far apart stay apart, or the result would live that long."""
    by_source = collections.defaultdict(list)
    for gather in gathers:
        by_source[gather.operands[0].origin()[0], _carriers(gather)[0][0].dtype].append(gather)
    for same in by_source.values():
        last_read = {g: max((user.level for _, user, _ in g.uses()), default=0) for g in same}
        same.sort(key=last_read.__getitem__)
        while same:
            near = [g for g in same if last_read[g] - last_read[same[0]] <= REACH]
            same = same[len(near) :]
            yield near


def _carriers(gather: Node) -> list[tuple[Node, View]]:
    """The gather itself or, if it is only ever cast to one narrower dtype, those casts."""
    uses = [(user, view) for _, user, view in gather.uses()]
    kinds = {(user.opcode, user.dtype) for user, _ in uses}
    narrows = kinds in ({("convert", "bfloat16")}, {("convert", "float16")})
    return uses if narrows and gather.dtype == "float32" else [(gather, View.of(gather.dims))]


def _replace(graph: Graph, gathers: Sequence[Node], group: GroupInfo) -> None:
    # An earlier replacement may have given them another operand.
    (source, *others) = {gather.operands[0].origin()[0] for gather in gathers}
    if others:
        raise Unfit("it gathers the result of another call, in an order of its own")
    carriers: dict[Node, View] = {}
    for gather in gathers:
        (axis,) = gather.integers(Field.DIMENSIONS)
        whole = fitting(gather.operands[0].origin()[1].with_ranks(group.ranks, axis))
        carriers |= {node: fitting(whole.then(view)) for node, view in _carriers(gather)}

    readers = _best(list(_readers(carriers, group.ranks)))
    products = [reader.product for reader in readers]
    moved = sum(p.result.size for p in products if p.result.moves_data)
    call = Call.of(group, "all_gather", [Matrix(source, readers[0].shard)], products, moved)

    *ys, gathered = call.emit(graph, gathers[0])
    graph.replace(
        {r.result: graph.view(y, r.product.result) for r, y in zip(readers, ys, strict=True)}
    )
    whole = readers[0].whole
    in_rank_order = graph.view(gathered, whole.inverse((whole.size,)))
    live = {node: view for node, view in carriers.items() if node.users}
    graph.replace({node: graph.view(in_rank_order, view) for node, view in live.items()})
    graph.drop([in_rank_order, gathered])


def _readers(carriers: Mapping[Node, View], ranks: int) -> Iterator[_Reader]:
    """The matmuls that could run inside the call. Raises `Unfit` if there is none."""
    later = descendants(carriers)
    why, found = Unfit("no matmul reads it"), False
    for carrier, whole in carriers.items():
        for operand, user, view in carrier.uses(whole):
            if user.opcode != "dot":
                continue
            try:
                reader = _reader(user, user.operands.index(operand), view, ranks)
                if reader.product.w.node in later:
                    raise Unfit("its matmul's other operand is computed from it")
            except Unfit as unfit:
                why = unfit
                continue
            found = True
            yield reader
    if not found:
        raise why


def _reader(dot: Node, side: int, operand: View, ranks: int) -> _Reader:
    product, result = Product.of(dot, side), dot
    whole = fitting(operand.then(product.x))
    shard = whole.without_ranks(ranks, whole.size // ranks)
    k = whole.shape[1]
    if shard is None or shard.shape[1] % k:
        raise Unfit("it gathers a dimension that its matmul contracts")
    if dot.dtype != product.dtype:
        result = dot.users[0]
        if dot.users != [result] or (result.opcode, result.dtype) != ("convert", product.dtype):
            raise Unfit(f"its matmul returns {dot.dtype} from {product.dtype} operands")
    return _Reader(product, result, whole, shard.reshape(shard.shape[0], shard.shape[1] // k, k))


def _best(readers: Sequence[_Reader]) -> list[_Reader]:
    """The most work that one call can take. The other matmuls read its gathered result."""
    ready = min(reader.product.dot.level for reader in readers)
    alike = collections.defaultdict(list)
    for reader in sorted(readers, key=lambda reader: -reader.product.n):
        product = reader.product
        # The call waits for all its weights, and holds all its results.
        if product.dot.level <= ready + 1:
            alike[reader.whole, product.tf32, product.w.view.moves_data].append(reader)
    calls = [same[:MOST_PARTS] for same in alike.values()]
    return max(calls, key=lambda call: sum(reader.product.n for reader in call))
