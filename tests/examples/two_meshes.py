"""A plain Flax script that knows nothing of us. It trains on one mesh, and then on another."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

STEPS, TOKENS, HIDDEN = 10, 256, 128


class Mlp(nn.Module):
    mesh: Mesh

    @nn.compact
    def __call__(self, x):
        def place(y, *spec):
            return jax.lax.with_sharding_constraint(y, NamedSharding(self.mesh, P(*spec)))

        def dense(features, *spec):
            initial = nn.with_partitioning(nn.initializers.lecun_normal(), spec, self.mesh)
            return nn.Dense(features, False, dtype=jnp.bfloat16, kernel_init=initial)

        x = place(place(x.astype(jnp.bfloat16), ("data", "tensor")), "data")
        h = place(dense(4 * HIDDEN, None, "tensor")(x), "data", "tensor")
        return place(dense(HIDDEN, "tensor", None)(nn.gelu(h)), ("data", "tensor"))


def train(mesh):
    model, optimizer = Mlp(mesh), optax.adam(3e-3)

    def create():
        x = jax.random.normal(jax.random.key(0), (TOKENS, HIDDEN))
        parameters = model.init(jax.random.key(1), x)
        return parameters, optimizer.init(parameters), x

    def step(parameters, moments, x):
        def loss(parameters):
            return jnp.mean((model.apply(parameters, x) - jnp.sin(x)) ** 2)

        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments, x), value

    places = (
        *nn.get_sharding(jax.eval_shape(create)[:2], mesh),
        NamedSharding(mesh, P(("data", "tensor"))),
    )
    state = jax.jit(create, out_shardings=places)()
    step, losses = jax.jit(step, out_shardings=(places, NamedSharding(mesh, P()))), []
    for _ in range(STEPS):
        state, value = step(*state)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    grids = (np.reshape(jax.devices(), (replicas, -1)) for replicas in (1, 2))
    print(json.dumps([train(Mesh(grid, ("data", "tensor"))) for grid in grids]))
