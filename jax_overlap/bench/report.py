"""The benchmark's figures as text."""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.cells import cell_len

from jax_overlap._measure.results import BACKWARD, FORWARD, Row
from jax_overlap._measure.text import printable, say

_LONGEST_ERROR = 400
_WIDEST_COLUMN = 200
_LINKS = {
    "card": "the peers are device memory, which shows the cost of fusing",
    "pcie": "the peers are pinned host memory",
    "paced": "a simulated link of 370 GB/s and 2 us; link and sequence are computed",
    "gpus": "link is XLA's collective alone, sequence is the xla engine",
}


def rig_title(rig: str, card: str) -> str:
    if rig == "mirror":
        return f"Mirror rig on one {card}: no skew between ranks, and no link is NVLink"
    return f"Real ranks, one {card} each"


def print_report(rows: Sequence[Row]) -> None:
    """A table per link, the means by class, then whatever went wrong."""
    timed = [row for row in rows if not row.error]
    for rig, card in dict.fromkeys((row.rig, row.card) for row in rows):
        say(printable(rig_title(rig, card)))
    if timed:
        say("Times are medians in us per call; +- is half the interquartile range.")
    for group in grouped(timed, lambda row: f"{row.link} {row.engine}").values():
        link = group[0].link
        say(f"\n{printable(link)}: {_LINKS.get(link, 'a link that this release does not know')}")
        print_table(
            ["shape", "dot", "link", "sequence", group[0].engine, "+-", "/dot", "/floor", "hidden"],
            (_cells(row) for row in group),
        )
    if means := list(_means(timed)):
        say("\nGeometric means")
        print_table(["engine, link, class", "shapes", "/dot", "/floor", "worst /floor"], means)
    if ratios := list(_backward_ratios(timed)):
        say("\nBackward form over forward form")
        print_table(["shape", *dict.fromkeys(row.link for row in timed)], ratios)
    print_problems(rows)


def print_problems(rows: Sequence[Row]) -> None:
    if any(row.host_late for row in rows):
        say("\n! The host was not ahead of the device, so the time holds gaps:")
        late = grouped((row for row in rows if row.host_late), lambda row: ", ".join(row.host_late))
        for which, group in late.items():
            say(f"  {which}: {_places(group)}")
    if any(not row.crosses_link for row in rows):
        say("\n- A one-hop all-reduce lands in the mirror's own inbox: it does not cross pcie.")
    failed = grouped((row for row in rows if row.error), lambda row: row.error or "")
    for error, group in failed.items():
        reason = textwrap.shorten(error[: 100 * _LONGEST_ERROR], _LONGEST_ERROR)
        say(f"\nFAILED {_places(group)}\n  {reason}")


def print_table(header: Sequence[str], lines: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are aligned left. No cell is cut short."""
    table = [list(map(printable, line)) for line in (header, *lines)]
    columns = itertools.zip_longest(*table, fillvalue="")
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in columns]
    for line in table:
        cells = []
        for index, (cell, width) in enumerate(zip(line, widths, strict=False)):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if index < labels else gap + cell)
        say("  ".join(cells))


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def label(row: Row) -> str:
    return row.name if row.variant == FORWARD else f"{row.name} {row.variant}"


def microseconds(us: float | None) -> str:
    return "-" if us is None else f"{us:.{1 if us < 1000 else 0}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def half_spread(row: Row) -> str:
    spread = row.spread.get("measured")
    return ("-" if spread is None else f"{spread / 2:.1%}") + "!" * bool(row.host_late)


def _cells(row: Row) -> list[str]:
    times = (row.dot_us, row.link_us, row.sequence_us, row.measured_us)
    return [
        label(row),
        *map(microseconds, times),
        half_spread(row),
        ratio(row.over_dot),
        ratio(row.over_floor),
        "-" if row.hidden is None else f"{row.hidden:.0%}",
    ]


def _means(rows: Sequence[Row]) -> Iterator[list[str]]:
    forward = (row for row in rows if row.variant == FORWARD)
    classes = grouped(forward, lambda r: f"{r.engine}, {r.link}, {r.category or 'no class'}")
    for name, group in classes.items():
        over_dot = [row.over_dot for row in group if row.over_dot]
        over_floor = [row.over_floor for row in group if row.over_floor]
        if len(group) > 1:
            yield [
                name,
                str(len(group)),
                ratio(statistics.geometric_mean(over_dot) if over_dot else None),
                ratio(statistics.geometric_mean(over_floor) if len(over_floor) > 1 else None),
                ratio(max(over_floor, default=None)),
            ]


def _backward_ratios(rows: Sequence[Row]) -> Iterator[list[str]]:
    times = {(row.name, row.engine, row.link, row.variant): row.measured_us for row in rows}
    links = dict.fromkeys(row.link for row in rows)
    for call in dict.fromkeys((row.name, row.engine) for row in rows if row.variant == BACKWARD):
        pairs = ([times.get((*call, link, form)) for form in (BACKWARD, FORWARD)] for link in links)
        yield [" ".join(call), *(ratio(b / f if b and f else None) for b, f in pairs)]


def _places(rows: Sequence[Row]) -> str:
    return ", ".join(
        printable(f"{name} ({' '.join(row.link for row in group)})")
        for name, group in grouped(rows, label).items()
    )
