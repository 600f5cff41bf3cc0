"""Collective matmuls for JAX that hide the collective inside the matmul."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jax_overlap._base.compat import jax_backends as _backends
from jax_overlap._enabling import enable as enable
from jax_overlap._engines.choice import FallbackWarning as FallbackWarning
from jax_overlap._engines.registry import FFI_TARGETS as FFI_TARGETS
from jax_overlap._launch.joining import distributed_init as distributed_init
from jax_overlap._layers.dot_general import dot_general as dot_general
from jax_overlap._op.checkpoint import checkpoint_policy as checkpoint_policy
from jax_overlap._op.experts import all_gather_ragged_dot as all_gather_ragged_dot
from jax_overlap._op.experts import ragged_dot_reduce_scatter as ragged_dot_reduce_scatter
from jax_overlap._op.explain import explain as explain
from jax_overlap._op.mixture import mixture_of_experts as mixture_of_experts
from jax_overlap._op.mlp import collective_mlp as collective_mlp
from jax_overlap._op.op import collective_matmul as collective_matmul
from jax_overlap._peers.errors import PeerError as PeerError
from jax_overlap._peers.group import PeerGroup as PeerGroup
from jax_overlap._peers.group import initialize as initialize
from jax_overlap._peers.preview import preview_devices as preview_devices
from jax_overlap._peers.rehearsal import rehearsal_devices as rehearsal_devices

_backends.quiet_unused_cuda_plugin()


def __getattr__(name: str) -> _ModuleType:
    """Imports the layers on first use, because Flax is optional."""
    if name in ("linen", "nnx"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
