"""Trains a small mixture of experts on bytes, with our layer and in plain JAX.

jax-overlap launch -n 4 examples/train_moe.py --split experts
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from train_llama import positive, read_text

import jax_overlap
from jax_overlap.nnx import MixtureOfExperts

CONTEXT, FEATURES, HIDDEN, EXPERTS, TOP_K, TOKENS = 4, 64, 128, 8, 2, 1024
BALANCE = 0.01

Experts = Callable[[MixtureOfExperts, jax.Array], tuple[jax.Array, jax.Array]]


def ours(layer: MixtureOfExperts, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return layer(x, return_logits=True)


def plain(layer: MixtureOfExperts, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same parameters, with `lax.ragged_dot` on global arrays."""
    logits = jnp.dot(x.astype(jnp.float32), layer.router[...], precision="highest")
    best, chosen = jax.lax.top_k(logits, TOP_K)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
    rows, gates = order // TOP_K, jax.nn.softmax(best).ravel()[order]
    gate_up = layer.gate_up[...].reshape(EXPERTS, FEATURES, -1).astype(x.dtype)
    gate, up = jnp.split(jax.lax.ragged_dot(x[rows], gate_up, sizes), 2, 1)
    y = jax.lax.ragged_dot(jax.nn.silu(gate) * up, layer.down[...].astype(x.dtype), sizes)
    return jnp.zeros(x.shape).at[rows].add(gates[:, None] * y).astype(x.dtype), logits


class Model(nnx.Module):
    """Predicts a byte from the few before it."""

    def __init__(self, split: str, engine: str, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, FEATURES // CONTEXT, rngs=rngs)
        options: dict[str, Any] = {"split": split, "engine": engine, "dtype": jnp.bfloat16}
        self.experts = MixtureOfExperts(
            FEATURES, HIDDEN, EXPERTS, TOP_K, axis_name="tp", rngs=rngs, **options
        )
        self.head = nnx.Linear(FEATURES, 256, rngs=rngs)

    def loss(self, run_experts: Experts, windows: jax.Array) -> jax.Array:
        x = self.embed(windows[:, :-1]).reshape(-1, FEATURES)
        y, routed = run_experts(self.experts, jax.nn.standardize(x).astype(jnp.bfloat16))
        errors = optax.softmax_cross_entropy_with_integer_labels(self.head(x + y), windows[:, -1])
        # Least when the experts are equally popular.
        imbalance = EXPERTS * jnp.square(jax.nn.softmax(routed).mean(0)).sum()
        return errors.mean() + BALANCE * imbalance


def train(run_experts: Experts, split: str, engine: str, steps: int) -> np.ndarray:
    """Trains on the current mesh and returns each step's loss. Every run sees the same batches."""
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(max(steps, 10), 2e-3, 0.1))

    @jax.jit(donate_argnums=(0, 1))
    def step(model: Model, state: Any, windows: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(Model.loss)(model, run_experts, windows)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    model = jax.jit(lambda: Model(split, engine, nnx.Rngs(0)))()
    state, text, random = optimizer.init(model), read_text(None), np.random.default_rng(0)
    sharding, losses = jax.NamedSharding(jax.sharding.get_mesh(), P("tp")), []
    for _ in range(steps):
        starts = random.integers(len(text) - CONTEXT, size=(TOKENS, 1))
        windows = text[starts + np.arange(CONTEXT + 1)].astype(np.int32)
        batch = jax.make_array_from_callback(windows.shape, sharding, windows.__getitem__)
        model, state, loss = step(model, state, batch)
        losses.append(float(loss))
    return np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--split", choices=("features", "experts"), default="features", help="among the ranks")
    add("--steps", type=positive, default=200, help="default: %(default)s")
    add("--engine", default="auto", help="auto, or an engine to insist on")
    args = parser.parse_args()
    jax_overlap.distributed_init()
    if EXPERTS % (ranks := jax.device_count()):
        parser.error(f"the {ranks} devices must divide the {EXPERTS} experts; start 2, 4 or 8")
    mesh = jax.make_mesh((ranks,), ("tp",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tp"):
        found, expected = (train(run, args.split, args.engine, args.steps) for run in (ours, plain))
    if jax.process_index() == 0:
        for name, losses in ("jax_overlap", found), ("plain JAX", expected):
            print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
        print(f"largest difference {np.abs(found / expected - 1).max():.3%}")


if __name__ == "__main__":
    main()
