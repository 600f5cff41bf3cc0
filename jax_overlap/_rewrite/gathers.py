"""All-gathers and the matmuls that read them.

Every gather of one array is a view of the same thing: all ranks' arrays, one after the other.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jax_overlap._base.limits import MOST_PARTS
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost
from jax_overlap._hlo.graph import Graph, Lineage, Node
from jax_overlap._hlo.instruction import NOTES, Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import activations, fusions, merged, placed
from jax_overlap._rewrite.calls import REACH, Call, Stakes, StakesOf
from jax_overlap._rewrite.products import (
    Matrix,
    Product,
    Unfit,
    can_give,
    first_fit,
    fitting,
    is_rounding,
)


@dataclasses.dataclass(frozen=True)
class _Reader:
    product: Product
    result: Node
    """The dot, the cast that rounds it to 16 bits, or the last step of its `scaling`."""
    dtype: str
    """In which the call returns the product."""
    whole: View
    """From all ranks' arrays to the matmul's `[M, K]`."""
    shard: View
    """From this rank's array to `[outer, rows, K]`, or to `[1, M, K / ranks]`."""

    @property
    def hidden(self) -> bool:
        return self.shard.shape[2] != self.whole.shape[1]

    @property
    def is_transposed(self) -> bool:
        return self.product.result.moves_data

    def finish(self, graph: Graph, y: Node) -> Node:
        """Makes `result` of the call's `y`."""
        old, new = self.product.dot, graph.view(y, self.product.result)
        while new.dtype != self.result.dtype and old is not self.result:
            (step,) = old.users
            if view := step.as_view():
                new = graph.view(new, view)
            else:
                operands = [new if v is old else graph.cast(v, new.dtype) for v in step.operands]
                kept = step.only(*NOTES)
                new = graph.add(step.opcode, Shape(new.dtype, new.dims), operands, **kept)
            old = step
        return graph.cast(new, self.result.dtype)


def rewrite(
    graph: Graph, gathers: Sequence[Node], group: GroupInfo, stakes_of: StakesOf
) -> dict[Node, str]:
    """Returns the gathers that are left, each with the reason."""
    left: dict[Node, str] = {}
    lineage = Lineage(graph, gathers)
    for alike in _of_one_value(gathers):
        known = graph.last_id
        try:
            with graph.attempt():
                spared_ns = merged.split_after(graph, alike, cost.rates_of(group))
                lineage.include(graph.added_since(known))
                _replace(graph, alike, group, lineage, stakes_of(alike))
            lineage.include(graph.added_since(known))
            placed.credit(graph.added_since(known), spared_ns)  # No decision counts on it.
        except Unfit as why:
            left |= dict.fromkeys(_share(graph, alike), str(why))
    return left


def as_merged(gathers: Sequence[Node]) -> dict[Node, None]:
    """Those that repeat an earlier one, for `Cover`. Even if they stay, only that one does."""
    return dict.fromkeys(gather for alike in _of_one_value(gathers) for gather in alike[1:])


def from_all_ranks(gather: Node, ranks: int) -> View | None:
    """From all ranks' arrays to the gather's result."""
    return gather.operands[0].origin()[1].with_ranks(ranks, *gather.dimensions)


def _of_one_value(gathers: Sequence[Node]) -> Iterator[list[Node]]:
    """Gathers that are read far apart stay apart, or the result would live that long."""
    by_source = collections.defaultdict(list)
    for gather in gathers:
        by_source[gather.operands[0].origin()[0], _carriers(gather)[0][0].dtype].append(gather)
    for same in by_source.values():
        last_read = {g: max((user.level for _, user, _ in g.uses()), default=0) for g in same}
        same.sort(key=last_read.__getitem__)
        start = 0
        while start < len(same):
            end = bisect.bisect(same, last_read[same[start]] + REACH, key=last_read.__getitem__)
            yield same[start:end]
            start = end


def _share(graph: Graph, gathers: Sequence[Node]) -> Iterable[Node]:
    """Makes one of those that are the same, which XLA does not always. Returns those that stay."""
    kept: dict[object, Node] = {}
    for gather in gathers:
        same = kept.setdefault((gather.operands[0].origin(), gather.shape), gather)
        if same is not gather:
            graph.replace({gather: same})
    return kept.values()


def _carriers(gather: Node) -> list[tuple[Node, View]]:
    """The gather itself or, if it is only ever cast to one narrower dtype, those casts."""
    uses = [(user, view) for _, user, view in gather.uses()]
    casts = {user.dtype if user.opcode == "convert" else "" for user, _ in uses}
    narrows = len(casts) == 1 and is_rounding(gather.dtype, *casts)
    return uses if narrows else [(gather, View.of(gather.dims))]


