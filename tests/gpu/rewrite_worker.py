"""One of 4 processes: runs each part that is named, as XLA makes it and with `rewrite=True`."""

import dataclasses
import functools
import os
import sys
import time
import traceback
from unittest import mock

from op_support import XLA_FLAGS

os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._rewrite.calls import Call
from jax_overlap._rewrite.placed import Placed
from launching import report
from op_support import make_mesh, put, small_integers
from rewrite_models import build
from rewrite_programs import program


def own_parts(results):
    return [np.asarray(y.addressable_shards[0].data, float) for y in jax.tree.leaves(results)]


def rewritten_run(mesh, fn, arguments):
    """The results, and how many of our calls gave them."""
    with jax_overlap.initialize(mesh, "tp", rewrite=True, workspace_bytes=1 << 22, timeout_s=30):
        compiled = fn.lower(*arguments).compile()
        return jax.block_until_ready(compiled(*arguments)), len(jax_overlap.explain(compiled))


def compared(mesh, fn, arguments):
    stock = own_parts(fn(*arguments))
    results, calls = rewritten_run(mesh, fn, arguments)
    results = jax.tree.leaves(results)
    return {
        "same": all(map(np.array_equal, stock, own_parts(results))) and any(map(np.any, stock)),
        "calls": calls,
        "kinds": [y.sharding.memory_kind for y in results],
        "layout": results[-1].format.layout.major_to_minor,
    }


def sparse(rng, shape):
    return small_integers(rng, shape) * (rng.random(shape) < 0.25)


def model(name):
    """The root mean square of all results' relative errors, against a run in float32."""
    mesh, fn, types = build(name, jax.devices())
    rng = np.random.default_rng(0)

    def draw(array):
        scale = 1 if array is types[1] else array.shape[-2] ** -0.5
        return put(mesh, scale * rng.standard_normal(array.shape), array.sharding.spec)

    arguments = jax.tree.map(draw, types)
    with jax.default_matmul_precision("highest"):
        wide = jax.tree.map(lambda array: array.astype(jnp.float32), arguments)
        exact = own_parts(build(name, jax.devices(), jnp.float32)[1](*wide))

    def error(found):
        pairs = zip(found, exact, strict=True)
        return np.sqrt(np.mean([np.square(a - b).sum() / np.square(b).sum() for a, b in pairs]))

    stock, (ours, calls) = own_parts(fn(*arguments)), rewritten_run(mesh, fn, arguments)
    return {"stock": error(stock), "ours": error(own_parts(ours)), "calls": calls}


def random_program(seed):
    mesh = make_mesh(AxisType.Auto, **[{"dp": 1, "tp": 4}, {"tp": 2, "dp": 2}][int(seed) % 2])
    fn, shapes, _ = program(int(seed), mesh)
    rng = np.random.default_rng(0)
    arguments = [put(mesh, sparse(rng, s), P(mesh.axis_names), dtype) for s, dtype in shapes]
    return compared(mesh, fn, arguments)


def mlp(mesh, x, up, down):
    h = lax.with_sharding_constraint(x @ up, NamedSharding(mesh, P(None, "tp")))
    y = lax.with_sharding_constraint(jnp.clip(h, -1, 1) @ down, NamedSharding(mesh, P("tp")))
    return jnp.clip(y, -1, 1)


def mlp_arguments(mesh, *stack, density=0.03):
    """Few entries are set, so that all sums are small integers."""
    rng, whole = np.random.default_rng(0), (None,) * len(stack)

    def draw(shape, *spec):
        return put(mesh, rng.integers(-1, 2, shape) * (rng.random(shape) < density), P(*spec))

    up, down = draw((*stack, 64, 256), *whole, None, "tp"), draw((*stack, 256, 64), *whole, "tp")
    return draw((256, 64), "tp"), up, down


def ragged(split):
    """With its gradients. The last rows are padding."""
    mesh, rng = make_mesh(AxisType.Auto, tp=4), np.random.default_rng(0)
    rows, columns = ("tp", None) if split == "rows" else (None, "tp")

    def step(x, w, dy, sizes):
        y, pullback = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, *pullback(dy)

    arguments = [
        put(mesh, sparse(rng, (1024, 72)), P(rows)),
        put(mesh, sparse(rng, (5, 72, 288)), P(None, None, columns)),
        put(mesh, sparse(rng, (1024, 288)), P(rows, columns)),
        put(mesh, np.int32([300, 0, 7, 129, 500]), P(), np.int32),
    ]
    return compared(mesh, jax.jit(step), arguments)


