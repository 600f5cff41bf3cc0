"""One shape on real ranks, through the public op, beside the `xla` engine."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_overlap._base import extension, varying
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines.problem import Problem
from jax_overlap._engines.xla import Exchange
from jax_overlap._measure import fp8, grouped_reference, reference, together
from jax_overlap._measure.results import FORWARD, Row, TraceKey
from jax_overlap._measure.session import Lowerings, Options, Programs
from jax_overlap._measure.shapes import Shape
from jax_overlap._measure.stopwatch import Burst, Stopwatch, calls_per_burst
from jax_overlap._measure.text import UsageError
from jax_overlap._op import primitive
from jax_overlap._op.op import collective_matmul
from jax_overlap._peers import machine
from jax_overlap._peers.group import initialize

LINK = "gpus"

_AXIS = "bench"
_WORKSPACE_SLACK = 1 << 20


def ranks_cases(shapes: Sequence[Shape], engine: str, options: Options) -> list[RanksCase]:
    """Sets up a group for each rank count that divides the GPUs. All GPUs work in every case."""
    if share_a_card():
        raise UsageError(
            "these processes share a GPU and take turns on it, so their times would mean "
            "nothing; run the benchmark in one process, which uses the mirror rig"
        )
    devices = jax.devices()
    stopwatch = Stopwatch(devices)
    largest = max(map(_workspace_bytes, shapes))
    cases = []
    for shape in shapes:
        mesh = group = None
        if len(devices) % shape.ranks == 0:
            mesh = Mesh(np.array(devices).reshape(-1, shape.ranks), ("replica", _AXIS))
            group = initialize(
                mesh,
                _AXIS,
                workspace_bytes=largest + _WORKSPACE_SLACK,
                timeout_s=options.timeout_s,
                on_fault="nan",  # The other shapes still run, and the report is written.
            )
        cases.append(RanksCase(shape, engine, mesh, group, stopwatch))
    return cases


def _workspace_bytes(shape: Shape) -> int:
    if shape.experts:  # A word for each 32 tokens and 512 columns follows a combine's sums.
        return shape.problem().exchanged_bytes * 17 // 16
    return 2 * reference.workspace_elements(shape)


def share_a_card() -> bool:
    """Whether any two of all processes' devices are one GPU. Every process calls it."""
    own = [extension.load().device_facts(machine.ordinal(d)) for d in jax.local_devices()]
    words = np.array([list(facts.uuid.encode()) for facts in own], np.uint8)
    cards = multihost_utils.process_allgather(words).reshape(-1, words.shape[1])
    return len(np.unique(cards, axis=0)) < len(cards)


def _dots(shape: Shape, x: jax.Array, ws: Sequence[jax.Array]) -> list[jax.Array]:
    ws = [w[0] for w in ws] if shape.experts else ws
    return [fp8.dot(shape, x, w) if shape.fp8 else jnp.dot(x, w) for w in ws]


