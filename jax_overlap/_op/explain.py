"""Reports which engine runs each collective matmul of a function, and why."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jax_overlap._base import state
from jax_overlap._base.axes import describe_axes
from jax_overlap._base.compat import jax_lowering, jax_tracing
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import cost, registry
from jax_overlap._engines.choice import Choice
from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._engines.peer import GAIN
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.scaling import is_fp8
from jax_overlap._hlo.graph import Node
from jax_overlap._hlo.module import Module
from jax_overlap._op import primitive
from jax_overlap._op.program import Program
from jax_overlap._rewrite import echoes, exposure, hook, report
from jax_overlap._rewrite.transfers import Transfer


@dataclasses.dataclass(frozen=True)
class Explanation:
    """One collective matmul. `m`, `n` and `k` give the whole matmul that each rank computes."""

    collective: str | None
    axes: tuple[str, ...]
    ranks: int
    m: int
    n: tuple[int, ...]
    """One entry for each result."""
    k: int
    dtype: str
    engine: str
    reason: str
    repeats: int = 1
    """In a compiled program: the turns of the loops around it, where XLA knows them."""
    hidden: bool = False
    """The ranks split K of a gather, or N of a reduce-scatter."""
    widens: bool = False
    """Narrower operands give partial products and results in float32."""
    experts: int = 0
    """In a grouped matmul: those on each rank. `m` then counts its rows, padding included."""
    tokens: int = 0
    """In a grouped matmul: those of all ranks, which it exchanges."""
    source: str = ""
    """In a compiled program: the name of its matmul in JAX, which a profile shows too."""
    gain_us: float = 0.0
    """In a compiled program: an estimate of what the step gains each time that it runs."""
    epilogue: tuple[str, ...] = ()
    """The steps after the matmul that the engine's own kernels apply."""
    guest: tuple[int, int, int] | None = None
    """In a rewritten program: m, n and k of a weight's gradient, which the call computes too."""

    @classmethod
    def of(cls, problem: Problem, axes: tuple[str, ...], chosen: Choice, note: str) -> Explanation:
        return cls(
            problem.kind.collective,
            axes,
            problem.ranks,
            problem.m,
            problem.n,
            sum(problem.k),
            problem.x.dtype,
            chosen.engine,
            with_note(note, chosen.reason),
            hidden=problem.hidden,
            widens=problem.widens,
            experts=problem.experts,
            tokens=problem.ranks * problem.tokens,
            epilogue=tuple(map(str, registry.ENGINES[chosen.engine].share_of(problem).epilogue)),
            guest=(guest.rows, guest.columns, guest.depth) if (guest := problem.guest) else None,
        )

    @property
    def flops(self) -> int:
        """Of that matmul. XLA's `cost_analysis` cannot see into our engines."""
        return 2 * self.m * sum(self.n) * self.k

    @property
    def bytes(self) -> int:
        """The least that each rank receives."""
        if not (kind := COLLECTIVES.get(self.collective or "")):
            return 0
        elements = (self.tokens if self.experts else self.m) * (
            self.k if kind.gathers else sum(self.n)
        )
        size = jax.numpy.dtype(self.dtype).itemsize
        if not kind.gathers:
            size = max(size, 4 if self.widens else 2 if is_fp8(self.dtype) else 1)
        return kind.link_bytes(elements * size, self.ranks)

    def __str__(self) -> str:
        form = ", hidden dimension" * self.hidden + f", {self.dtype}" + " to float32" * self.widens
        tokens = f" on {self.tokens} tokens" * bool(self.tokens)
        form += f", {self.experts} experts{tokens}," * bool(self.experts)
        steps = f" with {' and '.join(self.epilogue)}" * bool(self.epilogue)
        steps += ", beside m={} n={} k={}".format(*self.guest) if self.guest else ""
        moved = f", {self.bytes:,} bytes" + f" x {self.repeats}" * (self.repeats != 1)
        moved = f"{moved} in {self.source}" * bool(self.source)
        return (
            f"{self.collective or 'local matmul'} over {describe_axes(self.axes)} "
            f"(size {self.ranks}){form} m={self.m} n={'+'.join(map(str, self.n)) or 0} "
            f"k={self.k}{steps}{moved}: {self.engine} ({self.reason})"
        )


@dataclasses.dataclass(frozen=True)
class Totals:
    """Of one run of a compiled program. Bytes are the least that a rank receives."""

    bytes: int
    """In our calls."""
    left_bytes: int
    """In XLA's collectives, over any axis."""
    exposed_us: float
    """An estimate of what those add to the step."""
    gain_us: float
    """An estimate of what the step gains by our calls."""
    rehearsed: bool

    def __str__(self) -> str:
        return (
            f"In all, {self.bytes:,} bytes go through our calls, and the step gains an estimated "
            f"{self.gain_us:,.0f} us. XLA's collectives over all axes have {self.left_bytes:,} "
            f"bytes, and add an estimated {self.exposed_us:,.0f} us."
        ) + " This is a rehearsal: its results are not real." * self.rehearsed


