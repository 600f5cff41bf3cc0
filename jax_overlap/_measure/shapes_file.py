"""Reads the file that lists the problems to time."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import charset_normalizer

from jax_overlap._base.limits import MOST_PARTS
from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._measure import files, routing
from jax_overlap._measure.shapes import RAGGED, Shape
from jax_overlap._measure.text import UsageError, listed, printable, say

BUILT_IN = Path(__file__).with_name("shapes.csv")

_KNOWN = (*COLLECTIVES, *RAGGED)
_MOST_LOGITS = 1 << 26
_COLUMNS = ("name", "collective", "ranks", "m", "n", "k")
_OF_EXPERTS = ("experts", "top_k", "split")
_READ = {column.replace("_", ""): column for column in (*_COLUMNS, "class", *_OF_EXPERTS)}
_PLUS = re.compile(r"(?<=\d)\s*\+\s*(?=\d)")
_DELIMITERS = ",;\t|"
# UTF-16 and UTF-32 count only with a byte-order mark. Latin-1 takes any bytes.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1"]
_MOST_BYTES = 16 << 20
_MOST_LINES = 2_000_000
_MOST_SHAPES = 100_000
_LAST_HEADER_LINE = 10_000


def read_shapes(path: Path = BUILT_IN) -> list[Shape]:
    """Reads a shapes file, as typed or as a spreadsheet saves it."""
    shapes: dict[str, Shape] = {}
    records = list(itertools.islice(_records(path), _MOST_SHAPES + 1))
    if len(records) > _MOST_SHAPES:
        raise UsageError(f"{path} is over the limit of {_MOST_SHAPES:,} shapes; split it")
    # A size such as 4,096 tells how to read 6,000.
    sums = (cells.get(column, "") for _, cells in records for column in _COLUMNS[2:])
    sizes = itertools.chain.from_iterable(map(_PLUS.split, sums))
    separators = {m[1] for size in sizes if (m := re.fullmatch(r"\d+([.,])(?!000)\d{3}", size))}
    for line, cells in records:
        try:
            shape = _parse(cells, separators)
            if shape.name in shapes:
                raise ValueError("an earlier row has this name; rename one of them")
        except ValueError as error:
            name = f" ({printable(cells['name'])})" if cells.get("name") else ""
            raise UsageError(f"{path}, line {line}{name}: {error}") from None
        shapes[shape.name] = shape
    if not shapes:
        raise UsageError(f"{path} has no row below its header; add one per shape")
    return list(shapes.values())


def _read_lines(path: Path) -> list[str]:
    try:
        data = files.read_bytes(path, _MOST_BYTES)
        files.require_count(max(data.count(b"\n"), data.count(b"\r")), _MOST_LINES, "lines")
    except OSError as error:
        raise UsageError(f"cannot read the shapes file {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(
            f"cannot read the shapes file {path}: {error}; pass a CSV that lists only the shapes"
        ) from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook, not text; save the sheet as CSV")
    # With no sample of the text to score, the first encoding that fits wins, however short it is.
    fitting = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    text = str(fitting.best())
    return io.StringIO(text.rstrip("\x1a").replace("\0", ""), newline=None).readlines()


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, with its line."""
    lines = _read_lines(path)
    delimiter, header, header_end = _find_header(path, lines)
    commented = []
    for start, end, cells in _rows(path, lines, delimiter, header_end):
        record = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if _is_marked(cells[0]):
            is_shape = _collective(record.get("collective", "")) in _KNOWN
            # Before a size, as in #4096, the mark can only start a comment.
            is_text = header[0] not in _COLUMNS[1:] and re.match(r'\s*"|\s*#\d+\b', lines[start])
            if not (is_shape and is_text):
                # An open quote draws the lines below into the comment.
                swallowed = _collective("".join(lines[start + 1 : end]))
                if is_shape or any(name in swallowed for name in COLLECTIVES):
                    commented.append(str(start + 1))
                continue
        if list(map(_column, cells)) == header:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {end}: {len(cells)} cells under a header of {len(header)}; quote "
                f"any cell that holds {delimiter!r}"
            )
        yield end, record
    if commented:
        say(
            f"{path}: skipped what is commented out on line {listed(commented)}; if the # is "
            "part of a name, put the name in double quotes",
            sys.stderr,
        )


