"""Draws the benchmark's figures. It needs matplotlib, and no GPU."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_overlap._measure.results import Row
from jax_overlap.bench.lettering import lettering
from jax_overlap.bench.report import grouped, label, rig_title

_MOST_NAMES = 300
_MOST_PANELS = 12
_TITLE_LETTERS_PER_INCH = 13


def draw_rows(rows: Sequence[Row], path: Path) -> int:
    """A panel per link and engine. Each bar is a time over that shape's floor.

    Returns the number of rows that there was no room for.
    """
    timed = [row for row in rows if row.over_floor]
    names = set(list(dict.fromkeys((row.name, row.variant) for row in timed))[:_MOST_NAMES])
    shown = [row for row in timed if (row.name, row.variant) in names]
    panels = set(list(dict.fromkeys((row.engine, row.link) for row in shown))[:_MOST_PANELS])
    shown = [row for row in shown if (row.engine, row.link) in panels]
    shown = list({(r.name, r.variant, r.engine, r.link): r for r in shown}.values())
    with lettering(path) as spell:
        _figure(shown, spell).savefig(path, dpi=130)
    return len(timed) - len(shown)


def _figure(rows: Sequence[Row], spell: Callable[[str], str]) -> Figure:
    names = {(row.name, row.variant): spell(label(row)) for row in rows}
    places = {key: place for place, key in enumerate(names)}
    links = grouped(rows, lambda row: f"{row.engine} over {row.link}")
    width = max(3.5, 0.1 * max(map(len, names.values()))) + 4 * len(links)
    figure = Figure(figsize=(width, 1.7 + 0.36 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, (link, group) in zip(panels, links.items(), strict=True):
        _draw_link(axes, group, np.array([places[row.name, row.variant] for row in group]))
        axes.set_title(spell(link))
    panels[0].set_yticks(range(len(names)), list(names.values()))
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    # Matplotlib's own wrapping reads $...$ as mathematics, whatever the settings.
    title = spell(rig_title(rows[0].rig, rows[0].card))
    figure.suptitle(textwrap.fill(title, int(width * _TITLE_LETTERS_PER_INCH)), fontsize=10)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _draw_link(axes: Axes, rows: Sequence[Row], places: np.ndarray) -> None:
    floor = np.array([row.floor_us or None for row in rows], float)
    series = (
        ("xla" if rows[0].rig == "gpus" else "link, then dot", "sequence_us", "#b8b8b8", -0.2),
        ("measured", "measured_us", "#0072b2", 0.2),
    )
    for name, field, color, offset in series:
        ratios = np.array([getattr(row, field) for row in rows], float) / floor
        bars = axes.barh(places + offset, ratios, height=0.4, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", label="floor: max(dot, link)")
    axes.set_xlabel("time over the floor")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
