"""Loads the native extension and registers its handlers with XLA."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax


def missing() -> str | None:
    """Why this installation has no kernels, with the remedy, or None when it has them."""
    try:
        load()
    except ImportError as error:
        return (
            f"this installation of jax_overlap has no CUDA kernels ({error}); "
            "reinstall it on Linux with CUDA 12.8 or newer"
        )
    return None


@functools.cache
def load() -> Any:
    return importlib.import_module("jax_overlap._native")


@functools.cache
def register_handlers() -> None:
    """Registers after the backend has started: a handler that XLA rejects earlier takes it down."""
    jax.devices()
    for name, stages in load().handlers().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
