"""A call that could replace a collective: whether it should, and its nodes in the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jax_overlap._base.compat import jax_lowering
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import choice, cost, registry
from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._engines.peer import GAIN
from jax_overlap._engines.problem import Problem
from jax_overlap._hlo.graph import Graph, Node
from jax_overlap._hlo.instruction import Shape, ffi_call, with_attributes
from jax_overlap._rewrite import fusions, report
from jax_overlap._rewrite.footprint import Footprint
from jax_overlap._rewrite.products import Matrix, Product, Unfit

REACH = 14
"""How many matmuls in a row a buffer may have to outlive, for two collectives to become one. It is
a little more than a transformer layer's forward and backward pass."""
_DOUBT = 0.05
"""The share of a call's time by which its estimate is often wrong."""
_XLAS_OWN = {"is_spmd_generated"}


@dataclasses.dataclass(frozen=True)
class Stakes:
    """What replacing some collectives changes in the step, apart from the call itself."""

    exposed_ns: float
    """Their cost if they stay."""
    footprint: Footprint
    unfused_ns: float = 0.0
    """The passes that XLA would have fused into its matmuls."""
    moved_results: int = 0
    """The results' elements that must be transposed."""


StakesOf = Callable[[Iterable[Node]], Stakes]


@dataclasses.dataclass(frozen=True)
class Call:
    group: GroupInfo
    problem: Problem
    chosen: choice.Choice
    operands: Sequence[Matrix]
    dots: Sequence[Node]
    gain_ns: float

    @classmethod
    def of(
        cls,
        group: GroupInfo,
        collective: str,
        xs: Sequence[Matrix],
        products: Sequence[Product],
        stakes: Stakes,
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
        inputs = ((p.dot, operand) for p in products for operand in p.dot.operands)
        if must_gain(group) and any(fusions.may_stay_narrow(*each, rates) for each in inputs):
            raise Unfit("XLA reads its weight as it is stored, and our call needs a wider copy")
        copied = xs if arithmetic.fp8 else [*xs, *ws]  # XLA transposes an FP8 weight too.
        copied_bytes = _moved(copied) * problem.x.bytes + stakes.moved_results * problem.out.bytes
        gain_ns = _gain_ns(group, problem, chosen, stakes, copied_bytes)
        added = fusions.unfused_bytes(products, rates) + _held_bytes(problem, xs[0].node)
        if must_gain(group) and not stakes.footprint.allows(added, products[0].dot.level):
            raise Unfit(f"a call of ours would add {added:,} bytes, over a tenth, to its memory")
        dots = [product.dot for product in products]
        return cls(group, problem, chosen, [*xs, *ws], dots, gain_ns)

    def emit(self, graph: Graph, collective: Node) -> list[Node]:
        """Returns the problem's results. Profiles show the call under its first matmul's name."""
        engine = registry.ON_PEERS[self.chosen.engine]
        custom = engine.describe(self.group, self.problem, dict(self.chosen.knobs))
        operands = [graph.cast(graph.add("partition-id", Shape("uint32", ())), "int32")]
        problem = self.problem
        dtypes = [problem.x.dtype] * len(problem.k) + [problem.w.dtype] * problem.parts
        for matrix, dtype in zip(self.operands, dtypes, strict=True):
            operands.append(graph.cast(graph.view(matrix.node, matrix.view), dtype))
        # Matrices, like the results of XLA's matmuls, so that a reader may overwrite a lone one.
        arrays = problem.results()
        shapes = [Shape(r.dtype.name, (r.size // r.shape[-1], r.shape[-1])) for r in arrays]
        shapes += [Shape(r.dtype.name, r.shape) for r in custom.scratch]
        notes = {k: v for node in (collective, *self.dots) for k, v in node.attributes.items()}
        notes = {name: notes[name] for name in sorted(notes.keys() - _XLAS_OWN)} | custom.notes
        named = next((dot for dot in self.dots if report.source_of(dot)), collective)
        call = graph.add(
            "custom-call",
            # JAX 0.11 cannot fuse a weight's slice into a call with a 1-tuple.
            Shape("tuple", (), tuple(shapes)) if len(shapes) > 1 else shapes[0],
            operands,
            constrain_layout=True,
            operand_shapes_with_layout=[operand.shape.to_proto() for operand in operands],
            **ffi_call(custom.target, jax_lowering.attributes_text(custom.attributes).encode()),
            **with_attributes(notes | {GAIN: str(round(self.gain_ns))}),
            **named.only("metadata"),
        )
        report.note_reason(call, self.chosen.reason)
        results = [call]
        if len(shapes) > 1:
            results = [
                graph.add("get-tuple-element", shape, [call], tuple_index=index)
                for index, shape in enumerate(shapes[: len(arrays)])
            ]
        # For the barrier, see PeerEngine.run.
        return [graph.add("opt-barrier", result.shape, [result]) for result in results]


def must_gain(group: GroupInfo) -> bool:
    """Where ranks share a GPU, XLA's collectives go through sockets and no estimate holds."""
    return not group.shared


def _gain_ns(
    group: GroupInfo, problem: Problem, chosen: choice.Choice, stakes: Stakes, copied_bytes: int
) -> float:
    """Raises `Unfit` with the first cost that outweighs what the call hides."""
    rates = cost.rates_of(group)
    ours = registry.ON_PEERS[chosen.engine].nanoseconds(problem, group)
    longer = ours - cost.matmul_ns(problem, group)
    exchange = cost.exchange_ns(problem, group)
    if chosen.measured:
        longer = min(longer, exchange - 1)
    copying = cost.kernel_ns(0, 2 * copied_bytes, rates) if copied_bytes else 0
    gain, hidden = stakes.exposed_ns, "XLA can hide it behind other matmuls"
    for price, reason in (
        (longer, hidden if longer < exchange else "its matmul is too small to hide it"),
        (stakes.unfused_ns, "its matmul would lose the work that XLA fuses into it"),
        (copying, "its matmul's arrays would have to be transposed"),
    ):
        gain -= price
        if gain <= 0 and must_gain(group):
            raise Unfit(f"{reason}, so a call of ours would cost {-gain / 1e3:.0f} us more")
    if gain < _DOUBT * ours and must_gain(group) and not chosen.measured:
        raise Unfit(f"a call of ours would gain only {gain / 1e3:.0f} us, which is within error")
    return gain


def _held_bytes(problem: Problem, x: Node) -> int:
    """XLA frees a shard before its matmul starts, and lets a reader overwrite that matmul's result.

    A gather of ours holds its shard to the end, and XLA overwrites no part of its tuple.
    """
    if not problem.kind.gathers:
        return 0
    spent = x.opcode != "parameter" and {user.opcode for _, user, _ in x.uses()} == {"all-gather"}
    result = problem.m * max(problem.n) * problem.out.bytes
    gathered = problem.exchanged_bytes
    return max(gathered // problem.ranks * spent, result - gathered * problem.drops_gathered)


def _moved(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.view.size for matrix in matrices if matrix.view.moves_data)
