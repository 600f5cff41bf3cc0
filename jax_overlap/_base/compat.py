"""Every use of a private JAX interface, and every difference between JAX versions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax._src import config, distributed
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def checks_vma() -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    return bool(config._check_vma.value)


def traces_for_gpu() -> bool:
    """Whether the mesh being traced holds GPUs. A mesh built with no devices does not say."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    """JAX 0.12 passes the live inputs between the used outputs and the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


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
