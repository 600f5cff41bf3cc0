"""The benchmark's figures, and the files that keep them."""

from __future__ import annotations

import dataclasses
import json
import statistics
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_overlap._measure.shapes import Shape, UsageError

FORWARD = "forward"
BACKWARD = "backward"


@dataclasses.dataclass(frozen=True)
class Timing:
    samples_us: tuple[float, ...]
    host_late: bool = False
    """The device waited for the host in most rounds, so the samples hold gaps."""

    @classmethod
    def of(cls, readings: Sequence[tuple[float, bool]]) -> Timing:
        """Drops the readings in which the host was not ahead, unless they are the majority."""
        clean = tuple(us for us, ahead in readings if ahead)
        if 2 * len(clean) >= len(readings):
            return cls(clean)
        return cls(tuple(us for us, _ in readings), host_late=True)

    @property
    def us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.samples_us, [25, 75])
        return float(high - low) / self.us


@dataclasses.dataclass(frozen=True)
class Row:
    """One shape, link and variant. docs/bench.md defines the fields. A failed row has no times."""

    name: str
    engine: str
    link: str
    variant: str
    card: str
    rig: str
    collective: str
    ranks: int
    m: int
    n: int
    k: int
    category: str
    link_bytes: int
    error: str | None = None
    dot_us: float | None = None
    link_us: float | None = None
    sequence_us: float | None = None
    measured_us: float | None = None
    floor_us: float | None = None
    over_dot: float | None = None
    over_floor: float | None = None
    hidden: float | None = None
    bytes_moved: int | None = None
    crosses_link: bool = True
    output_bytes: int | None = None
    scratch_bytes: int | None = None
    workspace_bytes: int | None = None
    calls_per_burst: int | None = None
    spread: dict[str, float] = dataclasses.field(default_factory=dict)
    samples_us: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    host_late: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, shape: Shape, **fields: Any) -> Row:
        return cls(**dataclasses.asdict(shape), link_bytes=shape.link_bytes, **fields)

    def failed(self, error: BaseException | str) -> Row:
        return dataclasses.replace(self, error=str(error).strip() or repr(error))

    def timed(self, dot: Timing, link: Timing, sequence: Timing, measured: Timing) -> Row:
        timings = {"dot": dot, "link": link, "sequence": sequence, "measured": measured}
        floor = max(dot.us, link.us)
        hidden = (dot.us + link.us - measured.us) / min(dot.us, link.us)
        return dataclasses.replace(
            self,
            dot_us=dot.us,
            link_us=link.us,
            sequence_us=sequence.us,
            measured_us=measured.us,
            floor_us=floor,
            over_dot=measured.us / dot.us,
            over_floor=measured.us / floor if self.crosses_link else None,
            hidden=hidden if self.crosses_link else None,
            spread={name: t.spread for name, t in timings.items()},
            samples_us={name: [round(us, 3) for us in t.samples_us] for name, t in timings.items()},
            host_late=[name for name, t in timings.items() if t.host_late],
        )


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    lines = ",\n".join(json.dumps(dataclasses.asdict(row)) for row in rows)
    path.write_text(f"[\n{lines}\n]\n")


def read_rows(path: Path) -> list[Row]:
    try:
        return [Row(**fields) for fields in json.loads(path.read_text())]
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot read results from {path} ({error}); pass a file written by --json"
        ) from None


class TraceKey(NamedTuple):
    name: str
    variant: str
    link: str
    card: str


Traces = Mapping[TraceKey, np.ndarray]
"""uint64 rows of kind, block, claimed, ready, done: `TraceEvent` in kernels/problem.h."""


def write_traces(path: Path, traces: Traces) -> None:
    arrays: dict[str, Any] = {"|".join(key): events for key, events in traces.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_traces(path: Path) -> dict[TraceKey, np.ndarray]:
    try:
        with np.load(path) as archive:
            return {TraceKey(*key.rsplit("|", 3)): archive[key] for key in archive.files}
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read traces from {path} ({error}); pass a file written by --traces"
        ) from None
