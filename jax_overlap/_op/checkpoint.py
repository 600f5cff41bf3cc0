"""Lets `jax.checkpoint` keep the results of collective matmuls."""

from __future__ import annotations

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core.primitives import name_p
from jax.interpreters import ad

_NAME = "jax_overlap"

checkpoint_policy = jax.checkpoint_policies.save_only_these_names(_NAME)
"""Saves every result of `collective_matmul`, and the gathered x unless `save_gathered=False`."""


def saveable(value: jax.Array) -> jax.Array:
    return checkpoint_name(value, _NAME)


# JAX has no rule for this identity, so `jax.linear_transpose` would fail on every named result.
ad.primitive_transposes.setdefault(name_p, lambda dy, y, name: [dy])
