"""Sets up the mirror rig for a run, and gives a dense shape's programs and their check."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._engines import choice, registry
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.peer import completed
from jax_overlap._measure import fp8, grouped_case, on_mirror, reference
from jax_overlap._measure.mirror import HOST, LINKS, PACED_ENGINE, Mirror, own_workspace, transfer
from jax_overlap._measure.on_mirror import UNTUNED, Key, OnMirror, seeds
from jax_overlap._measure.on_mirror import Variant as Variant
from jax_overlap._measure.results import Timing, TraceKey
from jax_overlap._measure.session import Case, Lowerings, Options, Programs
from jax_overlap._measure.shapes import ELEMENT_BYTES, Shape
from jax_overlap._measure.stopwatch import Stopwatch
from jax_overlap._measure.text import UsageError

_Parts = dict[str, Sequence[jax.Array]]
"""The operands of one call."""


@contextlib.contextmanager
def mirror_cases(
    plan: Mapping[Shape, Sequence[Variant]], links: Sequence[str], options: Options
) -> Iterator[list[Case]]:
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
            (grouped_case.GroupedCase if shape.experts else MirrorCase)(
                shape, variants, links, mirror, stopwatch, options.trace
            )
            for shape, variants in plan.items()
        ]
    finally:
        mirror.close()


def _refusal(shape: Shape, variant: Variant) -> str:
    if shape.experts:
        return grouped_case.refusal(shape, variant)
    return registry.ON_PEERS[PACED_ENGINE].call_refusal(variant.problem(shape))


def _workspace_needed(shape: Shape, variant: Variant) -> int:
    return int(registry.ON_PEERS[PACED_ENGINE].needs(variant.problem(shape)).workspace_bytes)


def _workspace_to_allocate(shape: Shape, variant: Variant) -> int:
    filled = 0 if shape.experts else reference.workspace_elements(shape, variant.hidden)
    return max(_workspace_needed(shape, variant), filled * ELEMENT_BYTES)


class MirrorCase(OnMirror):
    def lowerings(self) -> Lowerings:
        shape, calls = self.shape, self._calls
        scalar = jax.ShapeDtypeStruct((), jnp.int32)
        product = jax.ShapeDtypeStruct((shape.m, shape.n), shape.result_dtype)
        lowerings: dict[Hashable, Callable[[], jax.stages.Lowered]] = {}
        add = functools.partial(on_mirror.add_lowering, lowerings)

        layouts = [variant.backward for variant in self._variants]
        draws = {
            hidden: functools.partial(reference.draw, shape, layouts, hidden=hidden)
            for hidden in (False, True)
        }
        for variant in (v for v in self._variants if not self._refusal(v)):
            draw = draws[variant.hidden]
            drawn = jax.eval_shape(draw, scalar)
            _, whole_x, weights, peers, *_ = drawn
            dots = functools.partial(_fp8_dots, shape) if shape.fp8 else on_mirror.dots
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
                    options=UNTUNED,
                )
            add(("draw", variant.hidden), draw, scalar, options=UNTUNED)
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
            add(self._check_key(variant), check, results, product, whole_x, peers, options=UNTUNED)
            if self._traces(variant):
                traced = functools.partial(self._call, variant, trace=True)
                add(("trace", variant), traced, scalar, parts)
        return lowerings

    def _traffic(self, link: str, variant: Variant) -> dict[str, Any]:
        form = self._form(variant)
        return {
            "bytes_moved": form.bytes_moved(self.shape),
            "crosses_link": not (form.pushes and LINKS[link].on_host),
            "workspace_bytes": 0 if form.pushes else _workspace_needed(self.shape, variant),
        }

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
            engine.name == PACED_ENGINE, needs.one_hop, needs.pushes, variant.hidden, needs.lines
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
        xs, ws = reference.cut(self.shape, drawn.x, weights[transposed], transposed)
        return {"x": xs, "w": ws, "x_scale": drawn.scales[:1], "w_scale": drawn.scales[1:]}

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
        call = Launch(info, problem, parts, dict(variant.tuning), position=position, traced=trace)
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
        mirror, calls = self._mirror, self._calls
        if LINKS[link].ns_per_byte and not self._form(variant).fused:
            return f"only the fused kernel simulates the {link} link; use card or pcie"
        try:
            burst = programs["burst", variant]
        except Exception as error:
            return str(error)
        _, whole_x, weights, peers, *_ = drawn = _draw(programs, variant.hidden)
        parts = [self._cut(variant, drawn, weights)] * calls
        results, fault = self._try(link, peers, functools.partial(burst, mirror.position, parts))
        if fault:
            return fault
        if self.shape.fp8:
            product = programs["product"](whole_x, weights, drawn.whole_scales)
        else:
            product = programs["dot"]([whole_x] * calls, [weights[False]] * calls)[0]
        check = programs[self._check_key(variant)]
        found = jax.device_get([check(each, product, whole_x, peers) for each in results])
        return next(filter(None, map(reference.describe, found)), "")

    def _time(
        self, programs: Programs, passed: Sequence[Key], options: Options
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
        ours = {
            (link, variant): functools.partial(
                programs["burst", variant],
                mirror.position,
                operands[variant.backward, variant.hidden],
            )
            for link, variant in passed
        }
        timings = self._interleave(programs, dot, ours, options)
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
    return jax.block_until_ready(programs["draw", hidden](np.int32(next(seeds))))


def _fp8_dots(shape: Shape, xs: list[jax.Array], ws: list[jax.Array]) -> list[jax.Array]:
    return [fp8.dot(shape, x, w) for x, w in zip(xs, ws, strict=True)]