def _find_header(path: Path, lines: list[str]) -> tuple[str, list[str], int]:
    """The delimiter, which the header tells, its columns, and its last line."""
    closest: list[str] = []
    for delimiter in _DELIMITERS:
        for _, end, cells in _rows(path, lines[:_LAST_HEADER_LINE], delimiter):
            if _is_marked(cells[0]):
                continue
            header = list(map(_column, cells))
            closest = max(closest, [c for c in _COLUMNS if c in header], key=len)
            if len(closest) == len(_COLUMNS):
                if twice := [c for c in _READ.values() if header.count(c) > 1]:
                    raise UsageError(f"{path} has two columns {twice[0]!r}; remove one")
                return delimiter, header, end
    missing = ", ".join(c for c in _COLUMNS if c not in closest)
    where = f" in its first {_LAST_HEADER_LINE:,} lines" * (len(lines) > _LAST_HEADER_LINE)
    raise UsageError(
        f"{path} has no column {missing}; it needs the header {','.join(_COLUMNS)}{where}"
    )


def _rows(
    path: Path, lines: list[str], delimiter: str, skip: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """The cells of each row that has any, after the bounds of its slice of `lines`."""
    reader = csv.reader(lines[skip:], delimiter=delimiter, skipinitialspace=True)
    end = skip
    try:
        for raw in reader:
            start, end = end, skip + reader.line_num
            if any(raw) and any(cells := [cell.strip() for cell in raw]):
                yield start, end, cells
    except csv.Error as error:
        line = skip + reader.line_num
        raise UsageError(f"{path}, line {line}: {error}; save it as CSV") from None


def _column(cell: str) -> str:
    """A header's cell as we name it: `Top K`, `top-k` and `topk` are all `top_k`."""
    return _READ.get(re.sub(r"[-_.\u2010-\u2015\s]", "", cell.lower()), cell.lower())


def _is_marked(cell: str) -> bool:
    return cell.startswith(("#", "```"))


def _collective(cell: str) -> str:
    return re.sub(r"[-\s]+", "_", cell.lower()) if cell else ""


def _parse(cells: dict[str, str], separators: set[str]) -> Shape:
    if empty := [column for column in _COLUMNS if not cells.get(column)]:
        raise ValueError(f"no value for {', '.join(empty)}; fill it in or remove the row")
    collective = _collective(cells["collective"])
    if collective not in _KNOWN:
        raise ValueError(f"collective is {cells['collective']!r}; write one of {', '.join(_KNOWN)}")
    ranks, m, k = (_count(column, cells[column], separators) for column in ("ranks", "m", "k"))
    ns = tuple(_count("n", term, separators) for term in _PLUS.split(cells["n"]))
    parts = ns if len(ns) > 1 else ()
    if parts and collective != "all_gather":
        raise ValueError(
            f"n is {cells['n']!r}, and only an all_gather takes several weights; write one number"
        )
    if len(parts) > MOST_PARTS:
        raise ValueError(f"n lists {len(parts)} weights; one gather serves at most {MOST_PARTS}")
    if ranks < 2:
        raise ValueError(f"ranks is {ranks}; a collective needs at least 2")
    if collective != "all_reduce" and m % ranks:
        raise ValueError(
            f"{collective} needs m ({m}), which counts all ranks' rows, to divide by "
            f"ranks ({ranks}); pad it"
        )
    shape = Shape(cells["name"], collective, ranks, m, sum(ns), k, cells.get("class", ""), parts)
    return _with_experts(shape, cells, separators) if collective in RAGGED else shape


def _with_experts(shape: Shape, cells: dict[str, str], separators: set[str]) -> Shape:
    if absent := [column for column in _OF_EXPERTS if column not in cells]:
        raise ValueError(f"{shape.collective} needs a column {', '.join(absent)}; add it")
    if empty := [column for column in _OF_EXPERTS if not cells.get(column)]:
        raise ValueError(f"{shape.collective} needs a value for {', '.join(empty)}; fill it in")
    experts, top_k = (_count(column, cells[column], separators) for column in ("experts", "top_k"))
    if (split := cells["split"].lower()) not in routing.SPLITS:
        raise ValueError(f"split is {cells['split']!r}; write {' or '.join(routing.SPLITS)}")
    if top_k > experts:
        raise ValueError(f"top_k is {top_k}, and there are only {experts} experts; lower it")
    if split == "experts" and experts % shape.ranks:
        raise ValueError(
            f"{experts} experts do not divide among {shape.ranks} ranks; split the features"
        )
    if shape.m * max(experts, shape.ranks) > _MOST_LOGITS:
        raise ValueError(
            f"m times the experts, or the ranks, is over the limit of {_MOST_LOGITS:,}; lower one"
        )
    category = shape.category or shape.collective
    return dataclasses.replace(shape, category=category, experts=experts, top_k=top_k, split=split)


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
