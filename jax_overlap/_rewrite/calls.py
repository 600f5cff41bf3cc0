"""A call that could replace a collective: whether it should, and its nodes in the graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice, cost, registry
from jax_overlap._engines.arrays import Operands
from jax_overlap._engines.division import Division
from jax_overlap._engines.epilogue import Derivative
from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._engines.problem import Problem
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import Shape
from jax_overlap._hlo.views import View
from jax_overlap._rewrite import fusions, placed, report
from jax_overlap._rewrite.activations import Fusion
from jax_overlap._rewrite.arrays import Nodes
from jax_overlap._rewrite.footprint import Footprint
from jax_overlap._rewrite.products import Matrix, Product, Unfit

REACH = 14
"""How many matmuls in a row a buffer may have to outlive, for two collectives to become one. It is
a little more than a transformer layer's forward and backward pass."""
DOUBT = 0.05
"""The share of a call's time by which its estimate is often wrong."""
_SPARED_SHARE = 0.5
"""Of an activation's own kernel, what the step gains where an epilogue does its work."""
_XLAS_OWN = {"is_spmd_generated"}


@dataclasses.dataclass(frozen=True)
class Stakes:
    """What replacing some collectives changes in the step, apart from the call itself."""

    exposed_ns: float
    """Their cost if they stay."""
    footprint: Footprint
    guests_ns: Callable[[Division, int], float]
    """What calls from some level on would gain by guests, once they are placed."""
    sequel_ns: Callable[[Problem, int], float] = lambda *_: 0.0
    """The same for a lone call's sequel."""
    unfused_ns: float = 0.0
    """The passes that XLA would have fused into its matmuls."""
    moved_results: int = 0
    """The results' elements that must be transposed."""
    finished_ns: float = 0.0
    """The passes that XLA would have fused after its matmuls. Our own epilogue may spare them."""
    completes: bool = False
    """It reads what our epilogue wrote. An MLP is taken whole, unless that clearly loses."""


StakesOf = Callable[[Iterable[Node]], Stakes]


