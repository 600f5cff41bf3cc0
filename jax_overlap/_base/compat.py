"""Every use of a private JAX interface, and every difference between JAX versions."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import config, distributed, hardware_utils, mesh, xla_bridge
from jax._src.interpreters import pxla
from jax.experimental import topologies
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import partial_eval

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]

_SKIP_CUDA_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"


def checks_vma() -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    return bool(config._check_vma.value)


def traces_for_gpu() -> bool:
    """Whether the mesh being traced holds GPUs. A mesh built with no devices does not say."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def concrete_mesh() -> Any:
    """What `jax.set_mesh` was given. Unlike `jax.sharding.get_mesh`, it works while tracing."""
    return mesh.get_concrete_mesh()


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    """JAX 0.12 passes the live inputs between the used outputs and the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def around_lowering(
    context: Callable[[Jaxpr, Sequence[jax.Device] | None], AbstractContextManager[Any]],
) -> None:
    """Lowers every program from now on under `context(jaxpr, devices)`.

    JAX shows devices only to primitives that give up `AbstractMesh` and programs on mixed meshes.
    """
    lower = pxla._cached_lowering_to_hlo

    @functools.wraps(lower)
    def lower_in_context(jaxpr: Any, *arguments: Any, **options: Any) -> Any:
        devices = sys._getframe(1).f_locals["device_assignment"]
        with context(jaxpr.jaxpr, devices):
            return lower(jaxpr, *arguments, **options)

    pxla._cached_lowering_to_hlo = lower_in_context  # type: ignore[assignment]


def has_own_stream(eqn: JaxprEqn) -> bool:
    """Whether `compute_on` put `eqn` on a stream. Before JAX 0.11 it was a context manager."""
    place = eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)
    return isinstance(place, str) and place.startswith("gpu_stream:")


def calls_hlo_passes() -> bool:
    """Whether JAX's CUDA plugin calls the passes that `jax.extend.xla` registers."""
    return jax.__version_info__ >= (0, 11)


def flax_import_error(module: str, error: ImportError) -> ImportError:
    """What `module` raises when Flax is missing, or relies on something that this JAX lacks."""
    install = "run `pip install 'jax-overlap[flax]'`"
    if (error.name or "").partition(".")[0] in ("jax", "jaxlib"):
        message = (
            f"{module} needs Flax, and the installed Flax does not fit JAX {jax.__version__}: "
            f"{error}; upgrade Flax, or {install} for a JAX that fits. On a GPU, name the CUDA "
            "extra too, as in [flax,cuda13], so that JAX's plugin follows"
        )
    else:
        message = f"{module} needs Flax, but {error}; {install}"
    return type(error)(message, name=error.name)


def key_value_client() -> Any:
    """The client of `jax.distributed`'s key-value store, or None when that is not running."""
    return distributed.global_state.client


def quiet_unused_cuda_plugin() -> None:
    """Where there is no GPU, JAX never starts its CUDA plugin, but logs its failed self-check."""
    if (
        importlib.util.find_spec("jax_cuda13_plugin")
        and not hardware_utils.has_visible_nvidia_gpu()
    ):
        os.environ.setdefault(_SKIP_CUDA_CHECK, "1")


def compile_only_gpus(target_config: str, hosts: int, per_host: int) -> list[jax.Device]:
    """Devices of the card that `target_config`, the text of a `GpuTargetConfigProto`, describes."""
    jax.devices()  # A plugin that is registered after the backends have started stays unused.
    if "cuda" not in xla_bridge._topology_factories:
        _register_cuda_plugin_unchecked()
    return topologies.get_topology_desc(
        platform="cuda", target_config=target_config, topology=f"1x{hosts}x{per_host}"
    ).devices


def _register_cuda_plugin_unchecked() -> None:
    """Its self-check asks for a driver and for libraries that compiling does not need."""
    try:
        plugin = importlib.import_module("jax_plugins.xla_cuda13")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"preview_devices needs JAX's CUDA plugin, and JAX {jax.__version__} has none here; on "
            "Linux, run `pip install 'jax-overlap[preview]'`",
            name=error.name,
        ) from None
    before = os.environ.get(_SKIP_CUDA_CHECK, "")
    os.environ[_SKIP_CUDA_CHECK] = "1"
    try:
        plugin.initialize()
    finally:
        os.environ[_SKIP_CUDA_CHECK] = before


def is_compile_only(device: jax.Device) -> bool:
    return device.client.runtime_type == "compile_only_runtime"
