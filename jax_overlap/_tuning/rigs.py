"""Times each job's candidates side by side, on the benchmark's mirror rig or on real ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_overlap._base.state import GroupInfo, Winner
from jax_overlap._measure import together
from jax_overlap._measure.mirror import HOST, LINKS, PACED_ENGINE, refusals
from jax_overlap._measure.mirror_case import Variant, mirror_cases
from jax_overlap._measure.ranks_case import RanksCase, ranks_cases
from jax_overlap._measure.results import Row, TraceKey
from jax_overlap._measure.session import Case, Lowerings, Options, Programs
from jax_overlap._measure.shapes import Shape
from jax_overlap._measure.stopwatch import Burst
from jax_overlap._measure.text import UsageError
from jax_overlap._peers import machine
from jax_overlap._tuning.contest import Job, candidates

# No real group's link class starts with this, so none ever takes the mirror's winners.
MIRROR = "mirror:"


@dataclasses.dataclass
class Contest:
    """A benchmark case that keeps its rows, so that an interrupted run loses no finished shape."""

    job: Job
    card: str
    candidates: list[Winner] = dataclasses.field(default_factory=list)
    case: Case | None = None
    links: dict[str, str] = dataclasses.field(default_factory=dict)
    """From a row's name for each link to the cache's."""
    error: str = ""
    measured: list[Row] = dataclasses.field(default_factory=list)
    traces: dict[TraceKey, np.ndarray] = dataclasses.field(default_factory=dict)
    shape: Shape = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.shape = self.job.shape

    def enter(self, group: GroupInfo, with_xla: bool) -> None:
        try:
            self.candidates = candidates(self.job, group, with_xla)
        except ValueError as error:
            self.error = str(error)

    def rows(self) -> list[Row]:
        return self.case.rows() if self.case else []

    def lowerings(self) -> Lowerings:
        return self.case.lowerings() if self.case else {}

    def measure(self, programs: Programs, options: Options) -> list[Row]:
        try:
            rows = self.case.measure(programs, options) if self.case else []
        except Exception as error:
            self.error = str(error)
            raise
        self.measured = [row for row in rows if not _is_unsimulated(row)]
        return self.measured


def _is_unsimulated(row: Row) -> bool:
    return row.link in LINKS and bool(LINKS[row.link].ns_per_byte) and row.engine != PACED_ENGINE


@contextlib.contextmanager
def on_mirror(
    jobs: Sequence[Job], links: Sequence[str], options: Options
) -> Iterator[list[Contest]]:
    names = {link: MIRROR + link for link in links}
    contests = [Contest(job, jax.local_devices()[0].device_kind, links=names) for job in jobs]
    plan = {}
    for contest in contests:
        # The mirror makes its workspace as large as the jobs need.
        roomy = GroupInfo(
            (),
            (),
            contest.shape.ranks,
            1 << 62,
            refusals(HOST in links),
            "host" if HOST in links else "nvlink",
        )
        contest.enter(roomy, with_xla=False)
        plan[contest.shape] = [
            Variant(str(c), contest.job.transposed, c.knobs, c.engine) for c in contest.candidates
        ]
    with mirror_cases({s: v for s, v in plan.items() if v}, links, options) as cases:
        for contest, case in zip([c for c in contests if c.candidates], cases, strict=True):
            contest.case = case
        yield contests


@contextlib.contextmanager
def on_ranks(jobs: Sequence[Job], options: Options) -> Iterator[list[Contest]]:
    if len(kinds := sorted({device.device_kind for device in jax.devices()})) > 1:
        raise UsageError(f"these GPUs are of several kinds, {kinds}; tune each kind on its own")
    card = machine.visible_cards()[machine.ordinal(jax.local_devices()[0])].name
    cases = ranks_cases([job.shape for job in jobs], "xla", options)
    contests = [Contest(job, card) for job in jobs]
    try:
        for contest, case in zip(contests, cases, strict=True):
            if case.group is None:
                contest.error = (
                    f"ranks={case.shape.ranks} does not divide the {jax.device_count()} GPUs; "
                    "change it with --shapes, or leave the shape out with --only"
                )
                continue
            contest.enter(case.group._info, with_xla=True)
            if contest.candidates:
                contest.case = _Rivals(**vars(case), job=contest.job, rivals=contest.candidates)
                contest.links = {row.link: case.group._info.link for row in case.rows()}
        yield contests
    finally:
        for case in cases:
            if case.group is not None:
                case.group.close()


@dataclasses.dataclass(kw_only=True)
class _Rivals(RanksCase):
    """Each rival runs as it will once it is in the cache, and is checked against `xla`."""

    job: Job
    rivals: list[Winner]

    def rows(self) -> list[Row]:
        (row,) = super().rows()
        return [dataclasses.replace(row, engine=r.engine, variant=str(r)) for r in self.rivals]

    def lowerings(self) -> Lowerings:
        draw, (x, _, w, _) = self._drawing()
        return {"draw": draw} | {
            rival: self._burst_lowering(functools.partial(self._call, rival), x, w)
            for rival in self.rivals
        }

    def measure(self, programs: Programs, options: Options) -> list[Row]:
        xs, _, ws, _ = self._operands(programs)
        bursts = {
            rival: Burst(len(ws), functools.partial(programs[rival], xs, ws))
            for rival in self.rivals
        }
        rows = dict(zip(self.rivals, self.rows(), strict=True))
        expected: Any = jax.block_until_ready(bursts[Winner("xla")].enqueue())
        for rival in self.rivals:
            found: Any = jax.block_until_ready(bursts[rival].enqueue())
            together.check(self.group)
            if difference := self._difference(found, expected):
                rows[rival] = rows[rival].failed(difference)
                del bursts[rival]
        del found, expected

        timings = self.stopwatch.interleave(bursts, *options.sampling)
        together.check(self.group)
        for rival, timing in timings.items():
            rows[rival] = dataclasses.replace(
                rows[rival],
                measured_us=timing.us,
                samples_us={"measured": list(timing.samples_us)},
                host_late=["measured"] * timing.host_late,
            )
        return list(rows.values())

    def _call(self, rival: Winner, xs: dict[str, Any], ws: list[jax.Array]) -> list[jax.Array]:
        problem = self.job.problem
        if rival.engine == "xla" and not problem.transposed:
            return self._op("xla", xs, ws)
        group = dataclasses.replace(self.group._info, tuned=frozenset({(problem.shape, rival)}))
        if problem.transposed and not self.shape.fp8:
            # Any noise serves as a transposed weight, and a reshape costs no time.
            ws = [w.reshape(w.mT.shape) for w in ws]
        return self._bind(group, rival.engine, problem, xs, ws)