def _in_turn(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`map`, where each call waits for the last. XLA would merge independent calls' collectives."""
    results: list[Any] = []
    for operands in zip(*columns, strict=True):
        if results:
            operands, results[-1] = lax.optimization_barrier((operands, results[-1]))
        results.append(function(*operands))
    return results


@dataclasses.dataclass
class RanksCase:
    """Every array holds one block per GPU along its first dimension."""

    shape: Shape
    engine: str
    mesh: Mesh | None
    group: Any
    stopwatch: Stopwatch
    traces: dict[TraceKey, np.ndarray] = dataclasses.field(default_factory=dict)

    def rows(self) -> list[Row]:
        card = jax.devices()[0].device_kind
        return [
            Row.of(self.shape, engine=self.engine, link=LINK, variant=FORWARD, card=card, rig=LINK)
        ]

    def lowerings(self) -> Lowerings:
        if self.mesh is None:
            return {}
        draw, (x, whole_x, w, payload) = self._drawing()
        return {
            "dot": self._burst_lowering(functools.partial(_dots, self.shape), whole_x, w),
            "link": self._burst_lowering(self._collective, payload),
            "sequence": self._burst_lowering(functools.partial(self._op, "xla"), x, w),
            "measured": self._burst_lowering(functools.partial(self._op, self.engine), x, w),
            "draw": draw,
        }

    def measure(self, programs: Programs, options: Options) -> list[Row]:
        (row,) = self.rows()
        if self.mesh is None:
            return [
                row.failed(
                    f"ranks={row.ranks} does not divide the {jax.device_count()} GPUs; change it "
                    "with --shapes, or pass --link to use the mirror rig"
                )
            ]
        calls = calls_per_burst(self.shape)
        xs, whole_xs, ws, payloads = self._operands(programs)
        operands = {
            "dot": (whole_xs, ws),
            "link": (payloads,),
            "sequence": (xs, ws),
            "measured": (xs, ws),
        }
        bursts = {
            name: Burst(calls, functools.partial(programs[name], *args), multiplies=name != "link")
            for name, args in operands.items()
        }

        got = jax.block_until_ready(programs["measured"](*operands["measured"]))
        together.check(self.group)
        expected = programs["sequence"](*operands["sequence"])
        if difference := self._difference(got, expected):
            return [row.failed(difference)]
        del got, expected

        timings = self.stopwatch.interleave(bursts, *options.sampling)
        together.check(self.group)
        memory = programs["measured"].memory_analysis()
        row = dataclasses.replace(
            row,
            bytes_moved=row.link_bytes,
            output_bytes=memory.output_size_in_bytes // calls,
            scratch_bytes=memory.temp_size_in_bytes,
            calls_per_burst=calls,
            load_s=options.load_s,
        )
        return [row.timed(**timings)]

    def _drawing(self) -> tuple[Callable[[], Any], Any]:
        """The lowering of `_draw` on every GPU, and the types of its results."""
        assert self.mesh is not None
        draw, seed = self._spread(self._draw, P()), jax.ShapeDtypeStruct((), jnp.int32)
        sharding = jax.NamedSharding(self.mesh, P(self.mesh.axis_names))
        return lambda: draw.lower(seed), jax.tree.map(
            lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding),
            jax.eval_shape(draw, seed),
        )

    def _burst_lowering(self, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        mapped = self._spread(functools.partial(_in_turn, function))
        return lambda: mapped.lower(*([arg] * calls_per_burst(self.shape) for arg in args))

    def _operands(self, programs: Programs) -> tuple[list[Any], ...]:
        """Each result of `_draw`, once for every call of a burst. Only the weights differ."""
        calls, ws = calls_per_burst(self.shape), []
        for seed in range(calls):
            x, whole_x, w, payload = jax.block_until_ready(programs["draw"](np.int32(seed)))
            ws.append(w)
        return [x] * calls, [whole_x] * calls, ws, [payload] * calls

    def _difference(self, got: Any, expected: Any) -> str:
        """How a burst's results differ from the xla engine's, or nothing."""
        wrong = sum(map(int, jax.tree.leaves(jax.tree.map(self._count_wrong, got, expected))))
        return f"{wrong} elements differ from the xla engine's" if wrong else ""

    @functools.cached_property
    def _count_wrong(self) -> Callable[[jax.Array, jax.Array], jax.Array]:
        # NCCL rounds after each of its additions.
        return jax.jit(lambda a, b: reference.compare(a, b, 2 * self.shape.ranks).by_column.sum())

    def _spread(self, function: Callable[..., Any], in_specs: P | None = None) -> Any:
        blocks = P(("replica", _AXIS))
        in_specs = blocks if in_specs is None else in_specs
        return jax.jit(jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=blocks))

    def _draw(self, seed: jax.Array) -> tuple[Any, ...]:
        """The other operands, the dot's whole x, the weights, and the collective's own operand."""
        shape = self.shape
        key = jax.random.fold_in(jax.random.key(seed), lax.axis_index(("replica", _AXIS)))
        if shape.experts:
            return self._draw_grouped(jax.random.randint(key, (), 0, 1 << 30))
        x_key, w_key, payload_key, scales_key = jax.random.split(key, 4)
        noise = functools.partial(reference.noise, dtype=shape.dtype)
        x = whole_x = noise(x_key, (shape.m, shape.k))
        w = reference.weight(shape, w_key)
        if shape.collective == "all_gather":
            x = payload = whole_x[: shape.m // shape.ranks]
        else:
            payload = noise(payload_key, (shape.m, shape.n), dtype=shape.result_dtype)
        xs, ws = reference.cut(shape, x, w.T if shape.fp8 else w, shape.fp8)
        scales = fp8.draw_scales(shape, scales_key, len(x)) if shape.fp8 else []
        return {"x": xs, "x_scale": scales[:1], "w_scale": scales[1:]}, whole_x, ws, payload

    def _draw_grouped(self, seed: jax.Array) -> tuple[Any, ...]:
        """Every rank has rank 0's routing, shifted to its own tokens."""
        problem, drawn = self.shape.problem(), grouped_reference.draw(self.shape, seed)
        own = drawn.named(self.shape, problem)
        axes = frozenset(("replica", _AXIS))
        own["rows"] = [(own["rows"][0] + lax.axis_index(_AXIS) * problem.tokens) % self.shape.m]
        own = jax.tree.map(lambda each: varying.cast(each, axes), own)
        if problem.kind.gathers:
            return own, drawn.tokens[own["rows"][0]], own.pop("w"), own["x"][0]
        return own, drawn.by_row, own.pop("w"), drawn.tokens

    def _collective(self, payload: jax.Array) -> jax.Array:
        exchange = Exchange(self.shape.problem().kind, (_AXIS,), self.shape.ranks, axis=0)
        return exchange.after(exchange.before(payload))

    def _op(self, engine: Any, others: dict[str, Any], ws: list[jax.Array]) -> list[jax.Array]:
        if self.shape.fp8 or self.shape.experts:
            return self._bind(self.group._info, engine, self.shape.problem(), others, ws)
        collective: Any = self.shape.collective
        (x,), w = others["x"], tuple(ws) if self.shape.parts else ws[0]
        ys = collective_matmul(x, w, axis_name=_AXIS, collective=collective, engine=engine)
        return jax.tree.leaves(ys)

    def _bind(
        self, group: GroupInfo, engine: str, problem: Problem, others: dict[str, Any], ws: Any
    ) -> list[jax.Array]:
        precision = fp8.precision(self.shape) if self.shape.fp8 else None
        spec = primitive.Spec(problem, group.axes, group, engine, precision=precision)
        xs = [x if problem.experts else x[None] for x in others["x"]]
        ys = primitive.bind(spec, others | {"x": xs, "w": ws})
        return [y.reshape(y.shape[-2:]) for y in ys[: len(problem.n)]]
