"""A call over several hosts, as calls within each host and XLA's transfers between them.

A gather or a reduce-scatter makes one call for each host's slab of the exchanged dimension. The
own host's slab needs no transfer, so it is multiplied while the others travel. A rank exchanges
only with its counterparts, so each byte reaches a host once.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from jax_overlap._engines.arrays import COLUMNS, SHARDS, Arrays, MakeCall, Operands, T, by_rows
from jax_overlap._engines.epilogue import Derivative
from jax_overlap._engines.kinds import REDUCE_SCATTER
from jax_overlap._engines.problem import Format, Problem


def on_host(problem: Problem, ranks: int) -> Problem:
    """Each call among the `ranks` of one host. It keeps the steps that need no other slab."""
    hosts, kind = problem.ranks // ranks, problem.kind
    own = dataclasses.replace(problem, ranks=ranks)
    if hosts <= 1:
        return problem
    if kind.grouped or kind.local:
        return dataclasses.replace(own, tokens=problem.tokens * hosts)
    if kind.gathers and not problem.hidden:
        return own
    own = dataclasses.replace(own, epilogue=())
    if kind.gathers:
        return dataclasses.replace(own, k=(problem.k[0] // hosts,), out=Format("float32"))
    if kind.scatters:
        return dataclasses.replace(own, n=(problem.n[0] // (hosts if problem.hidden else 1),))
    return dataclasses.replace(own, kind=REDUCE_SCATTER, outer=1, rows=-(-problem.m // ranks))


def run(
    arrays: Arrays[T], whole: Problem, own: Problem, operands: Operands[T], call: MakeCall[T]
) -> list[T]:
    """`own` is what `on_host` gave."""
    if whole == own or whole.kind.local:
        return call(own, operands)
    if not whole.kind.moves_rows:
        rule = _all_reduce
    elif whole.kind.scatters:
        rule = _reduce_scatter
    else:
        rule = _gather_hidden if whole.hidden else _gather
    return arrays.as_results(whole, rule(arrays, whole, own, operands, call))


def _slab(arrays: Arrays[T], shift: int, size: int) -> tuple[Any, int]:
    """That of the host so many after this one."""
    hosts = arrays.group.hosts
    return arrays.by_host([(host + shift) % hosts * size for host in range(hosts)]), size


def _arrived(arrays: Arrays[T], operands: Operands[T], shift: int) -> Operands[T]:
    """With the x of the counterpart so many hosts before this one."""
    moved = [name for name in ("x", "x_scale") if shift and name in operands]
    return {**operands, **{n: [arrays.shift(v, shift) for v in operands[n]] for n in moved}}


def _after(arrays: Arrays[T], operands: Operands[T], earlier: list[T]) -> Operands[T]:
    """Makes a call wait for the `earlier` arrays, which are replaced in their list.

    Left to itself, XLA's scheduler makes all the calls and then all the transfers.
    """
    if not earlier:
        return operands
    first, *others = operands["x"]
    first, *earlier[:] = arrays.together([first, *earlier])
    return {**operands, "x": [first, *others]}


def _gather(
    arrays: Arrays[T], whole: Problem, own: Problem, operands: Operands[T], call: MakeCall[T]
) -> list[T]:
    results = arrays.empty_results(whole)
    for shift in range(arrays.group.hosts):
        window = {SHARDS: _slab(arrays, -shift, own.ranks)}
        cut = _arrived(arrays, arrays.rows_of(whole, operands, window, [Derivative.operand]), shift)
        earlier = results[:1] if shift else []
        ys = call(own, _after(arrays, cut, earlier))
        results[: len(earlier)] = earlier
        results = [arrays.paste(*pair, window) for pair in zip(results, ys, strict=True)]
    return results


def _gather_hidden(
    arrays: Arrays[T], whole: Problem, own: Problem, operands: Operands[T], call: MakeCall[T]
) -> list[T]:
    """Each slab of K gives a term of the products."""
    gathered = arrays.empty_results(whole)[-1]
    sums: list[T] = []
    for shift in range(arrays.group.hosts):
        slab = _slab(arrays, -shift, own.k[0])
        ws = [arrays.cut(w, {int(whole.transposed): slab}) for w in operands["w"]]
        *ys, x = call(own, _after(arrays, {**_arrived(arrays, operands, shift), "w": ws}, sums))
        gathered = arrays.paste(gathered, x, {COLUMNS: slab})
        dtype = whole.out.dtype if shift == arrays.group.hosts - 1 else own.out.dtype
        sums = [arrays.total([y, *sums[i : i + 1]], dtype) for i, y in enumerate(ys)]
    return [*sums, gathered]


def _reduce_scatter(
    arrays: Arrays[T], whole: Problem, own: Problem, operands: Operands[T], call: MakeCall[T]
) -> list[T]:
    """Each slab's sum travels during the next call."""
    terms: list[T] = []
    latest: list[T] = []
    for shift in reversed(range(arrays.group.hosts)):
        if whole.hidden:
            cut = _columns_for(arrays, whole, operands, shift)
        else:
            cut = arrays.rows_of(whole, operands, {SHARDS: _slab(arrays, shift, own.ranks)})
        earlier = [*terms, *latest]
        cut = _after(arrays, cut, earlier)
        terms = [*earlier[:-1], *(arrays.shift(y, shift + 1) for y in earlier[-1:])]
        latest = call(own, cut)
    return [arrays.total([*terms, *latest], whole.out.dtype)]


def _columns_for(
    arrays: Arrays[T], whole: Problem, operands: Operands[T], shift: int
) -> Operands[T]:
    def cut(x: T, axis: int) -> T:
        size = arrays.dims(x)[axis] // arrays.group.hosts
        return arrays.cut(x, {axis: _slab(arrays, shift, size)})

    found = {"w": [cut(w, 0 if whole.transposed else 1) for w in operands["w"]]}
    if whole.w_scaling in ("row", "block"):
        found["w_scale"] = [cut(scale, 1) for scale in operands["w_scale"]]
    return {**operands, **found}


def _all_reduce(
    arrays: Arrays[T], whole: Problem, own: Problem, operands: Operands[T], call: MakeCall[T]
) -> list[T]:
    """Each rank sums its share of the rows over the hosts. Nothing reads the rows that pad them."""

    def padded(x: T, is_scale: bool) -> T:
        dims = arrays.dims(x)
        exact, full = ((dims[0], m) if is_scale else (1, m, dims[-1]) for m in (whole.m, own.m))
        if exact == full:
            return arrays.reshape(x, full)
        return arrays.paste(arrays.empty(full, arrays.dtype(x)), x, {1: (0, whole.m)})

    names = [name for name in by_rows(whole) if name in operands]
    xs = {name: [padded(v, name == "x_scale") for v in operands[name]] for name in names}
    (y,) = call(own, {**operands, **xs})
    share = arrays.sum_over_hosts(arrays.reshape(y, (own.rows, own.n[0])))
    return [arrays.cut(arrays.gather_on_host(share), {0: (0, whole.m)})]
