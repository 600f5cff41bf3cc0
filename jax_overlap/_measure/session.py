"""A run of the benchmark: compile everything, then measure shape by shape."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from jax_overlap._measure import compile_cache, text, together
from jax_overlap._measure.mirror import PACED_GB_S
from jax_overlap._measure.results import Row, TraceKey, write_rows, write_traces
from jax_overlap._measure.shapes import Shape

_PROGRESS_S = 10.0

STEP_ROUNDS = 45
"""A long step meets the card's power limit, and its time then varies by several percent."""


@dataclasses.dataclass(frozen=True)
class Options:
    rounds: int = 9
    pause_ms: float = 4.0
    timeout_s: float = 0.5
    jobs: int = min(os.cpu_count() or 1, 16)
    trace: bool = False
    json: Path | None = None
    traces: Path | None = None
    paced_gb_s: float = PACED_GB_S
    load_s: float = 0.0
    """If set, each program is timed while it runs for this long without a pause."""

    @property
    def sampling(self) -> tuple[int, float, float]:
        """As `Stopwatch.interleave` takes it."""
        return self.rounds, self.pause_ms / 1e3, self.load_s


Lowerings = Mapping[Hashable, Callable[[], jax.stages.Lowered]]


class Programs:
    """A shape's compiled programs. One that failed on any process raises when it is asked for."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, concurrent.futures.Future[jax.stages.Compiled]] = {}
        self._errors: dict[Hashable, BaseException | None] = {}

    def __getitem__(self, key: Hashable) -> Any:
        if error := self._errors[key]:
            raise error
        return self._futures[key].result()


def _compile(lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    return compile_cache.compile_once(lower())


class Case(Protocol):
    """One shape on one rig."""

    shape: Shape
    traces: dict[TraceKey, np.ndarray]

    def rows(self) -> list[Row]:
        """The rows that `measure` gives, without their figures."""

    def lowerings(self) -> Lowerings: ...

    def measure(self, programs: Programs, options: Options) -> list[Row]: ...


def progress() -> Callable[[str], None]:
    """A function that prints a line with the time since now, on process 0 alone."""
    started = time.monotonic()

    def say(message: str) -> None:
        if jax.process_index() == 0:
            text.say(f"[{time.monotonic() - started:3.0f} s] {text.printable(message)}", sys.stderr)

    return say


def compile_all(
    lowerings: Sequence[Lowerings], jobs: int, say: Callable[[str], None], first: Hashable = None
) -> list[Programs]:
    """Returns when all are done: XLA's autotuner must be off the GPU before timing starts.

    Those with the key `first` are done before the others begin. XLA remembers what it tuned for
    them, so a matmul that two programs share gets the same kernel in both.
    """
    total, done = sum(map(len, lowerings)), 0
    say(f"compiling {total} programs, {jobs} at a time")
    programs = [Programs() for _ in lowerings]
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        try:
            for leading in True, False:
                pending = set()
                for compiled, each in zip(programs, lowerings, strict=True):
                    for key in (key for key in each if (key == first) == leading):
                        compiled._futures[key] = pool.submit(_compile, each[key])
                        pending.add(compiled._futures[key])
                done += len(pending)
                while pending := concurrent.futures.wait(pending, _PROGRESS_S).not_done:
                    say(f"compiled {done - len(pending)}/{total}")
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
            raise
    every = [(each, key) for each in programs for key in each._futures]
    errors = together.shared([each._futures[key].exception() for each, key in every])
    for (compiled, key), error in zip(every, errors, strict=True):
        compiled._errors[key] = error
    return programs


def run(cases: Sequence[Case], options: Options) -> tuple[list[Row], dict[TraceKey, np.ndarray]]:
    """A shape that fails gives rows that say why, and the run goes on."""
    say, leads = progress(), jax.process_index() == 0
    programs = compile_all([case.lowerings() for case in cases], options.jobs, say)

    rows: list[Row] = []
    traces: dict[TraceKey, np.ndarray] = {}
    for index, (case, compiled) in enumerate(zip(cases, programs, strict=True), start=1):
        say(f"{index}/{len(cases)} {case.shape.name}")
        rows += _measured(case, compiled, options)
        traces |= case.traces
        try:
            if leads and options.json:
                write_rows(options.json, rows)
            if leads and options.traces and case.traces:
                write_traces(options.traces, traces)
        except OSError as error:
            raise text.UsageError(f"cannot save the run ({error}); name another file") from None
    say("done")
    return rows, traces


def _measured(case: Case, programs: Programs, options: Options) -> Iterator[Row]:
    try:
        yield from case.measure(programs, options)
    except Exception as error:
        yield from (row if row.error else row.failed(error) for row in case.rows())
