"""The benchmark's figures as text."""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.cells import cell_len

from jax_overlap._measure.results import BACKWARD, DW, FORWARD, HIDDEN, Row
from jax_overlap._measure.shapes import matches
from jax_overlap._measure.text import printable, say

_LONGEST_ERROR = 400
_WIDEST_COLUMN = 200
_LINKS = {
    "card": "the peers are device memory, which shows the cost of fusing",
    "pcie": "the peers are pinned host memory",
    "paced": "a simulated link of {rate:g} GB/s and 2 us; link and sequence are computed",
    "host": "the host transport; link is a copy out to host memory, then one back",
    "gpus": "link is XLA's collective alone, sequence is the xla engine",
}
# Beside the classes, as --only would choose them, and the links on which each is summed up.
_SELECTIONS = {"decode-*": ("card", "paced", "gpus"), "gpt3-*,ratio": ("pcie",)}
_FORMS = {BACKWARD: "Backward form over forward form", HIDDEN: "Hidden form over token form"}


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
    for dtype, scales in dict.fromkeys((r.dtype, r.scales) for r in timed if r.scales != "none"):
        say(printable(f"x is {dtype}, with scales by {scales}; dot is XLA's FP8 matmul, unscaled."))
    for seconds in dict.fromkeys(row.load_s for row in timed if row.load_s):
        say(f"Each program was timed under {seconds:g} s of its own load.")
    for group in grouped(timed, lambda row: f"{row.link} {row.engine}").values():
        link = group[0].link
        about = _LINKS.get(link, "a link that this release does not know")
        say(f"\n{printable(link)}: {about.format(rate=group[0].paced_gb_s or 0)}")
        print_table(
            ["shape", "dot", "link", "sequence", group[0].engine, "+-", "/dot", "/floor", "hidden"],
            (_cells(row) for row in group),
        )
    if means := list(_means(timed)):
        say("\nGeometric means of the ratios, and means of the differences in us")
        titles = ["/dot", "worst", "/floor", "worst", "-dot", "worst", "-(dot+link)", "worst"]
        print_table(["engine, link, class", "shapes", *titles], means)
    for form, title in _FORMS.items():
        if ratios := list(_form_ratios(timed, form)):
            say(f"\n{title}")
            print_table(["shape", *dict.fromkeys(row.link for row in timed)], ratios)
    print_problems(rows)


def print_problems(rows: Sequence[Row]) -> None:
    if any(row.host_late for row in rows):
        say("\n! The host was not ahead of the device, so the time holds gaps:")
        late = grouped((row for row in rows if row.host_late), lambda row: ", ".join(row.host_late))
        for which, group in late.items():
            say(f"  {which}: {_places(group)}")
    if any(not row.crosses_link and row.variant != DW for row in rows):
        say("\n- A small all-reduce's packets land in the mirror's own inbox: they cross no pcie.")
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
    summed = (row for row in rows if row.variant in (FORWARD, DW))
    for place, of_link in grouped(summed, lambda row: f"{row.engine}, {row.link}").items():
        groups = grouped(of_link, _class)
        for patterns, links in _SELECTIONS.items():
            groups[patterns] = [
                row
                for row in of_link
                if row.link in links
                and any(matches(each, row.name, row.category) for each in patterns.split(","))
            ]
        for name, group in groups.items():
            if len(group) > 1:
                yield [f"{place}, {name}", str(len(group)), *_summary(group)]


def _class(row: Row) -> str:
    return DW if row.variant == DW else row.category or "no class"


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    """The mean and the worst of each figure."""
    for ratios in ([row.over_dot for row in rows], [row.over_floor for row in rows]):
        yield ratio(_geometric_mean(ratios))
        yield ratio(max(filter(None, ratios), default=None))
    extra = [(r.measured_us - r.dot_us, r) for r in rows if r.measured_us and r.dot_us]
    beyond_link = [us - row.link_us for us, row in extra if row.link_us and row.crosses_link]
    for differences in ([us for us, _ in extra], beyond_link):
        yield f"{statistics.fmean(differences):+.1f}" if len(differences) > 1 else "-"
        yield f"{max(differences):+.1f}" if differences else "-"


def _geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = list(filter(None, ratios))
    return statistics.geometric_mean(known) if len(known) > 1 else None


def _form_ratios(rows: Sequence[Row], form: str) -> Iterator[list[str]]:
    """Of each shape, then the geometric mean of each class."""
    times = {(row.name, row.engine, row.link, row.variant): row.measured_us for row in rows}
    links = dict.fromkeys(row.link for row in rows)
    calls = {(row.name, row.engine): _class(row) for row in rows if row.variant == form}
    classes = defaultdict(list)
    for (name, engine), category in calls.items():
        pairs = ([times.get((name, engine, link, v)) for v in (form, FORWARD)] for link in links)
        ratios = [ours / forward if ours and forward else None for ours, forward in pairs]
        classes[f"class {category} {engine}"].append(ratios)
        yield [f"{name} {engine}", *map(ratio, ratios)]
    for name, lines in classes.items():
        if len(lines) > 1:
            yield [name, *(ratio(_geometric_mean(column)) for column in zip(*lines, strict=True))]


def _places(rows: Sequence[Row]) -> str:
    return ", ".join(
        printable(f"{name} ({' '.join(row.link for row in group)})")
        for name, group in grouped(rows, label).items()
    )
