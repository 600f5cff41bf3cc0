"""One shape on the mirror rig: its programs, their check and their timing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base.state import Knobs
from jax_overlap._engines import choice, registry
from jax_overlap._engines.collectives import COLLECTIVES
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.peer import completed
from jax_overlap._engines.problem import Problem
from jax_overlap._measure import fp8, reference
from jax_overlap._measure.mirror import HOST, LINKS, PACED_ENGINE, Mirror, own_workspace, transfer
from jax_overlap._measure.results import FORWARD, Row, Timing, TraceKey
from jax_overlap._measure.session import Lowerings, Options, Programs
from jax_overlap._measure.shapes import ELEMENT_BYTES, Shape, UsageError
from jax_overlap._measure.stopwatch import Burst, Stopwatch, calls_per_burst

_seeds = itertools.count()
_Parts = tuple[list[jax.Array], list[jax.Array], Sequence[jax.Array]]
"""The xs, the weights and the scales of one call."""
# For the programs that are never timed.
_UNTUNED = {"xla_gpu_autotune_level": 0, **fp8.ON_CUBLAS}


@dataclasses.dataclass(frozen=True)
class Variant:
    label: str = FORWARD
    backward: bool = False
    """The weight is transposed, and an all-gather keeps its gathered x."""
    tuning: Knobs = ()
    engine: str = PACED_ENGINE
    """With "auto", the engine that it chooses for the shape."""
    hidden: bool = False
    """The ranks split the hidden dimension, and not the rows."""

    def suits(self, shape: Shape) -> bool:
        return not self.hidden or COLLECTIVES[shape.collective].moves_rows

    def problem(self, shape: Shape) -> Problem:
        problem = shape.problem(self.backward, self.hidden)
        drops = problem.kind.gathers and not self.backward
        return dataclasses.replace(problem, drops_gathered=drops)


@contextlib.contextmanager
def mirror_cases(
    plan: Mapping[Shape, Sequence[Variant]], links: Sequence[str], options: Options
) -> Iterator[list[MirrorCase]]:
    """Sets up one mirror that is large enough for every shape of `plan` that the kernel takes."""
    plan = {shape: [v for v in variants if v.suits(shape)] for shape, variants in plan.items()}
    taken = [(s, v) for s, variants in plan.items() for v in variants if not _refusal(s, v)]
    try:
        mirror = Mirror(
            max((shape.ranks for shape, _ in taken), default=2),
            max((_workspace_to_allocate(*each) for each in taken), default=1024),
            options.timeout_s,
            options.paced_gb_s,
            HOST in links,
        )
    except RuntimeError as error:
        raise UsageError(f"cannot set up the mirror rig: {error}") from None
    try:
        stopwatch = Stopwatch([mirror.device])
        yield [
            MirrorCase(shape, variants, links, mirror, stopwatch, options.trace)
            for shape, variants in plan.items()
        ]
    finally:
        mirror.close()


def _refusal(shape: Shape, variant: Variant) -> str:
    return registry.ON_PEERS[PACED_ENGINE].call_refusal(variant.problem(shape))


def _workspace_needed(shape: Shape, variant: Variant) -> int:
    return int(registry.ON_PEERS[PACED_ENGINE].needs(variant.problem(shape)).workspace_bytes)


def _workspace_to_allocate(shape: Shape, variant: Variant) -> int:
    filled = reference.workspace_elements(shape, variant.hidden) * ELEMENT_BYTES
    return max(_workspace_needed(shape, variant), filled)


class MirrorCase:
    """A burst is one program of several calls, each with operands of its own, so that XLA can
    neither merge nor drop any, and no weight is read twice."""

    def __init__(
        self,
        shape: Shape,
        variants: Sequence[Variant],
        links: Sequence[str],
        mirror: Mirror,
        stopwatch: Stopwatch,
        trace: bool,
    ) -> None:
        self.shape = shape
        self.traces: dict[TraceKey, np.ndarray] = {}
        self._variants = variants
        self._links = links
        self._mirror = mirror
        self._stopwatch = stopwatch
        self._trace = trace
        self._calls = calls_per_burst(shape)

    def rows(self) -> list[Row]:
        return [self._row(link, variant) for link in self._links for variant in self._variants]

    def lowerings(self) -> Lowerings:
        shape, calls = self.shape, self._calls
        scalar = jax.ShapeDtypeStruct((), jnp.int32)
        product = jax.ShapeDtypeStruct((shape.m, shape.n), shape.result_dtype)
        lowerings: dict[Hashable, Callable[[], jax.stages.Lowered]] = {}

        def add(key: Hashable, function: Any, *args: Any, options: Any = None) -> None:
            lowerings[key] = lambda: jax.jit(function, compiler_options=options).lower(*args)

        layouts = [variant.backward for variant in self._variants]
        draws = {
            hidden: functools.partial(reference.draw, shape, layouts, hidden=hidden)
            for hidden in (False, True)
        }
        for variant in (v for v in self._variants if not self._refusal(v)):
            draw = draws[variant.hidden]
            drawn = jax.eval_shape(draw, scalar)
            _, whole_x, weights, peers, *_ = drawn
            dots = functools.partial(_fp8_dots, shape) if shape.fp8 else _dots
            add(
                "dot",
                dots,
                [whole_x] * calls,
                [weights[shape.fp8]] * calls,
                options=fp8.ON_CUBLAS if shape.fp8 else None,
            )
            if shape.fp8:
                add(
                    "product",
                    self._scaled_product,
                    whole_x,
                    weights,
                    drawn.whole_scales,
                    options=_UNTUNED,
                )
            add(("draw", variant.hidden), draw, scalar, options=_UNTUNED)
            if any(not LINKS[link].ns_per_byte for link in self._links):
                add(
                    "link",
                    transfer(shape.link_bytes, calls, shape.sent_bytes * (HOST in self._links)),
                    scalar,
                )
            parts = jax.eval_shape(functools.partial(self._cut, variant), drawn, weights)
            burst = functools.partial(self._burst, variant)
            add(("burst", variant), burst, scalar, [parts] * calls)
            results = variant.problem(shape).results()[: self._kept(variant)]
            check = functools.partial(self._check, self._form(variant))
            add(self._check_key(variant), check, results, product, whole_x, peers, options=_UNTUNED)
            if self._traces(variant):
                traced = functools.partial(self._call, variant, trace=True)
                add(("trace", variant), traced, scalar, parts)
        return lowerings

    def measure(self, programs: Programs, options: Options) -> list[Row]:
        refusals = {variant: self._refusal(variant) for variant in self._variants}
        mirror = self._mirror
        if opened := not all(refusals.values()):
            mirror.open(self.shape.ranks)
        errors = {
            (link, variant): refusals[variant] or self._verify(programs, link, variant)
            for link in self._links
            for variant in self._variants
        }
        passed = [key for key, error in errors.items() if not error]
        timings = self._time(programs, passed, options) if passed else {}
        if opened and (fault := mirror.fault()):
            raise RuntimeError(f"the kernel faulted while it was timed: {fault}")

        rows = []
        for (link, variant), error in errors.items():
            row = self._row(link, variant)
            if error:
                rows.append(row.failed(error))
                continue
            form = self._form(variant)
            memory = programs["burst", variant].memory_analysis()
            row = dataclasses.replace(
                row,
                bytes_moved=form.bytes_moved(self.shape),
                crosses_link=not (form.pushes and LINKS[link].on_host),
                output_bytes=memory.output_size_in_bytes // self._calls,
                scratch_bytes=memory.temp_size_in_bytes,
                workspace_bytes=0 if form.pushes else _workspace_needed(self.shape, variant),
                calls_per_burst=self._calls,
                load_s=options.load_s,
            )
            dot, alone, sequence = (timings[key] for key in _timing_keys(link))
            rows.append(row.timed(dot, alone, sequence, timings[link, variant]))
        return rows

    def _row(self, link: str, variant: Variant) -> Row:
        ns_per_byte = self._mirror.links[link].ns_per_byte
        return Row.of(
            self.shape,
            engine=variant.engine,
            link=link,
            variant=variant.label,
            card=self._mirror.card,
            rig="mirror",
            paced_gb_s=round(1 / ns_per_byte, 6) if ns_per_byte else None,
        )

    def _refusal(self, variant: Variant) -> str:
        if reason := _refusal(self.shape, variant):
            return reason
        try:
            chosen = self._choice(variant)
        except ValueError as error:
            return str(error)
        return "" if chosen.on_peers else f"auto leaves this call to XLA: {chosen.reason}"

    def _choice(self, variant: Variant) -> choice.Choice:
        info = self._mirror.info(self.shape.ranks)
        return choice.choose(variant.engine, variant.problem(self.shape), info)

    def _form(self, variant: Variant) -> reference.Form:
        engine = registry.ON_PEERS[self._choice(variant).engine]
        knobs = completed(dict(variant.tuning), self._mirror.info(self.shape.ranks).link)
        needs = engine.needs(variant.problem(self.shape), knobs)
        return reference.Form(
            engine.name == PACED_ENGINE, needs.one_hop, needs.pushes, variant.hidden
        )

    def _traces(self, variant: Variant) -> bool:
        return self._trace and self._form(variant).fused

    def _kept(self, variant: Variant) -> int:
        problem = self.shape.problem()
        return len(problem.n) + (variant.backward and problem.kind.gathers)

    def _cut(
        self, variant: Variant, drawn: reference.Operands, weights: Mapping[bool, jax.Array]
    ) -> _Parts:
        transposed = variant.problem(self.shape).transposed
        return *reference.cut(self.shape, drawn.x, weights[transposed], transposed), drawn.scales

    def _scaled_product(
        self, whole_x: jax.Array, weights: Mapping[bool, jax.Array], scales: Sequence[jax.Array]
    ) -> jax.Array:
        _, ws = reference.cut(self.shape, whole_x, weights[True], transposed=True)
        return fp8.product(self.shape, whole_x, ws, scales)

    def _check_key(self, variant: Variant) -> Hashable:
        return "check", self._form(variant), self._kept(variant)

    def _call(
        self, variant: Variant, position: jax.Array, parts: _Parts, trace: bool = False
    ) -> list[jax.Array]:
        info = self._mirror.info(self.shape.ranks)
        problem = variant.problem(self.shape)
        tuning, (xs, ws, scales) = dict(variant.tuning), parts
        call = Launch(
            info, problem, xs, ws, (), tuning, position=position, traced=trace, scales=scales
        )
        return registry.ON_PEERS[self._choice(variant).engine].launch(call)

    def _burst(
        self, variant: Variant, position: jax.Array, calls: list[_Parts]
    ) -> list[list[jax.Array]]:
        kept = self._kept(variant)
        return [self._call(variant, position, parts)[:kept] for parts in calls]

    def _check(
        self, form: reference.Form, results: list[jax.Array], *operands: jax.Array
    ) -> dict[str, reference.Mismatch]:
        elements = reference.workspace_elements(self.shape, form.hidden)
        staged = self.shape.dtype if self.shape.collective == "all_gather" else None
        workspace = own_workspace(results[0], elements, staged)
        return reference.check(self.shape, form, results, workspace, *operands)

    def _verify(self, programs: Programs, link: str, variant: Variant) -> str:
        """What is wrong with the program that will be timed, or nothing.

        The data is fresh, so no buffer that XLA reuses can hold the right answer by chance.
        """
        mirror, calls = self._mirror, self._calls
        if LINKS[link].ns_per_byte and not self._form(variant).fused:
            return f"only the fused kernel simulates the {link} link; use card or pcie"
        try:
            burst = programs["burst", variant]
        except Exception as error:
            return str(error)
        _, whole_x, weights, peers, *_ = drawn = _draw(programs, variant.hidden)
        mirror.use(link)
        mirror.fill(peers)
        try:
            results = burst(mirror.position, [self._cut(variant, drawn, weights)] * calls)
            jax.block_until_ready(results)
            fault = mirror.fault()
        except jax.errors.JaxRuntimeError as error:
            fault = mirror.fault() or str(error)
        if fault:
            mirror.open(self.shape.ranks)
            return fault
        if self.shape.fp8:
            product = programs["product"](whole_x, weights, drawn.whole_scales)
        else:
            product = programs["dot"]([whole_x] * calls, [weights[False]] * calls)[0]
        check = programs[self._check_key(variant)]
        found = jax.device_get([check(each, product, whole_x, peers) for each in results])
        return next(filter(None, map(reference.describe, found)), "")

    def _time(
        self, programs: Programs, passed: Sequence[tuple[str, Variant]], options: Options
    ) -> dict[Hashable, Timing]:
        mirror, calls = self._mirror, self._calls
        forms = {(variant.backward, variant.hidden): variant for _, variant in passed}
        drawn = {hidden: _draw(programs, hidden) for _, hidden in forms}
        hidden = min(drawn)
        weights = [_draw(programs, hidden).weights for _ in range(calls)]
        operands = {
            form: [self._cut(variant, drawn[variant.hidden], w) for w in weights]
            for form, variant in forms.items()
        }
        dot = functools.partial(
            programs["dot"], [drawn[hidden].whole_x] * calls, [w[self.shape.fp8] for w in weights]
        )

        def copy() -> Any:
            return programs["link"](mirror.position)

        bursts: dict[Hashable, Burst] = {"dot": Burst(calls, dot)}
        for link, variant in passed:
            use = functools.partial(mirror.use, link)
            parts = operands[variant.backward, variant.hidden]
            fused = functools.partial(programs["burst", variant], mirror.position, parts)
            bursts[link, variant] = Burst(calls, fused, use)
            if not LINKS[link].ns_per_byte:
                _, link_key, sequence_key = _timing_keys(link)
                bursts[link_key] = Burst(calls, copy, use, multiplies=False)
                bursts[sequence_key] = Burst(calls, lambda: (copy(), dot()), use)
        timings = self._stopwatch.interleave(bursts, *options.sampling)

        for link in self._links:
            if ns_per_byte := mirror.links[link].ns_per_byte:
                _, link_key, sequence_key = _timing_keys(link)
                link_us = self.shape.link_bytes * ns_per_byte / 1e3
                timings[link_key] = Timing((link_us,))
                timings[sequence_key] = dataclasses.replace(
                    timings["dot"],
                    samples_us=tuple(us + link_us for us in timings["dot"].samples_us),
                )
        for link, variant in passed:
            if self._traces(variant):
                self._record(programs, link, variant, operands[variant.backward, variant.hidden][0])
        return timings

    def _record(self, programs: Programs, link: str, variant: Variant, parts: _Parts) -> None:
        mirror = self._mirror
        mirror.use(link)
        for _ in range(2):  # The first run warms the program up.
            words = jax.device_get(programs["trace", variant](mirror.position, parts)[-1])
        events = np.ascontiguousarray(words).view(np.uint64)
        key = TraceKey(self.shape.name, variant.label, link, mirror.card)
        self.traces[key] = events[events[:, 0] != 0]


def _draw(programs: Programs, hidden: bool) -> reference.Operands:
    return jax.block_until_ready(programs["draw", hidden](np.int32(next(_seeds))))


def _timing_keys(link: str) -> tuple[Hashable, Hashable, Hashable]:
    """Those of the dot, the link alone and the two in sequence."""
    return "dot", (link, "link"), (link, "sequence")


def _dots(xs: list[jax.Array], ws: list[jax.Array]) -> list[jax.Array]:
    return [jnp.dot(x, w) for x, w in zip(xs, ws, strict=True)]


def _fp8_dots(shape: Shape, xs: list[jax.Array], ws: list[jax.Array]) -> list[jax.Array]:
    return [fp8.dot(shape, x, w) for x, w in zip(xs, ws, strict=True)]
