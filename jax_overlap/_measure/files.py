"""Reads the files that a command is given, up to a limit, and checks those that it will write."""

from __future__ import annotations

import os
import select
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jax_overlap._measure.text import UsageError

_WRITER_WAIT_S = 2.0


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Also reads a pipe. Raises `OSError`, or a `ValueError` that gives the reason."""
    # A plain open would wait for ever on a named pipe that has no writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        require_size(status.st_size, most_bytes)
        if is_pipe := stat.S_ISFIFO(status.st_mode):
            select.select([file], [], [], _WRITER_WAIT_S)
        os.set_blocking(file.fileno(), True)
        data = file.read(most_bytes + 1)
    require_size(len(data), most_bytes)
    if is_pipe and not data:
        raise ValueError("it is a pipe, and nothing was written to it")
    return data


def require_size(size: int, most_bytes: int, what: str = "it") -> None:
    if size > most_bytes:
        raise ValueError(f"{what} is over the limit of {most_bytes >> 20} MiB")


def require_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise ValueError(f"it is over the limit of {most:,} {things}")


def require_writable(*paths: Path | None, keep: Sequence[Path | None] = ()) -> None:
    """Fails before the run does, not after it. No output may replace another, or one of `keep`."""
    taken = {os.path.realpath(path) for path in keep if path}
    for path in filter(None, paths):
        target = os.path.realpath(path)
        if target in taken and not Path(target).is_char_device():
            raise UsageError(f"cannot write {path}: this run has another use for it; name another")
        taken.add(target)
        if not _can_write(path):
            raise UsageError(f"cannot write {path}; name a file in a folder that you can write to")


def _can_write(path: Path) -> bool:
    try:
        try:
            return not stat.S_ISDIR(path.stat().st_mode) and os.access(path, os.W_OK)
        except FileNotFoundError:
            with tempfile.TemporaryFile(dir=path.resolve().parent):
                return path.parent.is_dir()
    except OSError:
        return False
