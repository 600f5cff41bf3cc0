"""Checks an argument that names one of a few choices."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any


def check_one_of(name: str, value: Any, known: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in known:
        raise ValueError(f"{name}={value!r} is unknown; pass one of {tuple(known)}")
