"""Compiles programs with XLA's GPU compiler, for H100s that are not there."""

import collections
import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_overlap

needs_preview = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None,
    reason=f"the preview extra is not installed beside JAX {jax.__version__}; "
    "JAX 0.12.2 has no CUDA plugin",
)

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def preview_mesh(**sizes):
    devices = jax_overlap.preview_devices(math.prod(sizes.values()))
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))


def abstract(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def collectives(compiled):
    """How many of each kind a compiled program holds. Those that XLA merged count once."""
    return collections.Counter(_COLLECTIVE.findall(compiled.as_text()))


def our_calls(compiled):
    """How many custom calls it holds to each of our engines' targets."""
    targets = re.findall(r'custom_call_target="(jax_overlap_\w+)"', compiled.as_text())
    return collections.Counter(target for target in targets if target != "jax_overlap_gate")
