"""Rehearses programs stock and rewritten, for the scripts beside this one."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

import jax_overlap
from jax_overlap._measure import operands
from jax_overlap._measure.session import STEP_ROUNDS
from jax_overlap._measure.stopwatch import Stopwatch
from jax_overlap._rewrite import echoes
from jax_overlap.bench import report

_PAUSE_S = 4e-3
_WORKSPACE_BYTES = 1 << 30


@dataclasses.dataclass
class Result:
    """Times are for one run of the program, in microseconds. Lists have one for each repeat."""

    name: str
    card: str
    calls: int
    memory_ratio: float
    stock_exposed_us: float
    ours_exposed_us: float
    explained_gain_us: float
    alone_us: list[float] = dataclasses.field(default_factory=list)
    ours_us: list[float] = dataclasses.field(default_factory=list)
    host_late: bool = False
    operands: int = 0
    flaws: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, name: str, stock: Any, ours: Any, card: str) -> Result:
        before, after = (jax_overlap.explain(program) for program in (stock, ours))
        assert before.totals and after.totals
        memory = [max(p.memory_analysis().temp_size_in_bytes, 1) for p in (stock, ours)]
        estimates = before.totals.exposed_us, after.totals.exposed_us, after.totals.gain_us
        return cls(name, card, len(after), memory[1] / memory[0], *estimates)

    def time(
        self, stock: Callable[[], object], ours: Callable[[], object], repeats: int, rounds: int
    ) -> None:
        clock = Stopwatch(jax.devices()[:1])
        bursts = {"stock": clock.repeating(stock), "ours": clock.repeating(ours)}
        for _ in range(repeats):
            timings = clock.interleave(bursts, rounds, _PAUSE_S)
            self.alone_us.append(timings["stock"].us)
            self.ours_us.append(timings["ours"].us + self.ours_exposed_us)
            self.host_late |= any(timing.host_late for timing in timings.values())

    def check(self, step: Callable[[], object]) -> None:
        count, flaws = operands.flaws(step)
        self.operands, self.flaws = self.operands + count, self.flaws + flaws

    def cells(self) -> list[str]:
        known = [self.name, str(self.calls), f"{self.memory_ratio:.2f}x"]
        known += [f"{self.stock_exposed_us:,.0f}", f"{self.explained_gain_us:,.0f}"]
        if not self.alone_us:
            return known + [f"{self.stock_exposed_us - self.ours_exposed_us:,.0f}"] + ["-"] * 5
        alone, ours = map(statistics.median, (self.alone_us, self.ours_us))
        stock = alone + self.stock_exposed_us
        ratios = [b / a for a, b in zip(self.alone_us, self.ours_us, strict=True)]
        return [
            *known,
            f"{stock - ours:,.0f}",
            f"{alone:,.0f}" + "*" * self.host_late,
            f"{ours / alone:.3f}x",
            f"{max(ratios) - min(ratios):.3f}",
            f"{ours / stock:.3f}x",
            f"{(self.explained_gain_us - stock + ours) / stock:+.1%}",
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--preview", action="store_true", help="only compile and estimate, with no GPU")
    add("--operands", action="store_true", help="also check every matmul's operands")
    add("--repeats", type=int, default=3, help="how often to time each pair (default: 3)")
    add("--rounds", type=int, default=STEP_ROUNDS, help="samples of a time (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results")


def devices(args: argparse.Namespace) -> list[jax.Device]:
    return (jax_overlap.preview_devices if args.preview else jax_overlap.rehearsal_devices)(8)


@contextlib.contextmanager
def lowering(mesh: Mesh, axis: str, rewrite: bool, sampled: bool = False) -> Iterator[None]:
    """What is lowered here runs later, in `running`."""
    group = running(mesh, axis, rewrite) if rewrite else contextlib.nullcontext()
    with group, echoes.sampling(sampled):
        yield


def running(mesh: Mesh, axis: str, rewrite: bool = False) -> jax_overlap.PeerGroup:
    options: dict[str, Any] = {"workspace_bytes": _WORKSPACE_BYTES, "timeout_s": 5}
    return jax_overlap.initialize(mesh, axis, rewrite=rewrite, **options)


def save(results: Sequence[Result], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps([dataclasses.asdict(each) for each in results], indent=1) + "\n")


def show(results: Sequence[Result]) -> None:
    header = ["", "calls", "memory", "XLA waits", "explain's gain", "gain", "alone"]
    header += ["over alone", "range", "over stock", "explain's error"]
    report.print_table(header, [result.cells() for result in results])
    for result in results:
        if result.operands:
            flaws = "; ".join(result.flaws) or "all finite and varied"
            print(f"{result.name}: {result.operands} operands sampled, {flaws}")
    if results[0].alone_us:
        print(f"Rehearsed on one {results[0].card}, in microseconds. Stock XLA's is an estimate.")
    else:
        print("Only compiled: the gain is the most that is possible, and all times are estimates.")
