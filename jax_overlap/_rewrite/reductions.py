"""All-reduces and reduce-scatters, and the matmuls that they sum."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_overlap._base.axes import Groups
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import NOTES, Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import fusions, merged, placed, ranks
from jax_overlap._rewrite.calls import REACH, Call, Stakes, StakesOf
from jax_overlap._rewrite.products import (
    Arithmetic,
    Matrix,
    Product,
    Unfit,
    can_give,
    first_fit,
    fitting,
    is_rounding,
)
from jax_overlap._rewrite.sequels import Finder
from jax_overlap._rewrite.transfers import Transfer


@dataclasses.dataclass(frozen=True)
class Reduction:
    collective: Node
    result: Node
    """The collective, or the slice of it that each rank keeps."""
    whole: View
    """From the collective's operand to the array that is scattered."""
    axis: int | None
    """Along which that is scattered, or None in an all-reduce."""

    @classmethod
    def of(cls, collective: Node, groups: Groups) -> Reduction:
        view = View.of(collective.operands[0].dims)
        if collective.opcode == "reduce-scatter":
            return cls(collective, collective, view, *collective.dimensions)
        node, longer = _follow(collective)
        if [user.opcode for user in node.users] == ["dynamic-slice"]:
            axis = ranks.own_slice_axis(node.users[0], groups)
            if axis is not None:
                return cls(collective, node.users[0], longer, axis)
        return cls(collective, collective, view, None)

    @property
    def name(self) -> str:
        return "all_reduce" if self.axis is None else "reduce_scatter"


@dataclasses.dataclass(frozen=True)
class _Term:
    product: Product
    x: Matrix
    form: _Form


class _Form(NamedTuple):
    """What the terms of one call have in common."""

    to_sum: View
    """From the call's result, `[outer, rows, N]`, to the sum that the term is part of."""
    result_shape: tuple[int, int, int]
    hidden: bool
    arithmetic: Arithmetic


def sums_in(graph: Graph, collectives: Sequence[Node], group: GroupInfo) -> list[list[Reduction]]:
    """Those that are added to each other. XLA would later make one of each list."""
    groups, sums = ranks.groups_of(group), collections.defaultdict(list)
    merged.split_before(graph, collectives)
    seen: set[Node] = set()
    for collective in collectives:
        _slice_sooner(graph, collective, groups, seen)
    totals: dict[Node, Node] = {}
    for collective in collectives:
        reduction = Reduction.of(collective, groups)
        sums[_total(reduction.result, totals), reduction.name].append(reduction)
    return list(sums.values())


def as_merged(sums: Sequence[Sequence[Reduction]]) -> dict[Node, Transfer | None]:
    """What XLA would make of each collective, for `Cover`."""
    transfers: dict[Node, Transfer | None] = {}
    for added in sums:
        transfers |= dict.fromkeys(reduction.collective for reduction in added)
        last = max(added, key=lambda reduction: reduction.collective.level)
        own = Transfer.of(last.collective)
        transfers[last.collective] = own and dataclasses.replace(own, name=last.name)
    return transfers


def rewrite(
    sums: Sequence[Sequence[Reduction]], sequels: Finder, stakes_of: StakesOf
) -> dict[Node, str]:
    """Returns the reductions that are left, each with the reason. All of a sum go, or none."""
    left: dict[Node, str] = {}
    for added in sums:
        try:
            _replace(added, sequels, stakes_of)
        except Unfit as why:
            left |= {reduction.collective: str(why) for reduction in added}
    return left


