"""One forward and backward step of a tensor-parallel MLP, checked against plain JAX.

jax-overlap launch -n 2 examples/quickstart.py
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_overlap

BATCH, TOKENS_PER_RANK, HIDDEN, FEATURES_PER_RANK = 4, 128, 256, 512
SPECS = P(None, "tp"), P(None, "tp"), P("tp")  # x: [batch, sequence, hidden], w_up, w_down


@jax.shard_map(in_specs=SPECS, out_specs=SPECS[0])
def mlp(x: jax.Array, w_up: jax.Array, w_down: jax.Array) -> jax.Array:
    h = jax_overlap.collective_matmul(x, w_up, axis_name="tp", collective="all_gather")
    h = jax.nn.gelu(h)
    return jax_overlap.collective_matmul(h, w_down, axis_name="tp", collective="reduce_scatter")


def plain_mlp(x: jax.Array, w_up: jax.Array, w_down: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w_up) @ w_down


def with_gradients(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    """The model's result, and the gradients of half its sum of squares."""

    def step(*operands: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(model, *operands)
        return y, *pullback(y)

    return jax.jit(step)


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    jax_overlap.distributed_init()
    ranks = jax.device_count()
    mesh = jax.make_mesh((ranks,), ("tp",))

    random, features = np.random.default_rng(0), FEATURES_PER_RANK * ranks
    x = random.normal(size=(BATCH, TOKENS_PER_RANK * ranks, HIDDEN))
    w_up = random.normal(size=(HIDDEN, features)) / HIDDEN**0.5
    w_down = random.normal(size=(features, HIDDEN)) / features**0.5
    values = [value.astype(jnp.bfloat16) for value in (x, w_up, w_down)]

    if jax.process_index() == 0:
        print("Compiling the step and its reference", flush=True)
    # Every process computes the whole reference on one device, in float32.
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(plain_mlp)(*(value.astype(np.float32) for value in values))

    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tp") as group:
        operands = [
            jax.make_array_from_callback(v.shape, jax.NamedSharding(mesh, spec), v.__getitem__)
            for v, spec in zip(values, SPECS, strict=True)
        ]
        step = with_gradients(mlp)
        report = f"{group}\n\n{jax_overlap.explain(step, *operands)}\n"
        found = jax.block_until_ready(step(*operands))

    errors = {}
    for name, ours, theirs in zip(("y", "dx", "dw_up", "dw_down"), found, expected, strict=True):
        shard = ours.addressable_shards[0]
        reference = np.asarray(theirs)[shard.index]
        difference = np.asarray(shard.data, np.float32) - reference
        errors[name] = np.linalg.norm(difference) / np.linalg.norm(reference)
    listed = ", ".join(f"{name} {error:.2%}" for name, error in errors.items())
    if jax.process_index() == 0:
        print(f"{ranks} ranks on {jax.devices()[0].device_kind}\n{report}")
        print(f"bfloat16 error against plain JAX in float32: {listed}")
    # bfloat16 rounds by up to 0.4%, several times on the way to a gradient.
    if not all(error < 0.02 for error in errors.values()):
        sys.exit(f"failed: each error must be under 2%, and this rank has {listed}")


if __name__ == "__main__":
    main()
