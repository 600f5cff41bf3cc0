"""The file of tuned choices. docs/reference/tuning.md has its format. Later releases read it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import reprlib
import stat
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_overlap._base.state import CallShape, Winner
from jax_overlap._engines.interface import LARGEST_KNOB
from jax_overlap._engines.registry import ENGINES, KNOBS

VARIABLE = "JAX_OVERLAP_TUNING_CACHE"
FORMAT, VERSION = "jax_overlap tuning", 1

_KEY_TYPES = {"card": str, "link": str, "collective": str, "dtype": str, "transposed": bool}
_KEY_TYPES |= dict.fromkeys(("ranks", "m"), int)
_DEFAULTS = CallShape._field_defaults
_MOST_BYTES = 32 << 20


class Unusable(Exception):
    """Why a cache cannot be read, or written. It follows the file's name in a sentence."""


@dataclasses.dataclass(frozen=True)
class Entry:
    card: str
    link: str
    shape: CallShape
    winner: Winner
    measured: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For people. It is written and never read."""

    def to_json(self) -> dict[str, Any]:
        key = {"card": self.card, "link": self.link, **self.shape._asdict()}
        key = {name: value for name, value in key.items() if value != _DEFAULTS.get(name)}
        choice = {"engine": self.winner.engine, "knobs": dict(self.winner.knobs)}
        return key | choice | {"measured": dict(self.measured)}

    @classmethod
    def from_json(cls, fields: Any) -> Entry | None:
        """None for an entry that is damaged, or whose engine or knobs this release lacks."""
        if (key := _key_of(fields)) is None:
            return None
        engine, knobs = fields.get("engine"), fields.get("knobs")
        if engine not in tuple(ENGINES) or not isinstance(knobs, dict):
            return None
        for name, value in knobs.items():
            if name not in KNOBS or type(value) is not int or abs(value) > LARGEST_KNOB:
                return None
        card, link, *shape = key
        return cls(card, link, CallShape(*shape), Winner.of(engine, **knobs))


def location() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(named))
    base = os.environ.get("XDG_CACHE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return Path(base, "jax_overlap", "tuning.json")


def read(path: Path) -> list[Entry]:
    """The entries that this release can use. Whatever is wrong costs one warning."""
    try:
        entries = [Entry.from_json(fields) for fields in _load(path)["entries"]]
    except Unusable as why:
        _warn(f"the tuning cache {path} {why}, so calls are untuned; move it away, and tune again")
        return []
    if stale := entries.count(None):
        _warn(
            f"the tuning cache {path} has entries that this version cannot use ({stale} of "
            f"{len(entries)}), so those calls are untuned; tune them again"
        )
    return list(filter(None, entries))


def require_readable(path: Path) -> None:
    """Raises `Unusable` for a file that `read` would pass over and `store` would refuse."""
    _load(path)


def store(path: Path, entries: Sequence[Entry]) -> None:
    """Replaces the entries with these keys, and keeps everything else in the file.

    A reader sees the old file or the new one. Raises `Unusable`, with the file untouched.
    """
    fresh = {_key_of(fields): fields for fields in map(Entry.to_json, entries)}
    try:
        path = Path(os.path.realpath(path))
        _load(path)  # Leaves no lock beside a file that is not ours.
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        if mode is not None and not (mode & 0o222 and os.access(path, os.W_OK)):
            raise Unusable("is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path):
            document = _load(path)
            kept = [fields for fields in document["entries"] if _key_of(fields) not in fresh]
            document["entries"] = [*kept, *fresh.values()]
            if len(text := json.dumps(document, indent=1) + "\n") > _MOST_BYTES:
                raise Unusable(f"would grow past the limit of {_MOST_BYTES >> 20} MiB")
            _replace(path, text, mode)
    except OSError as error:
        raise Unusable(f"cannot be written ({error.strerror})") from None


def _key_of(fields: Any) -> tuple[Any, ...] | None:
    if isinstance(fields, dict) and all(type(fields.get(n)) is t for n, t in _KEY_TYPES.items()):
        sizes = [_sizes(fields.get(name)) for name in ("n", "k")]
        rest = [fields.get(name, default) for name, default in _DEFAULTS.items()]
        if None not in sizes and [*map(type, rest)] == [*map(type, _DEFAULTS.values())]:
            return *(fields[name] for name in _KEY_TYPES), *sizes, *rest
    return None


def _sizes(value: Any) -> int | tuple[int, ...] | None:
    """One size, or that of each of several weights."""
    if isinstance(value, list | tuple) and len(value) > 1:
        return tuple(value) if all(type(size) is int for size in value) else None
    return value if type(value) is int else None


def _load(path: Path) -> dict[str, Any]:
    """A missing or empty file holds no entries."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Unusable("is not a regular file")
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        data = b""
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    if len(data) > _MOST_BYTES:
        raise Unusable(f"is over the limit of {_MOST_BYTES >> 20} MiB")
    if not data.strip():
        return {"format": FORMAT, "version": VERSION, "entries": []}
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Unusable(f"is cut short or is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Unusable("holds something else than tuned choices")
    if (version := document.get("version")) != VERSION:
        found = reprlib.repr(version)
        raise Unusable(f"has format version {found}, and this jax_overlap reads {VERSION}")
    if not isinstance(document.get("entries"), list):
        raise Unusable("has no list of entries")
    return document


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps two writers from dropping each other's entries, where the file system has locks."""
    import fcntl

    with open(path.with_name(f".{path.name}.lock"), "a") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _replace(path: Path, text: str, mode: int | None) -> None:
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            draft.chmod(mode)
        os.replace(draft, path)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
