"""One of 4 processes: runs each part that is named, as XLA makes it and with `rewrite=True`."""

import dataclasses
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
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._rewrite.calls import Call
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
        return own_parts(compiled(*arguments)), len(jax_overlap.explain(compiled))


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
    return {"stock": error(stock), "ours": error(ours), "calls": calls}


def random_program(seed):
    mesh = make_mesh(AxisType.Auto, **[{"dp": 1, "tp": 4}, {"tp": 2, "dp": 2}][int(seed) % 2])
    fn, shapes, _ = program(int(seed), mesh)
    rng = np.random.default_rng(0)
    arguments = [
        put(mesh, small_integers(rng, s) * (rng.random(s) < 0.25), P(mesh.axis_names), dtype)
        for s, dtype in shapes
    ]
    stock, (ours, calls) = own_parts(fn(*arguments)), rewritten_run(mesh, fn, arguments)
    return {"same": all(map(np.array_equal, stock, ours)), "calls": calls}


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


def main():
    jax_overlap.distributed_init()
    for part in sys.argv[1:]:
        started, (kind, argument) = time.monotonic(), part.split(":")
        try:
            found = {"model": model, "program": random_program, "training": training}[kind](
                argument
            )
            report(part, found | {"seconds": round(time.monotonic() - started, 1)})
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    main()