@dataclasses.dataclass(frozen=True)
class Call:
    group: GroupInfo
    problem: Problem
    chosen: choice.Choice
    operands: Sequence[Matrix]
    dots: Sequence[Node]
    gain_ns: float
    fusion: Fusion | None
    """What its epilogue does."""

    @classmethod
    def of(
        cls,
        group: GroupInfo,
        collective: str,
        xs: Sequence[Matrix],
        products: Sequence[Product],
        stakes: Stakes,
        fusion: Fusion | None = None,
        **form: Any,
    ) -> Call:
        """Raises `Unfit`. `form` has the keywords of `Problem.of`."""
        arithmetic = products[0].arithmetic

        def weights(transposed: bool) -> list[Matrix]:
            return [Matrix(p.w.node, p.w.stored(transposed)) for p in products]

        transposed = arithmetic.fp8 or _moved(weights(True)) < _moved(weights(False))
        ws = weights(transposed)
        problem = Problem.of(
            COLLECTIVES[collective],
            group.ranks,
            {
                "x": [jax.ShapeDtypeStruct(x.view.shape, arithmetic.x) for x in xs],
                "w": [jax.ShapeDtypeStruct(w.view.shape, arithmetic.w) for w in ws],
            },
            transposed=transposed,
            tf32=arithmetic.tf32,
            promotes=arithmetic.promotes,
            **form,
        )
        chosen = choice.choose("auto", problem, group)
        if not chosen.on_peers:
            chosen.warn_if_mendable()
            raise Unfit(chosen.reason)
        rates = cost.rates_of(group)
        if fusion and (fused := _with_epilogue(problem, fusion, group, chosen)):
            # XLA makes no pass where cuBLASLt applies the activation.
            spared = 0 if stakes.finished_ns else _spared_ns(fusion, rates)
            stakes = dataclasses.replace(
                stakes, exposed_ns=stakes.exposed_ns + spared, finished_ns=0
            )
            problem = fused
        else:
            fusion = None
        inputs = ((p.dot, operand) for p in products for operand in p.dot.operands)
        if must_gain(group) and any(fusions.may_stay_narrow(*each, rates) for each in inputs):
            raise Unfit("XLA reads its weight as it is stored, and our call needs a wider copy")
        copied = xs if arithmetic.fp8 else [*xs, *ws]  # XLA transposes an FP8 weight too.
        copied_bytes = _moved(copied) * problem.x.bytes + stakes.moved_results * problem.out.bytes
        level = max(product.dot.level for product in products)
        gain_ns = _gain_ns(group, problem, chosen, stakes, copied_bytes, level)
        added = fusions.unfused_bytes(products, rates) + _held_bytes(problem, xs[0].node)
        added += registry.ON_PEERS[chosen.engine].divide(problem, group).held_bytes
        if must_gain(group) and not stakes.footprint.allows(added, products[0].dot.level):
            raise Unfit(f"a call of ours would add {added:,} bytes, over a tenth, to its memory")
        dots = [product.dot for product in products]
        return cls(group, problem, chosen, [*xs, *ws], dots, gain_ns, fusion)

    def emit(self, graph: Graph, collective: Node) -> list[Node]:
        """Returns the problem's results. Profiles show the call under its first matmul's name."""
        problem = self.problem
        dtypes = [problem.x.dtype] * len(problem.k) + [problem.w.dtype] * problem.parts
        pairs = zip(self.operands, dtypes, strict=True)
        flat = [graph.cast(graph.view(matrix.node, matrix.view), dtype) for matrix, dtype in pairs]
        for step in problem.epilogue:
            for node in self.fusion.arrays.get(step.operand, ()) if self.fusion else ():
                size = math.prod(node.dims)
                shape = (problem.m, size // problem.m) if isinstance(step, Derivative) else (size,)
                flat.append(graph.view(node, View.of(shape)))
        engine, known = registry.ON_PEERS[self.chosen.engine], graph.last_id
        notes = {k: v for node in (collective, *self.dots) for k, v in node.attributes.items()}
        notes = {name: notes[name] for name in sorted(notes.keys() - _XLAS_OWN)}
        named = next((dot for dot in self.dots if report.source_of(dot)), collective)

        def add(own: Problem, operands: Operands[Node]) -> list[Node]:
            position = graph.cast(graph.add("partition-id", Shape("uint32", ())), "int32")
            # Matrices, as XLA's matmuls return, so that a reader may overwrite a lone one.
            shapes = [
                Shape(r.dtype.name, (r.size // r.shape[-1], r.shape[-1])) for r in own.results()
            ]
            custom = engine.describe(self.group, own, dict(self.chosen.knobs))
            arrays = [position, *own.flat(operands)]
            call, results = placed.add(graph, custom, arrays, shapes, notes, 0, named)
            report.note_reason(call, self.chosen.reason)
            return [placed.shielded(graph, result) for result in results]

        nodes = Nodes(graph, self.group, collective)
        results = engine.divide(problem, self.group).run(nodes, problem.named(flat), add)
        placed.credit(graph.added_since(known), self.gain_ns)
        return results


def _with_epilogue(
    problem: Problem, fusion: Fusion, group: GroupInfo, chosen: choice.Choice
) -> Problem | None:
    """None unless the engine has these steps. A gate widens the tiles, which may cost too much."""
    engine, fused = (
        registry.ON_PEERS[chosen.engine],
        dataclasses.replace(problem, epilogue=fusion.steps),
    )
    if engine.divide(fused, group).whole != fused:
        return None
    longer = engine.total_ns(fused, group) - engine.total_ns(problem, group)
    gains = longer <= _spared_ns(fusion, cost.rates_of(group))
    return fused if gains or not must_gain(group) else None


def _spared_ns(fusion: Fusion, rates: cost.Rates) -> float:
    return _SPARED_SHARE * cost.kernel_ns(0, fusion.pass_bytes, rates)


def must_gain(group: GroupInfo) -> bool:
    """Where ranks share a GPU, XLA's collectives go through sockets and no estimate holds."""
    return not group.shared


def _gain_ns(
    group: GroupInfo,
    problem: Problem,
    chosen: choice.Choice,
    stakes: Stakes,
    copied_bytes: int,
    level: int,
) -> float:
    """Raises `Unfit` with the first cost that outweighs what the call hides.

    Later gains count in the decision and not in the result, since their rules add them.
    """
    rates, engine = cost.rates_of(group), registry.ON_PEERS[chosen.engine]
    ours = engine.total_ns(problem, group)
    longer = ours - cost.matmul_ns(problem, group)
    exchange = cost.exchange_ns(problem, group)
    if chosen.measured:
        longer = min(longer, exchange - 1)
    copying = cost.copy_ns(copied_bytes, rates)
    later, division = 0.0, engine.divide(problem, group)
    if engine is registry.FUSED:
        sequel = stakes.sequel_ns(problem, level) if division.is_one_call else 0
        later = max(stakes.guests_ns(division, level), sequel)
    gain, hidden = stakes.exposed_ns + later, "XLA can hide it behind other matmuls"
    allowed = -DOUBT * ours * stakes.completes
    for price, reason in (
        (longer, hidden if longer < exchange else "its matmul is too small to hide it"),
        (
            stakes.unfused_ns + stakes.finished_ns,
            "its matmul would lose the work that XLA fuses into it",
        ),
        (copying, "its matmul's arrays would have to be transposed"),
    ):
        gain -= price
        if gain <= allowed and must_gain(group):
            raise Unfit(f"{reason}, so a call of ours would cost {-gain / 1e3:.0f} us more")
    if gain < DOUBT * ours and must_gain(group) and not (chosen.measured or stakes.completes):
        raise Unfit(f"a call of ours would gain only {gain / 1e3:.0f} us, which is within error")
    return gain - later


def _held_bytes(problem: Problem, x: Node) -> int:
    """XLA frees a shard before its matmul starts, and lets a reader overwrite that matmul's result.

    A gather of ours holds its shard to the end, and XLA overwrites no part of its tuple. That
    matters only where a kernel of XLA's applies the activation.
    """
    if not problem.kind.gathers:
        return 0
    spent = x.opcode != "parameter" and {user.opcode for _, user, _ in x.uses()} == {"all-gather"}
    result = problem.m * max(problem.n) * problem.out.bytes * (not problem.epilogue)
    gathered = problem.exchanged_bytes
    return max(gathered // problem.ranks * spent, result - gathered * problem.drops_gathered)


def _moved(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.view.size for matrix in matrices if matrix.view.moves_data)