def _slice_sooner(graph: Graph, collective: Node, groups: Groups, seen: set[Node]) -> None:
    """Makes a rank's own slice of a sum of all-reduces the sum of their slices."""
    if collective.opcode != "all-reduce":
        return
    top = collective
    while len(top.users) == 1 and top.users[0].opcode in ("add", "convert"):
        if (top := top.users[0]) in seen:
            return
        seen.add(top)
    if top is collective or [user.opcode for user in top.users] != ["dynamic-slice"]:
        return
    (sliced,) = top.users
    if ranks.own_slice_axis(sliced, groups) is None:
        return
    steps = [top]
    for node in steps:
        steps += filter(_is_inner_step, node.operands)
    if not all(v.shape.is_plain for node in steps for v in (node, *node.operands)):
        return
    shares: dict[Node, Node] = {}

    def share(node: Node) -> Node:
        shape = Shape(node.dtype, sliced.dims)
        return shares.get(node) or graph.add(
            "dynamic-slice", shape, [node, *sliced.operands[1:]], dynamic_slice_sizes=sliced.dims
        )

    for node in reversed(steps):
        operands = [share(operand) for operand in node.operands]
        kept = node.only(*NOTES)
        shares[node] = graph.add(node.opcode, Shape(node.dtype, sliced.dims), operands, **kept)
    graph.replace({sliced: shares[top]})


def _is_inner_step(node: Node) -> bool:
    return node.opcode in ("add", "convert") and len(node.users) == 1


def _follow(node: Node) -> tuple[Node, View]:
    """The last of the views through which alone `node` is read."""
    view = View.of(node.dims)
    while len(node.users) == 1 and (longer := view.then(node.users[0].as_view())):
        node, view = node.users[0], longer
    return node, view


def _total(node: Node, known: dict[Node, Node]) -> Node:
    """The largest sum that holds `node`, where nothing else reads a part of it."""
    parts = [node]
    while node not in known:
        users = _follow(node)[0].users
        if len(users) != 1 or users[0].opcode != "add":
            break
        parts.append(node := users[0])
    known |= dict.fromkeys(parts, known.get(node, node))
    return known[node]


def _addends(total: Node, view: View, casts: bool) -> Iterator[tuple[Node, View]]:
    """What `total` is the sum of, each with its view to where `view` takes `total`."""
    pending = [(total, view)]
    while pending:
        node, view = pending.pop()
        rounds = node.opcode == "convert" and is_rounding(node.operands[0].dtype, node.dtype)
        if node.opcode == "add" or (casts and rounds):
            inner: View | None = view
        else:
            inner = (own := node.as_view()) and own.then(view)
        if inner is None or (node is not total and len(node.users) != 1):
            yield node, view
        else:
            pending += ((operand, inner) for operand in reversed(node.operands))


def _replace(reductions: Sequence[Reduction], sequels: Finder, stakes_of: StakesOf) -> None:
    graph, group = sequels.graph, sequels.group
    first, total = reductions[0], _total(reductions[0].result, {})
    addends = list(_addends(total, View.of(total.dims), casts=False))
    ours = {reduction.result: reduction for reduction in reductions}
    rest = [(node, view) for node, view in addends if node not in ours]
    if len(addends) - len(rest) != len(ours):
        fitting(None)
    if any(_is_accumulator(node) for node, _ in rest) and _is_carried(total, graph):
        raise Unfit("a loop adds it up, so XLA reduces once, after the loop")

    addable = [t for node, view in addends if node in ours for t in _terms(ours[node], view, group)]
    stakes = stakes_of(reduction.collective for reduction in reductions)
    if len(reductions) == 1:
        foreseen = functools.partial(sequels.foreseen_gain_ns, first.result)
        stakes = dataclasses.replace(stakes, sequel_ns=foreseen)
    terms, call = first_fit(_choices(addable), lambda terms: _call(first, terms, group, stakes))
    to_sum = terms[0].form.to_sum
    (result,) = call.emit(graph, first.collective)
    if len(reductions) == 1:  # The other addends keep their order.
        ((_, onward),) = (addend for addend in addends if addend[0] in ours)
        own = onward.inverse(first.result.dims)
        graph.replace({first.result: graph.view(summed := graph.view(result, to_sum), own)})
        graph.drop([summed])
        # Now, since the next reduction's stakes depend on who applies the activation before it.
        for new in placed.Placed.among(result.operands, [group]):
            sequels.extend(new)
        return
    parts = [graph.view(node, view) for node, view in [(result, to_sum), *rest]]
    graph.replace({total: functools.reduce(lambda a, b: graph.add("add", a.shape, [a, b]), parts)})