class Report(tuple[Explanation, ...]):
    """The calls in program order. It prints one to a line."""

    left: tuple[report.Left, ...] = ()
    """In a program that was compiled with `rewrite`: the collectives that stay with XLA."""
    totals: Totals | None = None
    """In a program that was compiled for GPUs."""

    def __repr__(self) -> str:
        lines = [*map(str, (*self, *self.left))] or ["no collective matmuls"]
        return "\n".join(lines + [str(self.totals)] * bool(self.totals))


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)` and lists its collective matmuls. Nothing runs.

    Arguments may be `jax.ShapeDtypeStruct`s. A call in the body of a loop is listed once.
    `fn` may also be a compiled program, with no arguments. A function that would be rewritten is
    compiled first.
    """
    if isinstance(fn, jax.stages.Compiled):
        places = jax.tree.leaves(fn.output_shardings)[:1]
        if any(device.platform in ("cpu", "tpu") for s in places for device in s.device_set):
            return Report()
        module = Module(jax_lowering.hlo_proto(fn))
        return explain_module(module, hook.groups_in(module))
    meshes = [getattr(getattr(v, "sharding", None), "mesh", None) for v in _arrays(args, kwargs)]
    within = _on_first_of([*meshes, jax_tracing.concrete_mesh()], Program())
    traced = Report(_walk(jax.make_jaxpr(fn)(*args, **kwargs).jaxpr, within))
    concrete = len(_arrays(args, kwargs)) == len(jax.tree.leaves((args, kwargs)))
    if not concrete or not any(group.rewrite and group.link != "none" for group in state.live()):
        return traced
    jitted: Any = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    lowered = jitted.lower(*args, **kwargs)
    if not jax_lowering.has_frontend_attribute(lowered.compiler_ir(), hook.MARK):
        return traced
    # Otherwise it would wait for the other processes to compile it too.
    compiled = explain(lowered.compile({"xla_gpu_shard_autotuning": False}))
    found = Report([*compiled, *(call for call in traced if call.engine not in registry.ON_PEERS)])
    found.left, found.totals = compiled.left, compiled.totals
    return found


def explain_module(module: Module, groups: Sequence[GroupInfo]) -> Report:
    """Lists what is left over the axes of `groups`."""
    nodes = report.in_order(module)
    found = Report(filter(None, itertools.starmap(_explain_node, nodes)))
    found.left = tuple(left for group in groups for left in report.left_over(module, nodes, group))
    known = [group for group in (*groups, *state.live()) if group.link != "none"]
    rates, simulated = cost.rates_of(known[0]) if known else cost.H100, echoes.link_gb_s_in(module)
    transfers = ((Transfer.begun_by(node, module), repeats) for node, repeats in nodes)
    found.totals = Totals(
        sum(call.bytes * call.repeats for call in found),
        sum(each.link_bytes(each.ranks) * repeats for each, repeats in transfers if each),
        exposure.exposed_ns(module, rates._replace(link_bytes=simulated or rates.link_bytes)) / 1e3,
        sum(call.gain_us * call.repeats for call in found),
        simulated > 0,
    )
    return found


def _explain_node(node: Node, repeats: int) -> Explanation | None:
    engine = next((name for name, e in registry.ON_PEERS.items() if node.target in e.targets), None)
    if engine is None:
        return None
    call = report.attributes_in(node.config.decode())
    axes, reason = GroupInfo.axes_in(call["group"]), report.reason_in(node)
    chosen = Choice(engine, reason or "the program makes this call itself")
    found = Explanation.of(Problem.from_attributes(call), axes, chosen, "rewritten" * bool(reason))
    gain_us = int(node.attributes.get(GAIN, 0)) / 1e3
    return dataclasses.replace(
        found, repeats=repeats, source=report.source_of(node), gain_us=gain_us
    )


def _arrays(*trees: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(trees) if not isinstance(leaf, jax.core.Tracer)]


def _on_first_of(meshes: list[Any], otherwise: Program) -> Program:
    for mesh in meshes:
        if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty:
            return Program(tuple(device.id for device in mesh.devices.flat))
    return otherwise


_note = contextvars.ContextVar("note", default="")


@contextlib.contextmanager
def note(text: str) -> Iterator[None]:
    """Puts `text` before the reason of each call that is traced in this context."""
    token = _note.set(text)
    try:
        yield
    finally:
        _note.reset(token)


def current_note() -> str:
    return _note.get()


def with_note(text: str, reason: str) -> str:
    return f"{text}; {reason}" if text else reason


def mark(result: jax.Array, explanation: Explanation) -> jax.Array:
    """Records a call whose engine is settled. On `xla` it would look like any other matmul."""
    return _mark_p.bind(result, explanation=explanation)


# An identity. The record lives in the jaxpr because cached traces do not run our Python again.
_mark_p = Primitive("collective_matmul_on_xla")
_mark_p.def_impl(lambda y, explanation: y)
_mark_p.def_abstract_eval(lambda y, explanation: y)
mlir.register_lowering(_mark_p, lambda ctx, y, explanation: [y])
batching.defvectorized(_mark_p)
ad.primitive_jvps[_mark_p] = lambda ys, dys, explanation: (mark(ys[0], explanation), dys[0])
ad.primitive_transposes[_mark_p] = lambda dy, y, explanation: [dy]


def _walk(jaxpr: Jaxpr, within: Program) -> Iterator[Explanation]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is _mark_p:
            yield eqn.params["explanation"]
        elif eqn.primitive is primitive.collective_matmul_p:
            spec = eqn.params["spec"]
            yield Explanation.of(spec.problem, spec.axes, primitive.choose(spec, within), spec.note)
        for inner in jaxprs_in_params(eqn.params):
            yield from _walk(inner, _on_first_of([eqn.params.get("mesh")], within))
