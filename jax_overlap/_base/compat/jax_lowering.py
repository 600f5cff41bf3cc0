"""Steps into the lowering of a program, and reaches its MLIR and its HLO."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import (
    compiler,
    source_info_util,
    traceback_util,
)
from jax._src.interpreters import mlir, pxla
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.sharding import Mesh

from jax_overlap._base.compat.jax_version import require

# The wrappers below stand among JAX's own frames, so JAX must not take them for the user's code.
source_info_util.register_exclusion(__file__)
traceback_util.register_exclusion(__file__)

Wrapper = Callable[[Jaxpr, Sequence[jax.Device] | None, Callable[[], Any]], None]

_wrappers: list[Wrapper] = []
_watchers: list[Callable[[list[Mesh]], None]] = []
_lock = threading.Lock()
_DEVICES_LOCAL = "device_assignment"
_SHARDINGS_LOCALS = "context_mesh", "in_shardings", "out_shardings", "unique_intermediate_shardings"
_COMPILE_ARGUMENTS = "computation", "executable_devices"
_devices_in_trial: list[Sequence[jax.Device] | None] = []


def around_lowering(wrapper: Wrapper) -> None:
    """After `patch()`, each program is lowered by `wrapper(jaxpr, devices, lower)`.

    It calls `lower()`, which returns the MLIR module. JAX itself shows devices only to primitives
    that give up `AbstractMesh` and programs on mixed meshes.
    """
    _wrappers.append(wrapper)


def before_lowering(watcher: Callable[[list[Mesh]], None]) -> None:
    """From now on, `watcher` gets the meshes of each program that is about to be lowered."""
    names = inspect.unwrap(pxla.lower_sharding_computation).__code__
    known = {*names.co_varnames, *names.co_cellvars}
    require(known >= {_DEVICES_LOCAL, *_SHARDINGS_LOCALS}, "see a program's meshes")
    _watchers.append(watcher)
    patch()


def _meshes_in(callers: Mapping[str, Any], devices: Sequence[jax.Device]) -> list[Mesh]:
    """A sharding may have an abstract mesh, so all get the program's devices."""
    found = [callers[name] for name in _SHARDINGS_LOCALS]
    meshes = [found[0], *(getattr(each, "mesh", None) for listed in found[1:] for each in listed)]
    shapes = dict.fromkeys(m.shape_tuple for m in meshes if m and m.size == len(devices))
    return [
        Mesh(np.array(devices).reshape([n for _, n in shape]), [name for name, _ in shape])
        for shape in shapes
        if shape
    ]


def after_compiling(watcher: Callable[[Any, Any, Sequence[jax.Device]], None]) -> None:
    """`watcher` gets each program's MLIR, executable and devices, also on a hit of the cache."""
    original = compiler.compile_or_get_cached
    signature = inspect.signature(original)
    require(signature.parameters.keys() >= {*_COMPILE_ARGUMENTS}, "see a program being compiled")

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        executable = original(*arguments, **options)
        module, devices = map(
            signature.bind(*arguments, **options).arguments.get, _COMPILE_ARGUMENTS
        )
        watcher(module, executable, list(devices or ()))
        return executable

    compiler.compile_or_get_cached = wrapped  # type: ignore[assignment]


def patch() -> None:
    """JAX lowers as it always does until a group opens, or a rehearsal starts."""
    with _lock:
        while _wrappers:
            _wrap(_wrappers.pop())


def _wrap(wrapper: Wrapper) -> None:
    original = pxla._cached_lowering_to_hlo

    @functools.wraps(original)
    def wrapped(jaxpr: Any, *arguments: Any, **options: Any) -> Any:
        results, inner = [], getattr(jaxpr, "jaxpr", jaxpr)

        def lower() -> Any:
            results.append(original(jaxpr, *arguments, **options))
            return results[0][0]

        callers = sys._getframe(1).f_locals
        devices = callers.get(_DEVICES_LOCAL)
        for watcher in _watchers:
            watcher(_meshes_in(callers, devices or ()))
        if inner.debug_info.func_name == "jax_overlap_trial":
            _devices_in_trial.append(devices)
        wrapper(inner, devices, lower)
        return results[0]

    pxla._cached_lowering_to_hlo = wrapped  # type: ignore[assignment]


@functools.cache
def prove_lowering_is_wrapped() -> None:
    """Lowers a program, which needs a backend. So it cannot be part of `patch`."""

    def jax_overlap_trial() -> None:
        return None

    patch()
    device = jax.local_devices()[0]
    _devices_in_trial.clear()
    with jax.set_mesh(jax.sharding.Mesh(np.array([device]), ("trial",))):
        jax.jit(jax_overlap_trial).lower()
    seen = [tuple(devices or ()) for devices in _devices_in_trial]
    require(seen == [(device,)], "see which devices a program is lowered for")


def set_frontend_attribute(module: Any, name: str, value: str) -> None:
    key, attributes = "mhlo.frontend_attributes", module.operation.attributes
    with module.context:
        present = {each.name: each.attr for each in attributes[key]} if key in attributes else {}
        attributes[key] = ir.DictAttr.get(present | {name: ir.StringAttr.get(value)})


def has_frontend_attribute(module: Any, name: str) -> bool:
    key, attributes = "mhlo.frontend_attributes", module.operation.attributes
    return key in attributes and name in attributes[key]


def attributes_text(attributes: dict[str, Any]) -> str:
    """As `jax.ffi.ffi_call` writes them into a custom call."""
    with _mlir_context(), ir.Location.unknown():
        return str(mlir.ir_attribute(attributes))


@functools.cache
def _mlir_context() -> Any:
    return mlir.make_ir_context()


def name_of(module: Any) -> str:
    return str(ir.StringAttr(module.operation.attributes["sym_name"]).value)


def hlo_proto(compiled: Any) -> bytes:
    """Of a `jax.stages.Compiled`, or of its executable."""
    is_stage = isinstance(compiled, jax.stages.Compiled)
    (module,) = (compiled.runtime_executable() if is_stage else compiled).hlo_modules()
    return module.as_serialized_hlo_module_proto()