def _choices(matmuls: Sequence[dict[_Form, _Term]]) -> list[list[_Term]]:
    """The forms that all can take, by how much they have to transpose."""
    common = [form for form in matmuls[0] if all(form in each for each in matmuls)]
    if not common:
        raise Unfit("it is added to a reduction of another form, and XLA makes one of the two")
    return sorted(([each[form] for each in matmuls] for form in common), key=_copies)


def _copies(terms: Sequence[_Term]) -> int:
    views = [terms[0].form.to_sum, *(term.x.view for term in terms)]
    return sum(view.size for view in views if view.moves_data)


def _call(reduction: Reduction, terms: Sequence[_Term], group: GroupInfo, stakes: Stakes) -> Call:
    levels, form = [term.product.dot.level for term in terms], terms[0].form
    if max(levels) - min(levels) > REACH:
        raise Unfit("it sums matmuls that are far apart, whose operands would all have to be kept")
    rates, dots = cost.rates_of(group), [term.product.dot for term in terms]
    unfused = sum(fusions.prologue_ns(dot, dot.operands, rates) for dot in dots)
    moved = form.to_sum.size * form.to_sum.moves_data
    completes = all(placed.follows_epilogue(term.x.node) for term in terms)
    return Call.of(
        group,
        reduction.name,
        [term.x for term in terms],
        [term.product for term in terms],
        dataclasses.replace(stakes, unfused_ns=unfused, moved_results=moved, completes=completes),
        hidden=form.hidden,
        result=reduction.collective.dtype,
    )


def _is_accumulator(node: Node) -> bool:
    from_caller = node.opcode == "get-tuple-element" and node.operands[0].opcode == "parameter"
    return from_caller and len(node.users) == 1


def _is_carried(node: Node, graph: Graph) -> bool:
    return node.users == graph.caller.operands and node.users[0].opcode == "tuple"


def _terms(reduction: Reduction, onward: View, group: GroupInfo) -> Iterator[dict[_Form, _Term]]:
    """For each matmul, the forms that it can take. `onward` leads from the reduction to the sum."""
    collective = reduction.collective
    (operand,) = collective.operands
    readers = _follow(collective)[0].users
    if reduction.axis is None and [user.opcode for user in readers] == ["dynamic-slice"]:
        raise Unfit("only a slice of it is read, which may not be the rank's own")
    shared = len(operand.users) > 1
    for node, view in [(operand, None)] if shared else _addends(operand, reduction.whole, True):
        if node.origin()[0].opcode != "dot":
            raise Unfit("what it sums is not only matmuls")
        if view is None or len(node.users) > 1:
            raise Unfit("something else reads its matmul's result too")
        if node.opcode != "dot":
            fitting(None)
        dtype = node.operands[0].dtype
        if not can_give(dtype, collective.dtype):
            raise Unfit(f"it sums {collective.dtype} products of {dtype} operands")
        options = [_term(Product.of(node, side), view, reduction, onward, group) for side in (0, 1)]
        if not any(options):
            fitting(None)
        yield {term.form: term for term in options if term}


def _term(
    product: Product, to_whole: View, reduction: Reduction, onward: View, group: GroupInfo
) -> _Term | None:
    """None unless the scattered dimension is among the rows, or the first of the columns."""
    (m, k), n = product.x.shape, product.n
    if (laid_out := product.result.then(to_whole)) is None:
        return None
    own: View | None = laid_out.inverse((1, m * n))
    if own and reduction.axis is not None:
        own = own.without_ranks(group.ranks, math.prod(reduction.result.dims[reduction.axis :]))
    if own is None or (to_sum := own.inverse(reduction.result.dims).then(onward)) is None:
        return None
    hidden = own.shape[1] % n != 0
    if hidden and own.shape[0] != m:
        return None
    shape = (1, m, own.shape[1]) if hidden else (own.shape[0], own.shape[1] // n, n)
    rows = product.x.reshape(shape[0], m // shape[0], k)
    x = Matrix.of(product.dot.operands[product.side], rows)
    return _Term(product, x, _Form(to_sum, shape, hidden, product.arithmetic))
