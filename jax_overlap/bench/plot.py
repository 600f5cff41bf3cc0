"""Draws the benchmark's figures. It needs matplotlib, and no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_overlap._measure.results import Row
from jax_overlap.bench.report import grouped, label, rig_title


def draw_rows(rows: Sequence[Row], path: Path) -> None:
    """A panel per link and engine. Each bar is a time over that shape's floor."""
    timed = [row for row in rows if row.over_floor]
    names = list(dict.fromkeys(map(label, timed)))
    links = grouped(timed, lambda row: f"{row.engine} over {row.link}")
    figure = Figure(figsize=(3.5 + 4 * len(links), 1.7 + 0.36 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, (link, group) in zip(panels, links.items(), strict=True):
        _draw_link(axes, group, np.array([names.index(label(row)) for row in group]))
        axes.set_title(link)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    figure.suptitle(rig_title(rows[0].rig, rows[0].card), fontsize=10, wrap=True)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=130)


def _draw_link(axes: Axes, rows: Sequence[Row], places: np.ndarray) -> None:
    floor = np.array([row.floor_us for row in rows], float)
    series = (
        ("xla" if rows[0].rig == "gpus" else "link, then dot", "sequence_us", "#b8b8b8", -0.2),
        ("measured", "measured_us", "#0072b2", 0.2),
    )
    for name, field, color, offset in series:
        ratios = np.array([getattr(row, field) for row in rows]) / floor
        bars = axes.barh(places + offset, ratios, height=0.4, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", label="floor: max(dot, link)")
    axes.set_xlabel("time over the floor")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
