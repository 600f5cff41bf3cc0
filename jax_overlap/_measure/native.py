"""The native half of the benchmark, `ffi/rig/`."""

from __future__ import annotations

import functools
from typing import Any

import jax

from jax_overlap._base import extension
from jax_overlap._measure.shapes import UsageError


def require_gpu() -> None:
    if reason := extension.missing():
        raise UsageError(reason)
    if (platform := jax.default_backend()) != "gpu":
        raise UsageError(
            f"the benchmark times an NVIDIA GPU, and JAX runs on {platform!r} here; run it on a "
            "GPU with jax[cuda13] installed, or draw saved results with --from-json"
        )


@functools.cache
def load() -> Any:
    extension.register_handlers()
    rig = extension.load().rig
    for name, handler in rig.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    return rig