def stack(direction):
    mesh = make_mesh(AxisType.Auto, tp=4)

    def model(x, *weights):
        return lax.scan(lambda x, w: (mlp(mesh, x, *w), None), x, weights)[0]

    fn = jax.grad(lambda *a: model(*a).sum()) if direction == "gradient" else model
    return compared(mesh, jax.jit(fn), mlp_arguments(mesh, 2))


def gated(saved):
    """Training a scan of gated MLPs, whose checkpoint saves the activation's inputs or nothing."""
    mesh = make_mesh(AxisType.Auto, tp=4)
    policy = jax.checkpoint_policies.save_only_these_names(saved)

    def place(y, *spec):
        return lax.with_sharding_constraint(y, NamedSharding(mesh, P(*spec)))

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, weights):
        whole, (*ups, down) = place(place(x, "tp")), weights
        gate, up = (checkpoint_name(place(whole @ w, None, "tp"), "inputs") for w in ups)
        return x + place(place((jax.nn.relu(gate) * up) @ down), "tp"), None

    def step(x, *weights):
        y, backward = jax.vjp(lambda x, *ws: lax.scan(layer, x, ws)[0], x, *weights)
        return y, backward(x[:, ::-1])

    x, up, down = mlp_arguments(mesh, 2, density=0.02)
    fn, arguments = jax.jit(step), (x, up, jnp.abs(up), down)
    with mock.patch.object(Placed, "changed", autospec=True, side_effect=Placed.changed) as changed:
        found = compared(mesh, fn, arguments)
    problems = [call.args[2] for call in changed.call_args_list]
    stacks, guests = (sum(bool(getattr(p, name)) for p in problems) for name in ("slots", "guest"))
    return found | {"stacks": stacks, "guests": guests}


def offload(calls):
    """A step whose state lies in host memory, and whose other result is stored by columns."""
    mesh = make_mesh(AxisType.Auto, tp=4)
    device, host = (NamedSharding(mesh, P("tp"), memory_kind=k) for k in ("device", "pinned_host"))

    @functools.partial(jax.jit, out_shardings=(host, Format(Layout((1, 0)), device)))
    def step(state, x, up, down):
        y = mlp(mesh, x, up, down) if int(calls) else x * jnp.sign(x.max())
        return jax.device_put(jax.device_put(state, device) + y, host), y

    arguments = mlp_arguments(mesh)
    arguments = jax.device_put(arguments[0], host), *arguments
    return compared(mesh, step, arguments)


def training(steps):
    """The stock model's losses: rewritten on a 2x2 mesh, and as it is on one device."""
    import example_support  # noqa: F401 (puts the examples on the path)

    # isort: split
    import train_llama
    from llama import Config

    def train():
        config, text = (
            dataclasses.replace(Config(layers=1), stock=True),
            train_llama.read_text(None),
        )
        options = {"steps": int(steps), "batch": 16, "sequence": 64, "learning_rate": 2e-3}
        return train_llama.train(config, text, **options).tolist()

    axes = "data", "tensor"
    mesh = jax.make_mesh((2, 2), axes)
    with (
        jax.set_mesh(mesh),
        jax_overlap.initialize(mesh, "tensor", rewrite=True),
        mock.patch.object(Call, "emit", autospec=True, side_effect=Call.emit) as emit,
    ):
        ours = train()
    with jax.set_mesh(jax.make_mesh((1, 1), axes, devices=jax.local_devices())):
        return {"ours": ours, "stock": train(), "calls": emit.call_count}


PARTS = {"program": random_program} | {
    fn.__name__: fn for fn in (model, ragged, stack, gated, offload, training)
}


def main():
    jax_overlap.distributed_init()
    for part in sys.argv[1:]:
        started, (kind, argument) = time.monotonic(), part.split(":")
        try:
            found = PARTS[kind](argument)
            report(part, found | {"seconds": round(time.monotonic() - started, 1)})
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    main()
