"""The benchmark's figures, and the files that keep them."""

from __future__ import annotations

import dataclasses
import io
import json
import reprlib
import statistics
import typing
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_overlap._base.limits import TRACE_FIELDS
from jax_overlap._measure import files
from jax_overlap._measure.shapes import DTYPES, Shape
from jax_overlap._measure.text import UsageError

FORWARD = "forward"
BACKWARD = "backward"
HIDDEN = "hidden"
DW = "dw"
MOST_EVENTS = 500_000

_MOST_ROWS_BYTES = 128 << 20
_MOST_CONTAINERS = 2_000_000
_MOST_TRACES_BYTES = 256 << 20
_MOST_UNPACKED_BYTES = 1 << 30
_MOST_CALLS = 20_000
_LARGEST_FIGURE = 1e18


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
    """One shape, link and variant; see docs/reference/bench.md. A failed row has no times."""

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
    parts: str = ""
    dtype: str = DTYPES[0]
    paced_gb_s: float | None = 370.0
    """The default is the rate in files that lack the field."""
    load_s: float = 0.0
    scales: str = "none"
    experts: int = 0
    top_k: int = 0
    split: str = ""

    @classmethod
    def of(cls, shape: Shape, **fields: Any) -> Row:
        own = dataclasses.asdict(shape)
        own["parts"] = "+".join(map(str, shape.parts))
        fields.setdefault("paced_gb_s", None)
        return cls(**own, link_bytes=shape.link_bytes, **fields)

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


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    lines = ",\n".join(json.dumps(dataclasses.asdict(row)) for row in rows)
    path.write_text(f"[\n{lines}\n]\n")


def read_records(path: Path, kinds: Sequence[type]) -> list[Any]:
    """Rows of one of these dataclasses: the one that has most of the first row's fields."""
    try:
        data = files.read_bytes(path, _MOST_ROWS_BYTES)
        # An empty one takes twenty times more memory than text.
        containers = data.count(b"[") + data.count(b"{")
        files.require_count(containers, _MOST_CONTAINERS, "lists and objects")
        if not isinstance(saved := json.loads(data), list):
            raise ValueError("it is not a list of rows")
        first = set(saved[0]) if saved else set()
        record = max(kinds, key=lambda kind: len(first.intersection(kind.__annotations__)))
        checks = {name: _check_for(kind) for name, kind in typing.get_type_hints(record).items()}
        # A call that is slower than the sequence hides less than nothing.
        checks["hidden"] = lambda v: v is None or (type(v) in (int, float) and _is_figure(abs(v)))
        rows = []
        for number, fields in enumerate(saved, start=1):
            rows.append(record(**fields))
            for name, value in fields.items():
                if not checks[name](value):
                    raise ValueError(f"row {number}: {name} is {reprlib.repr(value)}")
        return rows
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"cannot read results from {path} ({error}); pass a file written by --json"
        ) from None


def _check_for(kind: Any) -> Callable[[Any], bool]:
    """Tells whether a JSON value suits a field with this annotation."""
    if kind in (int, float):
        return _is_figure
    if not (parts := [_check_for(part) for part in typing.get_args(kind)]):
        return lambda value: type(value) is kind
    if typing.get_origin(kind) is list:
        return lambda value: type(value) is list and all(map(parts[0], value))
    if typing.get_origin(kind) is dict:
        return lambda value: type(value) is dict and all(map(parts[1], value.values()))
    present, absent = parts
    return lambda value: present(value) or absent(value)


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST_FIGURE


class TraceKey(NamedTuple):
    name: str
    variant: str
    link: str
    card: str


Traces = Mapping[TraceKey, np.ndarray]
"""uint64 rows of kind, block, claimed, ready, done: `TraceEvent` in kernels/common/launch.h."""


def write_traces(path: Path, traces: Traces) -> None:
    arrays: dict[str, Any] = {"|".join(key): events for key, events in traces.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_traces(path: Path) -> dict[TraceKey, np.ndarray]:
    try:
        data = files.read_bytes(path, _MOST_TRACES_BYTES)
        # This starts each entry of the directory, which ZipFile parses whole.
        files.require_count(data.count(b"PK\x01\x02"), _MOST_CALLS, "calls")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            sizes = [member.file_size for member in archive.infolist()]
            events = max(sizes, default=0) // (8 * TRACE_FIELDS)
            files.require_count(events, MOST_EVENTS, "events in a call")
            files.require_size(sum(sizes), _MOST_UNPACKED_BYTES, "unpacked, it")
            return dict(_read_trace(archive, member) for member in archive.infolist())
    except Exception as error:  # zipfile, zlib and NumPy each have several for a damaged file.
        raise UsageError(
            f"cannot read traces from {path} ({error}); pass a file written by --traces"
        ) from None


def _read_trace(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[TraceKey, np.ndarray]:
    key = member.filename.removesuffix(".npy").rsplit("|", 3)
    # ZipFile holds only these two methods to the size that the directory declares.
    bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if bounded and len(key) == len(TraceKey._fields):
        with archive.open(member) as file:
            events = np.lib.format.read_array(file)
        if events.shape[1:] == (TRACE_FIELDS,) and events.dtype in (np.uint64, np.int64):
            return TraceKey(*key), events
    raise ValueError(f"{member.filename!r} is not a trace")
