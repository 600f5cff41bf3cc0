"""What dense and grouped shapes share on the mirror rig: each program is checked, then timed."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base.state import Knobs
from jax_overlap._engines.kinds import ALL_GATHER, COLLECTIVES, ROWS_BY_TOKENS, TOKENS_BY_ROWS
from jax_overlap._engines.problem import Problem
from jax_overlap._measure import fp8
from jax_overlap._measure.mirror import LINKS, PACED_ENGINE, Mirror
from jax_overlap._measure.results import DW, FORWARD, Row, Timing, TraceKey
from jax_overlap._measure.session import Options, Programs
from jax_overlap._measure.shapes import Shape
from jax_overlap._measure.stopwatch import Burst, Stopwatch, calls_per_burst

UNTUNED = {"xla_gpu_autotune_level": 0, **fp8.ON_CUBLAS}
"""For the programs that are never timed."""
seeds = itertools.count()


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
        return not self.hidden or (not shape.experts and COLLECTIVES[shape.collective].moves_rows)

    def problem(self, shape: Shape) -> Problem:
        problem = shape.problem(self.backward, self.hidden)
        if self.label == DW:
            kind = TOKENS_BY_ROWS if problem.kind.gathers else ROWS_BY_TOKENS
            return dataclasses.replace(problem, kind=kind)
        drops = problem.kind == ALL_GATHER and not self.backward
        return dataclasses.replace(problem, drops_gathered=drops)


Key = tuple[str, Variant]
"""A link, and what runs over it."""


class OnMirror(abc.ABC):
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
            memory = programs["burst", variant].memory_analysis()
            row = dataclasses.replace(
                row,
                output_bytes=memory.output_size_in_bytes // self._calls,
                scratch_bytes=memory.temp_size_in_bytes,
                calls_per_burst=self._calls,
                load_s=options.load_s,
                **self._traffic(link, variant),
            )
            dot, alone, sequence = (timings[key] for key in _timing_keys(link))
            rows.append(row.timed(dot, alone, sequence, timings[link, variant]))
        return rows

    @abc.abstractmethod
    def _refusal(self, variant: Variant) -> str:
        """Why it cannot run, or nothing."""

    @abc.abstractmethod
    def _verify(self, programs: Programs, link: str, variant: Variant) -> str:
        """What is wrong with the program that will be timed, or nothing.

        The data is fresh, so no buffer that XLA reuses can hold the right answer by chance.
        """

    @abc.abstractmethod
    def _time(
        self, programs: Programs, passed: Sequence[Key], options: Options
    ) -> dict[Hashable, Timing]:
        """Draws operands for `_interleave`."""

    @abc.abstractmethod
    def _traffic(self, link: str, variant: Variant) -> dict[str, Any]:
        """A row's `bytes_moved`, `crosses_link` and `workspace_bytes`."""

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

    def _try(self, link: str, peers: jax.Array, burst: Callable[[], Any]) -> tuple[Any, str]:
        """Runs a burst against these peers' workspaces. Returns its results, and any fault."""
        mirror, results = self._mirror, None
        mirror.use(link)
        mirror.fill(peers)
        try:
            results = jax.block_until_ready(burst())
            fault = mirror.fault()
        except jax.errors.JaxRuntimeError as error:
            fault = mirror.fault() or str(error)
        if fault:
            mirror.open(self.shape.ranks)
        return results, fault

    def _interleave(
        self,
        programs: Programs,
        dot: Callable[[], Any],
        ours: Mapping[Key, Callable[[], Any]],
        options: Options,
    ) -> dict[Hashable, Timing]:
        """Times our bursts beside the dot, the link alone and the two in sequence."""
        mirror, calls = self._mirror, self._calls

        def copy() -> Any:
            return programs["link"](mirror.position)

        bursts: dict[Hashable, Burst] = {"dot": Burst(calls, dot)}
        for (link, variant), enqueue in ours.items():
            use = functools.partial(mirror.use, link)
            bursts[link, variant] = Burst(calls, enqueue, use)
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
        return timings


def _timing_keys(link: str) -> tuple[Hashable, Hashable, Hashable]:
    """Those of the dot, the link alone and the two in sequence."""
    return "dot", (link, "link"), (link, "sequence")


def add_lowering(
    lowerings: dict[Hashable, Callable[[], jax.stages.Lowered]],
    key: Hashable,
    function: Any,
    *args: Any,
    options: Any = None,
) -> None:
    lowerings[key] = lambda: jax.jit(function, compiler_options=options).lower(*args)


def dots(xs: list[jax.Array], ws: list[jax.Array]) -> list[jax.Array]:
    return [jnp.dot(x, w) for x, w in zip(xs, ws, strict=True)]