def _replace(
    graph: Graph, gathers: Sequence[Node], group: GroupInfo, lineage: Lineage, stakes: Stakes
) -> None:
    # An earlier replacement may have given them another operand.
    (source, *others) = {gather.operands[0].origin()[0] for gather in gathers}
    if others:
        raise Unfit("it gathers the result of another call, in an order of its own")
    carriers: dict[Node, View] = {}
    for gather in gathers:
        whole = fitting(from_all_ranks(gather, group.ranks))
        carriers |= {node: fitting(whole.then(view)) for node, view in _carriers(gather)}

    def is_later(node: Node) -> bool:
        return lineage.depends(node, gathers)

    def call_for(readers: Sequence[_Reader]) -> Call:
        by_result, fusion = {reader.result: reader for reader in readers}, None
        if len({r.product.n for r in readers}) == 1 and not any(r.is_transposed for r in readers):
            fusion = activations.find(list(by_result), readers[0].product.n, is_later)
        first = readers[0]
        products = [by_result[node].product for node in (fusion.products if fusion else by_result)]
        read_by = {user for carrier in carriers for _, user, _ in carrier.uses()}
        rates = cost.rates_of(group)
        own = dataclasses.replace(
            stakes,
            unfused_ns=sum(fusions.prologue_ns(p.dot, [p.w.node], rates) for p in products),
            finished_ns=sum(fusions.epilogue_ns(reader.result, rates) for reader in readers),
            moved_results=sum(r.product.result.size for r in readers if r.is_transposed),
        )
        return Call.of(
            group,
            "all_gather",
            [Matrix(source, first.shard)],
            products,
            own,
            fusion,
            hidden=first.hidden,
            result=first.dtype,
            drops_gathered=read_by == {product.dot for product in products},
        )

    readers, call = first_fit(_choices(list(_readers(carriers, group.ranks, is_later))), call_for)
    *ys, gathered = call.emit(graph, gathers[0])
    if call.fusion:
        outputs = zip(call.fusion.outputs, ys, strict=True)
        graph.replace({v: graph.view(y, View.of(v.dims)) for nodes, y in outputs for v in nodes})
    else:
        by_dot = {reader.product.dot: reader for reader in readers}
        pairs = zip((by_dot[dot] for dot in call.dots), ys, strict=True)
        graph.replace({reader.result: reader.finish(graph, y) for reader, y in pairs})
    whole = readers[0].whole
    in_rank_order = graph.view(gathered, whole.inverse((whole.size,)))
    live = {node: view for node, view in carriers.items() if node.users}
    graph.replace({node: graph.view(in_rank_order, view) for node, view in live.items()})
    graph.drop([in_rank_order, gathered])


def _readers(
    carriers: Mapping[Node, View], ranks: int, is_later: Callable[[Node], bool]
) -> Iterator[_Reader]:
    """The matmuls that could run inside the call. Raises `Unfit` if there is none."""
    why, found = Unfit("no matmul reads it"), False
    for carrier, whole in carriers.items():
        for operand, user, view in carrier.uses(whole):
            if user.opcode != "dot":
                continue
            try:
                reader = _reader(user, user.operands.index(operand), view, ranks)
                if is_later(reader.product.w.node):
                    raise Unfit("its matmul's other operand is computed from it")
            except Unfit as unfit:
                why = unfit
                continue
            found = True
            yield reader
    if not found:
        raise why


def _reader(dot: Node, side: int, operand: View, ranks: int) -> _Reader:
    product = Product.of(dot, side)
    whole = fitting(operand.then(product.x))
    shard = whole.without_ranks(ranks, whole.size // ranks)
    m, k = whole.shape
    if shard and shard.shape[1] % k == 0:
        shard = shard.reshape(shard.shape[0], shard.shape[1] // k, k)
    elif shard and shard.shape[0] == m:
        shard = shard.reshape(1, m, k // ranks)
    else:
        raise Unfit("it gathers an inner one of several dimensions that its matmul contracts")
    if steps := product.scaling():
        return _Reader(product, steps[-1], "float32", whole, shard)
    user, *others = dot.users
    rounds = not others and user.opcode == "convert" and is_rounding(dot.dtype, user.dtype)
    result = user if rounds and can_give(product.arithmetic.x, user.dtype) else dot
    return _Reader(product, result, result.dtype, whole, shard)


def _choices(readers: Sequence[_Reader]) -> list[list[_Reader]]:
    """The matmuls that one call can take, best first. The others read its gathered result."""
    ready = min(reader.product.dot.level for reader in readers)
    alike = collections.defaultdict(list)
    for reader in sorted(readers, key=lambda reader: -reader.product.n):
        product = reader.product
        # The call waits for all its weights, and holds all its results.
        if product.dot.level <= ready + 1:
            form = reader.whole, reader.dtype, product.arithmetic, product.w.view.moves_data
            alike[form].append(reader)
    calls = [same[:MOST_PARTS] for same in alike.values()]
    return sorted(calls, key=lambda c: (c[0].shard.moves_data, -sum(r.product.n for r in c)))
