"""Trains an MLP on several hosts, with a tensor axis within each host or across them.

    jax-overlap launch -n 4 examples/multihost.py --tensor 2            # on one machine
    jax-overlap launch -n 4 --hosts 2 examples/multihost.py --tensor 4  # as if across two
    srun python examples/multihost.py --cluster --tensor 16             # under Slurm

Every process makes only its own rows of each batch. The mesh is Auto, and `jit` is given the
shardings, as in code written for `pjit`. The first step is checked against Flax's own layers.
"""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

import jax_overlap
from jax_overlap.linen import Dense

SEQUENCE, HIDDEN, MLP = 64, 128, 512
SEQUENCES_PER_REPLICA = 4
TOKENS = P("data", "tensor")  # [batch, sequence, hidden]


class Model(nn.Module):
    engine: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(
            Dense,
            axis_name="tensor",
            activation_spec=TOKENS,
            dtype=jnp.bfloat16,
            engine=self.engine,
        )
        x = dense(MLP, collective="all_gather", kernel_spec=P(None, "tensor"))(x)
        return dense(HIDDEN, collective="reduce_scatter", kernel_spec=P("tensor", None))(nn.gelu(x))


class StockModel(nn.Module):
    """The same model in float32, on the same parameters."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(MLP, precision="highest")(x)
        return nn.Dense(HIDDEN, precision="highest")(nn.gelu(x))


def make_mesh(ranks: int) -> Mesh:
    """Launchers number processes host by host, so a row takes one host's GPUs after another's."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    grid = np.array(devices).reshape(-1, ranks)
    return Mesh(grid, ("data", "tensor"), axis_types=(AxisType.Auto, AxisType.Auto))


def make_batch(sharding: NamedSharding, shape: tuple[int, ...], step: int) -> jax.Array:
    """A global array of which each process makes its own part. A data loader would go here."""

    def shard(index: Any) -> np.ndarray:
        seed = [step, *(part.start or 0 for part in index)]
        return np.random.default_rng(seed).standard_normal(sharding.shard_shape(shape), np.float32)

    return jax.make_array_from_callback(shape, sharding, shard)


def loss(model: nn.Module, parameters: Any, x: jax.Array) -> jax.Array:
    prediction: Any = model.apply(parameters, x)
    return jnp.mean((prediction - jnp.sin(x)) ** 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--tensor", type=int, help="tensor-parallel ranks (default: the devices of a process)")
    add("--steps", type=int, default=50, help="default: %(default)s")
    add("--engine", default="auto", help="auto, or an engine to insist on, such as fused")
    add("--cluster", action="store_true", help="find the processes through Slurm or Open MPI")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error(f"--steps needs at least 2 to show the loss falling, not {args.steps}")

    if args.cluster:
        jax.distributed.initialize()
    else:
        jax_overlap.distributed_init()
    leader = jax.process_index() == 0
    ranks = jax.local_device_count() if args.tensor is None else args.tensor
    if ranks < 1 or jax.device_count() % ranks or SEQUENCE % ranks:
        parser.error(
            f"--tensor {ranks} must divide the {jax.device_count()} devices and the sequence "
            f"length {SEQUENCE}; start more devices with `jax-overlap launch -n N`"
        )
    mesh = make_mesh(ranks)
    shape = (SEQUENCES_PER_REPLICA * mesh.shape["data"], SEQUENCE, HIDDEN)
    tokens, replicated = NamedSharding(mesh, TOKENS), NamedSharding(mesh, P())
    model, optimizer = Model(args.engine), optax.adam(3e-3)

    def create() -> Any:
        parameters = model.init(jax.random.key(0), jnp.zeros((1, 1, HIDDEN)))
        return parameters, optimizer.init(parameters)

    def update(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss, 1)(model, parameters, x)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), value

    def gradient_error(parameters: Any, x: jax.Array) -> jax.Array:
        ours, stock = (jax.grad(loss, 1)(m, parameters, x) for m in (model, StockModel()))
        errors = jax.tree.map(lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b), ours, stock)
        return jnp.max(jnp.array(jax.tree.leaves(errors)))

    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor") as group:
        # The layers record each kernel_spec as metadata, from which Flax derives the shardings.
        shardings = nn.get_sharding(jax.eval_shape(create), mesh)
        state = jax.jit(create, out_shardings=shardings)()
        step = jax.jit(
            update,
            in_shardings=(shardings, tokens),
            out_shardings=(shardings, replicated),
            donate_argnums=0,
        )
        x = make_batch(tokens, shape, 0)
        report = jax_overlap.explain(update, state, x)
        error = float(jax.jit(gradient_error, out_shardings=replicated)(state[0], x))
        losses = []
        for index in trange(args.steps, disable=not leader):
            state, value = step(state, make_batch(tokens, shape, index))
            losses.append(float(value))
        if leader:
            print(f"{jax.process_count()} processes, mesh {dict(mesh.shape)}\n{group}\n{report}")
            print(f"gradient error against the stock layers in float32: {error:.2%}")
            print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    # bfloat16 rounds by up to 0.4%, several times on the way to a gradient.
    if not (error < 0.02 and losses[-1] < losses[0]):
        sys.exit("failed: the gradient error must be under 2% and the loss must fall")


if __name__ == "__main__":
    main()
