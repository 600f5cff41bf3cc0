"""The figures of `bench --model` as text."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence

from jax_overlap._measure.text import printable, say
from jax_overlap.bench.model.rows import OVERLAP, TRAIN, StepRow, caveats
from jax_overlap.bench.report import microseconds, print_table, ratio

_LONGEST_ERROR = 400
_HEADER = ["variant", "engines", "us", "+-", "speed-up", "difference", "scratch MiB"]


def print_report(rows: Sequence[StepRow]) -> None:
    for title, of_run in itertools.groupby(rows, lambda row: row.title):
        say(printable(title))
        say("Times are medians per block; +- is half the interquartile range.")
        for work, of_step in itertools.groupby(of_run, lambda row: row.work):
            say(f"\n{printable(work)}")
            print_table(_HEADER, map(_cells, of_step), labels=2)
    for row in rows:
        if row.error:
            reason = textwrap.shorten(row.error[: 100 * _LONGEST_ERROR], _LONGEST_ERROR)
            say(f"\nFAILED {printable(f'{row.step}, {row.variant}')}\n  {reason}")
    flagged = (r for r in rows if (r.step, r.variant) == (TRAIN, OVERLAP) and r.collectives)
    if any("collective-permute" not in row.collectives for row in flagged):
        say("\nXLA split no matmul under its overlap flags. That takes GPUs and JAX 0.11 or newer.")
    for caveat in caveats(rows):
        say(f"\n{printable(caveat)}")


def _cells(row: StepRow) -> list[str]:
    return [
        row.variant,
        ", ".join(row.engines) or "-",
        microseconds(row.block_us),
        "-" if row.spread is None or len(row.samples_us) < 2 else f"{row.spread / 2:.1%}",
        ratio(row.speedup),
        "-" if row.difference is None else f"{row.difference:.2%}",
        "-" if row.scratch_bytes is None else f"{row.scratch_bytes / 2**20:.0f}",
    ]
