"""Draws the kernel's trace of one call. It needs matplotlib, and no GPU."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jax_overlap._measure.results import FORWARD, MOST_EVENTS, TraceKey, Traces
from jax_overlap.bench.lettering import lettering
from jax_overlap.bench.report import rig_title

MOST_TRACES = 6

# By TraceKind, in kernels/common/launch.h.
_TILE = 1
_WORK = {
    _TILE: ("tile", "#56b4e9"),
    2: ("stage", "#cc79a7"),
    3: ("pull", "#009e73"),
    4: ("sum", "#e69f00"),
}
_TILE_WAIT = ("tile waits for input", "#d55e00")
_TRANSFER_WAIT = ("transfer waits", "#dddddd")


def draw_traces(traces: Traces, path: Path) -> int:
    """For each of the first calls: tiles by block, and below them transfers. Returns how many."""
    shown = list(traces.items())[:MOST_TRACES]
    while len(shown) > 1 and sum(len(events) for _, events in shown) > MOST_EVENTS:
        shown.pop()
    with lettering(path) as spell:
        _figure(shown, spell).savefig(path, dpi=130)
    return len(shown)


def _figure(shown: list[tuple[TraceKey, np.ndarray]], spell: Callable[[str], str]) -> Figure:
    figure = Figure(figsize=(12, 0.8 + 5.2 * len(shown)), layout="constrained")
    panels = figure.subplots(2 * len(shown), 1, squeeze=False).reshape(-1, 2)
    for (tiles, transfers), (key, events) in zip(panels, shown, strict=True):
        kinds, blocks = events[:, 0], events[:, 1].astype(float)
        times = _microseconds(events)
        tile = kinds == _TILE
        _bars(transfers, blocks[~tile], times[~tile, :2], _TRANSFER_WAIT[1])
        for kind, (_, color) in _WORK.items():
            chosen = kinds == kind
            if kind == _TILE:
                _bars(tiles, blocks[chosen], times[chosen, 1:], color)
                ends = (times[tile, 2], blocks[tile] - 0.5, blocks[tile] + 0.5)
                tiles.vlines(*ends, colors="#003f63", linewidths=0.5)
            else:
                _bars(transfers, blocks[chosen], times[chosen, 1:], color)
        _bars(tiles, blocks[tile], times[tile, :2], _TILE_WAIT[1])

        end = times.max(initial=0)
        form = "" if key.variant == FORWARD else f" {key.variant}"
        call = spell(f"{key.name}{form} over {key.link}")
        tiles.set_title(f"{call}: {end:.1f} us, traced", loc="left")
        for axes, what in ((tiles, "tiles"), (transfers, "transfers")):
            axes.set(xlim=(0, end * 1.01 or 1), ylim=(blocks.max(initial=0) + 0.5, -0.5))
            axes.set_ylabel(f"{what}, by block")
        transfers.set_xlabel("us")
    keys = (*_WORK.values(), _TILE_WAIT, _TRANSFER_WAIT)
    figure.legend(
        handles=[Patch(label=name, color=color) for name, color in keys],
        loc="outside lower center",
        ncols=len(keys),
        frameon=False,
    )
    figure.suptitle(spell(rig_title("mirror", shown[0][0].card)), fontsize=10)
    return figure


def _microseconds(events: np.ndarray) -> np.ndarray:
    """Claimed, ready and done, from the first event on. An unwritten time takes its neighbour's."""
    times = np.maximum.accumulate(events[:, 2:].astype(np.int64), axis=1)
    for column in (1, 0):
        times[:, column] = np.where(times[:, column], times[:, column], times[:, column + 1])
    # The clock counts from 1970, which float64 cannot hold to the nanosecond: subtract first.
    origin = times[times > 0].min(initial=np.iinfo(np.int64).max)
    return np.maximum(times - origin, 0) / 1e3


def _bars(axes: Axes, blocks: np.ndarray, spans: np.ndarray, color: str) -> None:
    x = spans[:, [0, 0, 1, 1]]
    y = blocks[:, None] + np.array([-0.5, 0.5, 0.5, -0.5])
    corners = list(np.stack([x, y], axis=-1))
    axes.add_collection(PolyCollection(corners, facecolors=color, linewidths=0, rasterized=True))
