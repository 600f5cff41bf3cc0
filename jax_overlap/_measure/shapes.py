"""The problems to time, and the file that lists them."""

from __future__ import annotations

import codecs
import csv
import dataclasses
import fnmatch
import io
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from jax_overlap._engines.problem import COLLECTIVES, Problem

BUILT_IN = Path(__file__).with_name("shapes.csv")
ELEMENT_BYTES = 2

_COLUMNS = ("name", "collective", "ranks", "m", "n", "k")
_DELIMITERS = ",;\t|"


class UsageError(ValueError):
    """The request cannot be served as it stands. The message says what to change."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """One rank's whole GEMM, [m, k] x [k, n]. `m` counts the rows of all ranks."""

    name: str
    collective: str
    ranks: int
    m: int
    n: int
    k: int
    category: str = ""
    """The file's optional `class` column. Means are taken over each."""

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def payload_bytes(self) -> int:
        """The gathered x, or the unreduced result."""
        return self.m * (self.k if self.collective == "all_gather" else self.n) * ELEMENT_BYTES

    @property
    def link_bytes(self) -> int:
        """The least that a rank must receive."""
        passes = 2 if self.collective == "all_reduce" else 1
        return passes * (self.ranks - 1) * self.payload_bytes // self.ranks

    def problem(self, transposed: bool = False) -> Problem:
        rows = self.m if self.collective == "all_reduce" else self.m // self.ranks
        return Problem(
            self.collective, "bfloat16", transposed, self.ranks, 1, rows, (self.n,), (self.k,)
        )


def read_shapes(path: Path = BUILT_IN) -> list[Shape]:
    """Reads a shapes file, as typed or as a spreadsheet saves it."""
    shapes: dict[str, Shape] = {}
    records = list(_records(path))
    # A size such as 4,096 tells how to read 6,000.
    sizes = (cells.get(column, "") for _, cells in records for column in _COLUMNS[2:])
    separators = {m[1] for size in sizes if (m := re.fullmatch(r"\d+([.,])(?!000)\d{3}", size))}
    for line, cells in records:
        try:
            shape = _parse(cells, separators)
            if shape.name in shapes:
                raise ValueError("an earlier row has this name; rename one of them")
        except ValueError as error:
            name = f" ({cells['name']})" if cells.get("name") else ""
            raise UsageError(f"{path}, line {line}{name}: {error}") from None
        shapes[shape.name] = shape
    if not shapes:
        raise UsageError(f"{path} has no row below its header; add one per shape")
    return list(shapes.values())


def matches(pattern: str, name: str, category: str = "") -> bool:
    """Whether `pattern` is this name, a wildcard for it, or its class."""
    return pattern in (name, category) or fnmatch.fnmatchcase(name, pattern)


def select(shapes: Sequence[Shape], patterns: Sequence[str]) -> list[Shape]:
    """The shapes that match any pattern, in their own order. No pattern selects all."""
    for pattern in patterns:
        if not any(matches(pattern, s.name, s.category) for s in shapes):
            names = ", ".join(s.name for s in shapes)
            raise UsageError(f"no shape has the name or class {pattern!r}; choose from {names}")
    return [s for s in shapes if any(matches(p, s.name, s.category) for p in patterns or ["*"])]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the shapes file {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook, not text; save the sheet as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, with its line. The header also tells the delimiter."""
    text = _read_text(path).rstrip("\x1a").replace("\0", "")
    closest: list[str] = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        header: list[str] = []
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                lowered = [cell.lower() for cell in cells]
                if not any(cells) or cells[0].startswith(("#", "```")) or lowered == header:
                    continue
                if header:
                    if any(cells[len(header) :]):
                        raise UsageError(
                            f"{path}, line {reader.line_num}: {len(cells)} cells under a header "
                            f"of {len(header)}; quote any cell that holds {delimiter!r}"
                        )
                    yield reader.line_num, dict(zip(header, cells, strict=False))
                    continue
                closest = max(closest, [c for c in _COLUMNS if c in lowered], key=len)
                if len(closest) == len(_COLUMNS):
                    header = lowered
                    if twice := [c for c in _COLUMNS if header.count(c) > 1]:
                        raise UsageError(f"{path} has two columns {twice[0]!r}; remove one")
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}; save it as CSV") from None
        if header:
            return
    missing = ", ".join(c for c in _COLUMNS if c not in closest)
    raise UsageError(f"{path} has no column {missing}; it needs the header {','.join(_COLUMNS)}")


def _parse(cells: dict[str, str], separators: set[str]) -> Shape:
    if empty := [column for column in _COLUMNS if not cells.get(column)]:
        raise ValueError(f"no value for {', '.join(empty)}; fill it in or remove the row")
    collective = re.sub(r"[-\s]+", "_", cells["collective"].lower())
    if collective not in COLLECTIVES:
        raise ValueError(
            f"collective is {cells['collective']!r}; write one of {', '.join(COLLECTIVES)}"
        )
    ranks, m, n, k = (_count(column, cells[column], separators) for column in _COLUMNS[2:])
    if ranks < 2:
        raise ValueError(f"ranks is {ranks}; a collective needs at least 2")
    if collective != "all_reduce" and m % ranks:
        raise ValueError(
            f"{collective} needs m ({m}), which counts all ranks' rows, to divide by "
            f"ranks ({ranks}); pad it"
        )
    return Shape(cells["name"], collective, ranks, m, n, k, cells.get("class", ""))


def _count(column: str, cell: str, separators: set[str]) -> int:
    """A positive whole number, under any number format that keeps all of its digits."""
    text = cell.removeprefix("'")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text) and text[-4] not in separators:
        raise ValueError(f"{column} is {cell!r}, which reads two ways; write plain digits")
    if grouped := re.fullmatch(r"([1-9]\d{0,2}(?:[.,'\u2019_\s]\d{3})+)(?:[.,]0{1,2})?", text):
        return int(re.sub(r"\D", "", grouped[1]))
    if re.fullmatch(r"\+?\d+([.,]\d*)?([eE]\+?\d{1,2})?", text):
        value = Decimal(text.replace(",", "."))
        if int(value.as_tuple().exponent) > 0:
            raise ValueError(f"{column} is {cell!r}, which may be rounded; write plain digits")
        if value >= 1 and value == int(value):
            return int(value)
    raise ValueError(f"{column} is {cell!r}; write a positive whole number")
